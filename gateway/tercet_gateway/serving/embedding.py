"""Embeds a request's inputs in batches. Each is one `Generation`, and so is routed and retried as one."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tercet_core.runtime.metrics.gateway import Operation, RequestMetrics
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.tenants.context import RequestContext
from tercet_gateway.text.model import Prompt
from tercet_gateway.types.errors import RequestError, invalid, too_long
from tercet_gateway.types.request import EmbeddingBatch, EngineRequest, FinishReason, Logprobs, SamplingParams

MAX_EMBEDDING_TOKENS = 300_000
"""In all of a request's inputs, as at OpenAI."""
_BATCH_INPUTS, _BATCH_TOKENS = 64, 8192
_OPEN_BATCHES = 8
"""A request has no more queued or on workers, so that its tenant's next one need not wait for all of it."""


@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    """What a client asks to have embedded, before tokenising."""

    model: str
    inputs: Sequence[Prompt]
    dimensions: int | None = None
    flex: bool = False
    operation: ClassVar[Operation] = "embeddings"


class EmbeddingOutput:
    """Runs a request's batches, a few at a time, and collects their vectors. It is their `TokenConsumer`."""

    def __init__(
        self, batches: Sequence[EngineRequest], dispatcher: Dispatcher, metrics: RequestMetrics
    ) -> None:
        self._generations = [Generation(batch, dispatcher, self) for batch in batches]
        self._unstarted = deque(self._generations)
        self._unfinished = len(batches)
        self._metrics = metrics
        self._error: RequestError | None = None
        self._ended = asyncio.Event()

    @property
    def prompt_tokens(self) -> int:
        """Those of the batches that have been embedded."""
        return tokens_in([it.request for it in self._generations if it.embeddings])

    @property
    def migrations(self) -> int:
        return sum(generation.migrations for generation in self._generations)

    async def run(self) -> list[bytes]:
        """Each input's vector, in order. However this ends, nothing stays in the queue or on a worker."""
        self._metrics.active.inc()
        try:
            for _ in range(_OPEN_BATCHES):
                self._start_next()
            await self._ended.wait()
        finally:
            for generation in self._generations:
                generation.close()
            self._metrics.active.dec()
            self._metrics.tokens.prompt += self.prompt_tokens
            self._metrics.migrations.inc(self.migrations)
        if self._error:
            raise self._error
        return [vector for generation in self._generations for vector in generation.embeddings]

    def on_tokens(self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> None:
        """A batch has ended."""
        self._unfinished -= 1
        self._start_next()
        if not self._unfinished:
            self._ended.set()

    def on_error(self, error: RequestError) -> None:
        if not self._ended.is_set():
            self._error = error
            self._ended.set()

    def _start_next(self) -> None:
        if self._unstarted and not self._error:
            self._unstarted.popleft().start()


def plan_batches(
    request: EmbeddingRequest, model: ResolvedModel, context: RequestContext
) -> list[EngineRequest]:
    """Tokenises the inputs, which takes long enough to need a thread."""
    return [
        EngineRequest(
            model=model.name,
            model_revision=model.model_revision,
            tenant=context.tenant,
            prompt=max(inputs, key=len),
            sampling=SamplingParams(0),
            flex=request.flex,
            embedding=EmbeddingBatch(inputs, request.dimensions),
            choice=number,
            trace=context.trace,
        )
        for number, inputs in enumerate(_batched(_encoded(request.inputs, model)))
    ]


def tokens_in(batches: Sequence[EngineRequest]) -> int:
    return sum(len(tokens) for it in batches for tokens in it.inputs)


def _encoded(inputs: Sequence[Prompt], model: ResolvedModel) -> Iterator[Sequence[int]]:
    """An input that is too long is refused and not cut, since its vector would stand for only a part."""
    text, context, total = model.text, model.context, 0
    for index, given in enumerate(inputs):
        param = f"input[{index}]" if len(inputs) > 1 else "input"
        limit = f"{param}: this model's maximum context length is {context} tokens, but the input has"
        if isinstance(given, str) and text.tokenizer.surely_exceeds(given, context):
            raise too_long(f"{limit} {len(given)} characters", param)
        if isinstance(given, str):
            tokens: Sequence[int] = text.tokenizer.encode_input(given, lower_case=text.lower_cases)
        else:
            tokens = given
        if not (given and tokens):
            raise invalid(f"{param} is empty", param)
        if len(tokens) > context:
            raise too_long(f"{limit} {len(tokens)}", param)
        if (total := total + len(tokens)) > MAX_EMBEDDING_TOKENS:
            raise invalid(f"the inputs together may have at most {MAX_EMBEDDING_TOKENS:,} tokens", "input")
        text.check_token_ids(tokens, param)
        yield tokens


def _batched(inputs: Iterator[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    batch, size = list[Sequence[int]](), 0
    for tokens in inputs:
        if batch and (len(batch) == _BATCH_INPUTS or size + len(tokens) > _BATCH_TOKENS):
            yield batch
            batch, size = [], 0
        batch.append(tokens)
        size += len(tokens)
    yield batch
