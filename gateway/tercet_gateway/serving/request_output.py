"""The answer to one HTTP request: its choices as text, and its usage and timings.

Tokens are turned into text as they come off a worker's stream. Plain text goes straight to a client that
keeps up. All else gathers here until the HTTP handler takes it, so a slow client gets fewer, larger writes
and delays nobody else.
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
from tercet_gateway.text.output.parser import ParsedDelta, ToolCallDelta
from tercet_gateway.text.output.processor import OutputProcessor, ScoredToken
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.request import EngineRequest, FinishReason, Logprobs


@dataclass(slots=True)
class CompletionDelta:
    """What one choice has added since it was last taken."""

    choice: int
    parts: list[str] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish: FinishReason | None = None
    reasoning: str = ""
    """It comes before the text, and `calls` after."""
    calls: list[ToolCallDelta] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class TokenUsage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0


class RequestTimings(NamedTuple):
    queue_ms: float
    ttft_ms: float
    tpot_ms: float
    transferred_tokens: int
    migrations: int


class RequestOutput:
    def __init__(
        self,
        tokenised: PreprocessedRequest,
        n: int,
        dispatcher: Dispatcher,
        metrics: RequestMetrics,
        arrived: float,
    ) -> None:
        """`n` choices for each request, numbered through."""
        requests, new_output, self.warnings, echoes = tokenised
        self.echoes = [echo for echo in echoes for _ in range(n)]
        """For each choice, or for none."""
        self.metrics = metrics
        self.error: RequestError | None = None
        self.active = False
        """Set whenever there is something new to send."""
        self.try_send_now: Callable[[int, str], bool] | None = None
        """Is offered a choice's text when nothing waits to go before it, and says whether it has sent it."""
        self.served: Callable[[], None] = lambda: None
        """Is called when every choice has had a token."""
        self.arrived = arrived
        self.choices = [
            CompletionOutput(
                self, index * n + number, replace(request, choice=number), new_output(), dispatcher
            )
            for index, request in enumerate(requests)
            for number in range(n)
        ]
        self._leaders = self.choices[::n]
        for leader in self._leaders:
            leader.followers = self.choices[leader.index + 1 : leader.index + n]
        self._unfinished = self._unbegun = len(self.choices)
        self._deltas: dict[int, CompletionDelta] = {}
        self._news = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def start(self) -> None:
        """The other choices of a prompt follow when the first has its pages, and share them."""
        self.metrics.active.inc()
        for leader in self._leaders:
            leader.generation.start()

    def close(self) -> None:
        """Stop whatever still runs, and count what was done. Call it once, after `start`."""
        self._cancel()
        self._record()
        self.choices = self._leaders = []  # They refer back, and would keep the prompts until a collection.

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self.error = error
            self._cancel()
            self._ended.set()
            self._news.set()

    def restart(
        self, choice: "CompletionOutput", requests: Sequence[EngineRequest], output: OutputProcessor
    ) -> None:
        """Replace a queued choice that the client has seen nothing of. `requests` has one for each prompt."""
        prompt, number = divmod(choice.index, len(self.choices) // len(requests))
        self._deltas.pop(choice.index, None)
        self._unbegun += bool(choice.first_at)
        choice.output, choice.first_at, choice.last_at = output, 0.0, 0.0
        choice.generation.resubmit(replace(requests[prompt], choice=number), afresh=True)

    def wake(self) -> None:
        """Make `next_deltas` return, perhaps with nothing."""
        self._news.set()

    async def next_deltas(self) -> list[CompletionDelta]:
        await self._news.wait()
        return self.take_deltas()

    async def all_deltas(self) -> list[CompletionDelta]:
        await self._ended.wait()
        if self.error:
            raise self.error
        return sorted(self.take_deltas(), key=lambda delta: delta.choice)

    def take_deltas(self) -> list[CompletionDelta]:
        self._news.clear()
        deltas, self._deltas = self._deltas, {}
        for index in deltas:
            self.choices[index].seen = True
        return list(deltas.values())

    def usage(self) -> TokenUsage:
        read = [leader.generation for leader in self._leaders if leader.generation.report or leader.first_at]
        return TokenUsage(
            prompt_tokens=sum(len(generation.request.prompt) for generation in read),
            cached_tokens=sum(generation.report.cached_tokens for generation in read if generation.report),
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

    def began(self) -> None:
        self._unbegun -= 1
        if not self._unbegun:
            self.served()

    def add(
        self,
        choice: "CompletionOutput",
        text: str,
        scored: Sequence[ScoredToken],
        finish: FinishReason | None,
    ) -> None:
        self.active = True
        index, shortcut = choice.index, self.try_send_now
        if index not in self._deltas:
            if shortcut and choice.seen and not finish and not scored and shortcut(index, text):
                return
            self._deltas[index] = CompletionDelta(index)
        delta = self._deltas[index]
        delta.parts.append(text)
        delta.scored += scored
        delta.finish = finish
        self._news.set()
        if finish:
            self._unfinished -= 1
            if not self._unfinished:
                self._ended.set()

    def add_aside(self, choice: "CompletionOutput", aside: ParsedDelta) -> None:
        self.active = True
        delta = self._deltas.setdefault(choice.index, CompletionDelta(choice.index))
        delta.reasoning += aside.reasoning
        delta.calls += aside.calls
        self._news.set()

    def _cancel(self) -> None:
        for choice in self.choices:
            choice.generation.cancel()

    def _first_token_seconds(self) -> float:
        return min((c.first_at for c in self.choices if c.first_at), default=self.arrived) - self.arrived

    def _output_token_seconds(self) -> float | None:
        later_tokens = sum(choice.output.tokens - 1 for choice in self.choices if choice.output.tokens)
        seconds = sum(choice.last_at - choice.first_at for choice in self.choices)
        return seconds / later_tokens if later_tokens else None

    def _record(self) -> None:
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
    def __init__(
        self,
        answer: RequestOutput,
        index: int,
        request: EngineRequest,
        output: OutputProcessor,
        dispatcher: Dispatcher,
    ) -> None:
        self.index = index
        self.output = output
        self.generation = Generation(request, dispatcher, self)
        self.followers: Sequence[CompletionOutput] = ()
        self.first_at = self.last_at = 0.0
        self.seen = False
        """Whether some of it has gone to the client."""
        self._answer = answer
        self._counts = answer.metrics.tokens

    def on_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None
    ) -> None:
        output, now = self.output, time.monotonic()
        before = output.tokens
        text = output.feed(tokens, logprobs, finish)
        if not self.first_at:
            self.first_at = self.last_at = now
            self._counts.begin(output.tokens)
            self._answer.began()
            followers, self.followers = self.followers, ()
            for follower in followers:
                follower.generation.start(prefer=self.generation.worker)
        elif tokens:
            self._counts.follow(output.tokens - before, now - self.last_at)
            self.last_at = now
        if output.finish:
            self.generation.cancel()  # The worker knows nothing of stop strings.
        if output.parsed:
            self._answer.add_aside(self, output.parsed)
        if text or output.finish or output.parsed:
            self._answer.add(self, text, output.take_scored() if output.scored else (), output.finish)

    def on_error(self, error: RequestError) -> None:
        self._answer.fail(error)


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
