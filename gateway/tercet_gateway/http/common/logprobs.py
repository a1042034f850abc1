"""Writes log probabilities in the forms of OpenAI's APIs."""

from collections.abc import Sequence

from tercet_gateway.http.common.body import Json
from tercet_gateway.text.output.processor import ScoredToken

_LOWEST = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


def chat_logprobs(tokens: Sequence[ScoredToken]) -> list[Json]:
    """The form of chat completions and responses: one object for each token."""

    def entry(piece: bytes, logprob: float) -> Json:
        return {"token": _token_text(piece), "logprob": max(_LOWEST, logprob), "bytes": list(piece)}

    return [
        {**entry(token.piece, token.logprob), "top_logprobs": [entry(*other) for other in token.top]}
        for token in tokens
    ]


def completion_logprobs(tokens: Sequence[ScoredToken]) -> Json:
    """The form of text completions: one list for each attribute. A prompt's first token has nulls."""

    def top(token: ScoredToken) -> Json:
        entries = (*token.top, (token.piece, token.logprob))
        return {_token_text(piece): max(_LOWEST, logprob) for piece, logprob in entries}

    return {
        "tokens": [_token_text(token.piece) for token in tokens],
        "token_logprobs": [max(_LOWEST, token.logprob) if token.predicted else None for token in tokens],
        "top_logprobs": [top(token) if token.predicted else None for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def _token_text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")
