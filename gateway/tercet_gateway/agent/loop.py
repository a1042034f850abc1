"""The agent loop: turns of the model, and between them the tool calls that the pool runs itself.

Each turn is an ordinary request whose prompt is the last turn's tokens plus the results. So it is routed,
handed off and resumed like any other, and between turns a response holds nothing but cached pages.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from tercet_gateway.agent.executor import ToolExecutor
from tercet_gateway.agent.turn import GeneratedCall, LoopTotals, ModelTurn, TurnObserver
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.inference_request import InferenceRequest, PreviousTurn
from tercet_gateway.serving.preprocessing import preprocess
from tercet_gateway.tenants.admission import QueueSize
from tercet_gateway.tenants.context import RequestContext
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.tools import ToolChoice
from tercet_gateway.types.errors import RequestError, shutting_down

LoopEnding = Literal["stop", "tool_calls", "length", "deadline"]

_MIN_OUTPUT_TOKENS = 256
"""Tool results are shortened until the context has room for this many output tokens."""
_MIN_RESULT_CHARACTERS = 200


class StreamingClient(Protocol):
    """The stream that carries the observer's events to a client."""

    async def flush(self) -> None: ...

    def flush_soon(self) -> None: ...


@dataclass
class AgentLoop:
    """Runs the turns of one response and reports them to an observer. With no executor, there is one turn."""

    gateway: Gateway
    context: RequestContext
    observer: TurnObserver
    warnings: list[str]
    client: StreamingClient | None
    executor: ToolExecutor | None = None
    totals: LoopTotals = field(default_factory=LoopTotals)
    stop_string: str | None = None
    _end_pause: Callable[[], object] = lambda: None

    async def run(self, request: InferenceRequest, approved: Sequence[GeneratedCall] = ()) -> LoopEnding:
        """The request's `max_tokens` covers all turns together. Raises RequestError.

        The `approved` calls run first. The request's messages have them already, with empty results.
        """
        aborted, executor = False, self.executor
        seconds = executor.pool.settings.loop_seconds if executor and executor.targets else None

        def abort() -> None:
            nonlocal aborted
            if not deadline.expired():
                aborted = True
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(seconds) as deadline:
                with self.gateway.abortable(self.context.arrived, abort):
                    return await self._run_turns(request, list(approved))
        except TimeoutError:
            if not deadline.expired():
                raise
            if aborted:
                raise shutting_down() from None
            return "deadline"
        finally:
            self._end_pause()

    async def _run_turns(self, first: InferenceRequest, calls: list[GeneratedCall]) -> LoopEnding:
        executor = self.executor
        request = await self._run_approved(first, calls) if calls else first
        while True:
            try:
                turn, generation = await self._run_turn(_limit_tool_calls(request, executor))
            except RequestError as error:
                if error.code != "context_length_exceeded" or request is first:
                    raise
                if not (shorter := self._shorten_results(request, {call.id for call in calls})):
                    return "length"
                request = shorter
                continue
            if turn.finish != "tool_calls" or not executor:
                return turn.finish or "stop"
            if not (calls := executor.request_approvals(turn.calls)):
                return "tool_calls"
            self._end_pause()
            self._end_pause = self.gateway.pause(generation, executor.expected_seconds(calls))
            results = await self._run_calls(calls)
            if len(calls) < len(turn.calls):  # The client must run or approve the others.
                return "tool_calls"
            left = first.max_tokens and first.max_tokens - self.totals.usage.output_tokens
            if left == 0:
                return "length"
            request = _next_turn_request(request, [turn.message(), *results], generation, left)

    async def _run_turn(self, request: InferenceRequest) -> tuple[ModelTurn, Generation]:
        turn = ModelTurn(self.observer)
        async with self.gateway.generate(request, self.context) as output:
            self._warn(*output.warnings)
            try:
                while not turn.finish:
                    for delta in await (output.next_deltas() if self.client else output.all_deltas()):
                        turn.add(delta)
                    if output.error:
                        raise output.error
                    if self.client:
                        await self.client.flush()
            finally:
                for delta in output.take_deltas():  # A turn that is cut off keeps what it has written.
                    turn.add(delta)
                self.totals.add(output.usage(), output.timings())
            if request.previous_turn:
                tokens = len(request.previous_turn.tokens)
                self.gateway.metrics.agents.count_reuse(tokens, min(tokens, output.usage().cached_tokens))
            (choice,) = output.choices
            self.stop_string = choice.output.stop_string
            return turn, choice.generation

    async def _run_approved(self, first: InferenceRequest, calls: list[GeneratedCall]) -> InferenceRequest:
        """A request that will be refused must run no tool, so it is admitted and preprocessed first."""
        self.context.reserve(QueueSize(1), flex=first.flex)
        resolved = await self.gateway.images.resolve(first, self.context.tenant)
        await preprocess(resolved, await self.gateway.models.find(first.model))
        self.context.admit(flex=True)  # It is not waiting for a worker yet, so it must not count as queued.
        results = {result.call_id: result for result in await self._run_calls(calls)}
        choice = first.tool_choice
        if any(choice.allows(call.name) for call in calls):
            choice = _choice_after_calls(choice)
        return replace(
            first,
            messages=[results.get(message.call_id, message) for message in first.messages],
            tool_choice=choice,
            min_output_tokens=_min_output_tokens(first.max_tokens),
        )

    async def _run_calls(self, calls: Sequence[GeneratedCall]) -> list[ChatMessage]:
        assert self.executor
        self.context.reserve(QueueSize(1))  # Otherwise loops could pile up without bound on slow tools.
        self.context.usage.add(tool_calls=len(calls))
        with self.gateway.metrics.agents.waiting.track_inprogress():
            return await self.executor.run(calls, self.client.flush_soon if self.client else lambda: None)

    def _shorten_results(self, request: InferenceRequest, ids: set[str]) -> InferenceRequest | None:
        """Cuts the middle half of the longest result. Once all are short, asks for only one output token."""
        messages = list(request.messages)
        results = (at for at, message in enumerate(messages) if message.call_id in ids)
        at = max(results, key=lambda it: len(messages[it].text))
        text = messages[at].text
        if len(text) <= _MIN_RESULT_CHARACTERS:
            return replace(request, min_output_tokens=1) if request.min_output_tokens > 1 else None
        kept = len(text) // 4
        messages[at] = messages[at].with_text(f"{text[:kept]}\n[cut to fit the context]\n{text[-kept:]}")
        self._warn(f"the model got a result of {messages[at].name} without its middle, to fit the context")
        return replace(request, messages=messages)

    def _warn(self, *warnings: str) -> None:
        self.warnings += [it for it in warnings if it not in self.warnings]


def _limit_tool_calls(request: InferenceRequest, executor: ToolExecutor | None) -> InferenceRequest:
    """The grammar keeps the model within `max_tool_calls`, so it writes no call that would not be run."""
    if not (executor and executor.targets):
        return request
    choice = request.tool_choice
    if executor.calls_left:
        choice = choice._replace(max_calls=min(choice.max_calls, executor.calls_left))
    else:
        names = {tool.name for tool in request.tools if choice.allows(tool.name)} - executor.targets.keys()
        choice = choice._replace(names=frozenset(names))
    return replace(request, tool_choice=choice)


def _next_turn_request(
    request: InferenceRequest, added: Sequence[ChatMessage], ended: Generation, tokens_left: int | None
) -> InferenceRequest:
    tokens = [*ended.request.prompt, *ended.output[:-1]]
    return replace(
        request,
        messages=[*request.messages, *added],
        previous_turn=PreviousTurn(ended.request.model_revision, tokens, len(request.messages) + 1),
        tool_choice=_choice_after_calls(request.tool_choice),
        max_tokens=tokens_left,
        min_output_tokens=_min_output_tokens(tokens_left),
    )


def _choice_after_calls(choice: ToolChoice) -> ToolChoice:
    """A required call has been made, so in later turns the model chooses."""
    return ToolChoice(None if choice.forced else choice.names, max_calls=choice.max_calls)


def _min_output_tokens(tokens_left: int | None) -> int:
    return min(_MIN_OUTPUT_TOKENS, tokens_left or _MIN_OUTPUT_TOKENS)
