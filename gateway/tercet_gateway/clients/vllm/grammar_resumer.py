"""Resumes a sequence that has a grammar on vLLM, which can apply one only from an output's first token.

The server writes freely, and the gateway checks each token. At one that the grammar refuses, it stops the
server and has that position drawn again under the mask. Tokens come out with the odds that the mask alone
would give them, at the cost of a request for each refusal and each token of fixed text.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from tercet_core.errors import TercetError
from tercet_core.models.grammar import GrammarError, GrammarMatcher
from tercet_gateway.clients.vllm.messages import MAX_BIASES
from tercet_gateway.types.errors import RequestError, invalid
from tercet_gateway.types.request import (
    EngineRequest,
    FinishReason,
    GenerationListener,
    Grammar,
    Logprobs,
    PrefillReport,
)

Begin = Callable[[EngineRequest, Sequence[int], GenerationListener, dict[str, Any]], Callable[[], None]]
"""Starts a plain sequence, with these fields in its request, and returns the way to cancel it."""

_MOST_ALLOWED = 1024
"""vLLM's limit on `allowed_token_ids`. A wider mask is met by banning what has been refused."""
_MOST_REFUSED = 32


class GrammarResumer:
    def __init__(
        self,
        request: EngineRequest,
        grammar: Grammar,
        output: Sequence[int],
        listener: GenerationListener,
        begin: Begin,
        limit: int,
    ) -> None:
        """`limit` is on the whole output."""
        self._request = replace(request, grammar=None)
        self._output = list(output)
        self._listener = listener
        self._begin = begin
        self._limit = limit
        self._refused: list[int] = []
        self._cancelled = False
        self._stop: Callable[[], object] = asyncio.create_task(self._compile(grammar)).cancel

    def cancel(self) -> None:
        self._cancelled = True
        self._stop()

    def on_prefill_done(self, report: PrefillReport) -> None:
        self._listener.on_prefill_done(report)

    def on_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None
    ) -> None:
        try:
            kept, ending = self._check(tokens)
        except GrammarError as error:
            self._give_up(error)
            return
        if kept:
            self._listener.on_tokens(tokens[:kept], logprobs[:kept], ending)
        if ending:
            self.cancel()
        elif (finish or kept < len(tokens)) and not self._cancelled:
            self._stop()
            self._go_on()

    def on_worker_lost(self, reason: str) -> None:
        self._listener.on_worker_lost(reason)

    def on_error(self, error: RequestError) -> None:
        self._listener.on_error(error)

    async def _compile(self, grammar: Grammar) -> None:
        try:
            self._constraint = await asyncio.to_thread(
                lambda: GrammarMatcher(
                    grammar.lexicon(), grammar.source, self._request.stop_tokens, self._output
                )
            )
        except (GrammarError, TercetError) as error:
            self._give_up(error)
        else:
            self._go_on()

    def _check(self, tokens: Sequence[int]) -> tuple[int, FinishReason | None]:
        """How many stand, and whether those end the sequence."""
        for number, token in enumerate(tokens):
            if not self._constraint.allows(token):
                self._refused.append(token)
                return number, None
            self._refused.clear()
            self._output.append(token)
            if token in self._request.stop_tokens:
                return number + 1, "stop"
            if len(self._output) >= self._limit:
                return number + 1, "length"
            self._constraint.accept_tokens([token])
        return len(tokens), None

    def _go_on(self) -> None:
        allowed = [*islice(self._constraint.allowed(), _MOST_ALLOWED + 1)]
        biases = {**self._request.sampling.logit_bias, **dict.fromkeys(self._refused, -100)}
        fields: dict[str, Any] = {}
        if len(allowed) <= _MOST_ALLOWED or len(self._refused) > _MOST_REFUSED or len(biases) > MAX_BIASES:
            fields = {"max_tokens": 1, "allowed_token_ids": allowed[:_MOST_ALLOWED]}
        elif self._refused:
            fields = {"max_tokens": 1, "logit_bias": {str(token): bias for token, bias in biases.items()}}
        self._stop = self._begin(self._request, self._output, self, fields)

    def _give_up(self, error: Exception) -> None:
        self._stop()
        self._listener.on_error(invalid(f"the grammar cannot be applied: {error}"))
