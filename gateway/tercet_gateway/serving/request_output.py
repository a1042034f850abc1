"""The output of one request: its choices as text, and its usage and timings.

Tokens are decoded as they come off a worker's stream. Plain text goes straight to a client that keeps up.
Everything else collects here until the HTTP handler takes it, so a slow client gets fewer, larger writes and
delays nobody else.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tercet_core.runtime.metrics.gateway import RequestMetrics
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.preprocessing import PreprocessedRequest
from tercet_gateway.text.output.parser import ToolCallDelta
from tercet_gateway.text.output.processor import ScoredToken
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.prompt_logprobs import PromptLogprobs
from tercet_gateway.types.request import EngineRequest, FinishReason, Logprobs


@dataclass(slots=True)
class CompletionDelta:
    """What one choice has added since it was last taken."""

    choice: int
    parts: list[str] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish: FinishReason | None = None
    reasoning: str = ""
    """The reasoning comes before the text, and `calls` come after it."""
    calls: list[ToolCallDelta] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class TokenUsage(NamedTuple):
    """A request's token counts."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0


class RequestTimings(NamedTuple):
    """The `timings` object of a reply."""

    queue_ms: float
    ttft_ms: float
    tpot_ms: float
    transferred_tokens: int
    migrations: int


class RequestOutput:
    """Collects the deltas of all of a request's choices for the caller of `Gateway.generate`."""

    def __init__(
        self,
        prepared: PreprocessedRequest,
        n: int,
        dispatcher: Dispatcher,
        metrics: RequestMetrics,
        arrived: float,
        on_all_started: Callable[[], None],
    ) -> None:
        """It has `n` choices for each prompt. `on_all_started` is called when each has had a token."""
        self.warnings = prepared.warnings
        self.echoes = [echo for echo in prepared.echoes for _ in range(n)]
        """The prompt of each choice, if the client asked for `echo`."""
        self.new_processor = prepared.new_processor
        self.dispatcher = dispatcher
        self.metrics = metrics
        self.arrived = arrived
        self.error: RequestError | None = None
        self.try_send_now: Callable[[int, str], bool] | None = None
        """Gets a choice's text when no delta is waiting before it, and returns whether it sent the text."""
        self._on_all_started = on_all_started
        requests = [_for_choice(it, number) for it in prepared.engine_requests for number in range(n)]
        self.choices = [CompletionOutput(self, index, request) for index, request in enumerate(requests)]
        self._leaders = self.choices[::n]
        for leader in self._leaders:
            leader.followers = self.choices[leader.index + 1 : leader.index + n]
        self._unfinished = self._unstarted = len(self.choices)
        self._deltas: dict[int, CompletionDelta] = {}
        self._has_deltas = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def start(self) -> None:
        """Starts each prompt's first choice. The others start at its first token, and share its pages."""
        self.metrics.active.inc()
        for leader in self._leaders:
            leader.generation.start()

    def close(self) -> None:
        """Cancels whatever still runs, and records the metrics. Call it once, after `start`."""
        self._cancel()
        self._record_metrics()
        self.choices = self._leaders = []  # Breaks a reference cycle, so that the prompts are freed now.

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self.error = error
            self._cancel()
            self._ended.set()
            self._has_deltas.set()

    def restart(self, choice: "CompletionOutput", prepared: PreprocessedRequest) -> None:
        """Starts a queued choice again from an empty output. The client must have seen none of it."""
        prompt, number = divmod(choice.index, len(self.choices) // len(prepared.engine_requests))
        self._deltas.pop(choice.index, None)
        self._unstarted += bool(choice.first_at)
        choice.output, choice.first_at, choice.last_at = prepared.new_processor(), 0.0, 0.0
        if prepared.echoes:
            self.echoes[choice.index] = prepared.echoes[prompt]
        choice.generation.resubmit(replace(prepared.engine_requests[prompt], choice=number), drop_output=True)

    async def next_deltas(self) -> list[CompletionDelta]:
        await self._has_deltas.wait()
        return self.take_deltas()

    async def all_deltas(self) -> list[CompletionDelta]:
        await self._ended.wait()
        if self.error:
            raise self.error
        return sorted(self.take_deltas(), key=lambda delta: delta.choice)

    def take_deltas(self) -> list[CompletionDelta]:
        self._has_deltas.clear()
        deltas, self._deltas = self._deltas, {}
        for index in deltas:
            self.choices[index].seen = True
        return list(deltas.values())

    def usage(self) -> TokenUsage:
        prefilled = [it.generation for it in self._leaders if it.generation.report or it.first_at]
        return TokenUsage(
            prompt_tokens=sum(len(generation.request.prompt) for generation in prefilled),
            cached_tokens=sum(it.report.cached_tokens for it in prefilled if it.report),
            output_tokens=sum(choice.output.tokens for choice in self.choices),
            reasoning_tokens=sum(choice.output.reasoning_tokens for choice in self.choices),
        )

    def timings(self) -> RequestTimings:
        generations = [leader.generation for leader in self._leaders]
        return RequestTimings(
            queue_ms=_milliseconds(min(generation.queue_seconds for generation in generations)),
            ttft_ms=_milliseconds(self._first_token_seconds()),
            tpot_ms=_milliseconds(self._output_token_seconds() or 0.0),
            transferred_tokens=sum(g.report.transferred_tokens for g in generations if g.report),
            migrations=sum(choice.generation.migrations for choice in self.choices),
        )

    def on_first_token(self) -> None:
        self._unstarted -= 1
        if not self._unstarted:
            self._on_all_started()

    def add(self, choice: "CompletionOutput", text: str) -> None:
        """Passes on what the choice's processor has just produced."""
        index, output, try_send_now = choice.index, choice.output, self.try_send_now
        if index not in self._deltas:
            plain = not (output.finish or output.scored or output.parsed)
            if plain and try_send_now and choice.seen and try_send_now(index, text):
                return
            self._deltas[index] = CompletionDelta(index)
        delta = self._deltas[index]
        delta.parts.append(text)
        if output.scored:
            delta.scored += output.take_scored()
        delta.finish = output.finish
        if output.parsed:
            delta.reasoning += output.parsed.reasoning
            delta.calls += output.parsed.calls
        self._has_deltas.set()
        if output.finish:
            self._unfinished -= 1
            if not self._unfinished:
                self._ended.set()

    def _cancel(self) -> None:
        for choice in self.choices:
            choice.generation.close()

    def _first_token_seconds(self) -> float:
        return min((c.first_at for c in self.choices if c.first_at), default=self.arrived) - self.arrived

    def _output_token_seconds(self) -> float | None:
        later_tokens = sum(choice.output.tokens - 1 for choice in self.choices if choice.output.tokens)
        seconds = sum(choice.last_at - choice.first_at for choice in self.choices)
        return seconds / later_tokens if later_tokens else None

    def _record_metrics(self) -> None:
        metrics, usage, timings = self.metrics, self.usage(), self.timings()
        metrics.active.dec()
        metrics.tokens.prompt += usage.prompt_tokens
        metrics.tokens.cached += usage.cached_tokens
        metrics.tokens.transferred += timings.transferred_tokens
        metrics.migrations.inc(timings.migrations)
        if not (self._unfinished or metrics.flex):
            metrics.queue_seconds.observe(timings.queue_ms / 1000)
            metrics.first_token_seconds.observe(self._first_token_seconds())
            if (seconds := self._output_token_seconds()) is not None:
                metrics.output_token_seconds.observe(seconds)


class CompletionOutput:
    """One choice: its sequence, and the processor that turns its tokens into text."""

    def __init__(self, parent: RequestOutput, index: int, request: EngineRequest) -> None:
        self.index = index
        self.output = parent.new_processor()
        self.generation = Generation(request, parent.dispatcher, self)
        self.followers: Sequence[CompletionOutput] = ()
        self.prompt_logprobs: PromptLogprobs | None = None
        """Set by its first token, if the client asked for them."""
        self.first_at = self.last_at = 0.0
        self.seen = False
        """Whether any of it has been sent to the client."""
        self._parent = parent
        self._counts = parent.metrics.tokens

    def on_tokens(self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> None:
        output, now = self.output, time.monotonic()
        before = output.tokens
        text = output.feed(tokens, logprobs, finish)
        if not self.first_at:
            self.first_at = self.last_at = now
            self._counts.add_first(output.tokens)
            self._parent.on_first_token()
            if self.generation.prompt_logprobs is not None:
                self.prompt_logprobs = self.generation.prompt_logprobs
            followers, self.followers = self.followers, ()
            for follower in followers:
                follower.prompt_logprobs = self.prompt_logprobs
                follower.generation.start(prefer=self.generation.worker)
        elif tokens:
            self._counts.add_next(output.tokens - before, now - self.last_at)
            self.last_at = now
        if output.finish:
            self.generation.close()  # The worker knows nothing of stop strings.
        if text or output.finish or output.parsed:
            self._parent.add(self, text)

    def on_error(self, error: RequestError) -> None:
        self._parent.fail(error)


def _for_choice(request: EngineRequest, number: int) -> EngineRequest:
    """Only a prompt's first choice scores it."""
    return replace(request, choice=number, prompt_logprobs=request.prompt_logprobs and not number)


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
