"""Resumes a sequence with a grammar on vLLM, which can apply a grammar only from the first output token.

The server generates without the grammar, and the gateway checks each token. If the grammar rejects one, the
gateway stops the server and has that position sampled again under the mask. The distribution is the same as
with the mask throughout, at the cost of a request for each rejection and each token of fixed text.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from tercet_core.errors import TercetError
from tercet_core.models.grammar import GrammarError, GrammarMatcher
from tercet_gateway.clients.vllm.messages import MAX_BIASES, Json
from tercet_gateway.types.errors import invalid
from tercet_gateway.types.request import (
    MAX_LOGIT_BIAS,
    EngineRequest,
    FinishReason,
    GenerationListener,
    Grammar,
    Logprobs,
)

Starter = Callable[[EngineRequest, Sequence[int], GenerationListener, Json], Callable[[], object]]
"""Starts a sequence without a grammar, overriding these request fields. Returns a function to cancel it."""

_MAX_ALLOWED = 1024
"""vLLM's limit on `allowed_token_ids`. For a wider mask, the rejected tokens are banned instead."""
_MAX_REJECTED = 32


class GrammarResumer:
    """A listener that passes on only the tokens that the grammar allows, and restarts after others."""

    def __init__(
        self, request: EngineRequest, output: Sequence[int], listener: GenerationListener, start: Starter
    ) -> None:
        assert request.grammar and request.max_tokens
        self._request = replace(request, grammar=None)
        self._output = list(output)
        self._listener = listener
        self.on_prefill_done = listener.on_prefill_done
        self.on_worker_lost = listener.on_worker_lost
        self.on_error = listener.on_error
        self._start = start
        self._limit = request.max_tokens
        self._rejected: list[int] = []
        self._cancelled = False
        self._stop: Callable[[], object] = asyncio.create_task(self._compile(request.grammar)).cancel

    def cancel(self) -> None:
        self._cancelled = True
        self._stop()

    def on_prompt_logprobs(self, logprobs: Sequence[Logprobs]) -> None:
        pass

    def on_embeddings(self, vectors: Sequence[bytes]) -> None:
        pass

    def on_tokens(self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> None:
        try:
            kept, ending = self._check(tokens)
        except GrammarError as error:
            self._fail(error)
            return
        if kept:
            self._listener.on_tokens(tokens[:kept], logprobs[:kept], ending)
        if ending:
            self.cancel()
        elif (finish or kept < len(tokens)) and not self._cancelled:
            self._stop()
            self._resume()

    async def _compile(self, grammar: Grammar) -> None:
        stop_tokens = self._request.stop_tokens
        try:
            self._matcher = await asyncio.to_thread(
                lambda: GrammarMatcher(grammar.tokenizer(), grammar.source, stop_tokens, self._output)
            )
        except (GrammarError, TercetError) as error:
            self._fail(error)
        else:
            self._resume()

    def _check(self, tokens: Sequence[int]) -> tuple[int, FinishReason | None]:
        """How many leading tokens the grammar allows, and whether they end the sequence."""
        for number, token in enumerate(tokens):
            if not self._matcher.allows(token):
                self._rejected.append(token)
                return number, None
            self._rejected.clear()
            self._output.append(token)
            if token in self._request.stop_tokens:
                return number + 1, "stop"
            if len(self._output) >= self._limit:
                return number + 1, "length"
            self._matcher.accept_tokens([token])
        return len(tokens), None

    def _resume(self) -> None:
        allowed = [*islice(self._matcher.allowed(), _MAX_ALLOWED + 1)]
        biases = {**self._request.sampling.logit_bias, **dict.fromkeys(self._rejected, -MAX_LOGIT_BIAS)}
        overrides: Json = {}
        if len(allowed) <= _MAX_ALLOWED or len(self._rejected) > _MAX_REJECTED or len(biases) > MAX_BIASES:
            overrides = {"max_tokens": 1, "allowed_token_ids": allowed[:_MAX_ALLOWED]}
        elif self._rejected:
            overrides = {"max_tokens": 1, "logit_bias": {str(token): bias for token, bias in biases.items()}}
        self._stop = self._start(self._request, self._output, self, overrides)

    def _fail(self, error: Exception) -> None:
        self._stop()
        self._listener.on_error(invalid(f"the grammar cannot be applied: {error}"))
