"""A prompt as `echo` returns it: its text, and where each of its tokens begins in that text."""

import codecs
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tercet_gateway.text.output.processor import ScoredToken
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_gateway.types.prompt_logprobs import PromptLogprobs

_SLICE_TOKENS = 128


class PromptEcho(NamedTuple):
    """One prompt, to be sent back before its completion."""

    text: str
    tokens: Sequence[int]
    offsets: Sequence[int]
    """In characters. A token that holds a part of a character begins where that character does."""
    tokenizer: ModelTokenizer

    @classmethod
    def of(
        cls,
        tokenizer: ModelTokenizer,
        prompt: str | Sequence[int],
        tokens: Sequence[int],
        *,
        with_offsets: bool,
    ) -> "PromptEcho":
        """`prompt` is what the client sent, and `tokens` what the model reads."""
        text = prompt if isinstance(prompt, str) else tokenizer.decode(tokens)
        find = _encoded_offsets if isinstance(prompt, str) else _decoded_offsets
        return cls(text, tokens, array("I", find(tokenizer, text, tokens) if with_offsets else ()), tokenizer)

    def slices(self, logprobs: PromptLogprobs) -> Iterator[tuple[str, list[ScoredToken]]]:
        """The text and its scored tokens, in parts that are each quick to write."""
        for first in range(0, len(self.tokens), _SLICE_TOKENS):
            stop = min(first + _SLICE_TOKENS, len(self.tokens))
            end = self.offsets[stop] if stop < len(self.tokens) else len(self.text)
            yield (
                self.text[self.offsets[first] : end],
                [self._scored(at, logprobs) for at in range(first, stop)],
            )

    def _scored(self, index: int, logprobs: PromptLogprobs) -> ScoredToken:
        piece = self.tokenizer.piece
        own, offset = piece(self.tokens[index]), self.offsets[index]
        if not index:
            return ScoredToken(own, offset, 0.0, (), predicted=False)
        logprob, top = logprobs[index - 1]
        return ScoredToken(own, offset, logprob, [(piece(token), other) for token, other in top])


def _encoded_offsets(tokenizer: ModelTokenizer, text: str, tokens: Sequence[int]) -> Iterator[int]:
    """A span may leave out its token's leading space, and the prompt has lost any second BOS."""
    covered = 0
    for start, end in tokenizer.spans(text)[-len(tokens) :]:
        yield min(start, covered) if end else covered
        covered = max(covered, end)


def _decoded_offsets(tokenizer: ModelTokenizer, text: str, tokens: Sequence[int]) -> Iterator[int]:
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for index, token in enumerate(tokens):
        yield min(offset, len(text))
        piece = tokenizer.piece(token)
        offset += len(
            decoder.decode(piece.removeprefix(b" ") if tokenizer.marks_start and not index else piece)
        )
