"""One response: turns of the model, and between them the calls that the pool runs itself.

Each turn is an ordinary request whose prompt is the last turn's tokens and the results. So it is routed,
handed over and resumed like any other, and between turns the response holds nothing but cached pages.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, Protocol

from tercet_gateway.agent.executor import ToolExecutor
from tercet_gateway.agent.totals import LoopTotals
from tercet_gateway.agent.turn import GeneratedCall, ModelTurn, TurnObserver
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.inference_request import InferenceRequest, PreviousTurn
from tercet_gateway.serving.preprocessing import preprocess
from tercet_gateway.serving.request_output import RequestOutput
from tercet_gateway.tenants.admission import QueueSize
from tercet_gateway.tenants.context import RequestContext
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.tools import ToolChoice
from tercet_gateway.types.errors import RequestError, shutting_down

LoopEnding = Literal["stop", "tool_calls", "length", "deadline"]

_MIN_OUTPUT_TOKENS = 256
"""Results are shortened until the context has room for so many more."""
_MIN_RESULT_CHARACTERS = 200


class StreamingClient(Protocol):
    """One that wants a stream."""

    def wake(self) -> None:
        """The observer has something for it."""

    async def flush(self) -> None: ...


class AgentLoop:
    def __init__(
        self,
        gateway: Gateway,
        context: RequestContext,
        observer: TurnObserver,
        *,
        client: StreamingClient | None = None,
        runner: ToolExecutor | None = None,
        warnings: list[str] | None = None,
    ) -> None:
        """Without a `runner`, there is one turn. `warnings` is added to before the client gets anything."""
        self.totals = LoopTotals()
        self.stop_string: str | None = None
        self._gateway = gateway
        self._context = context
        self._observer = observer
        self._client = client
        self._runner = runner
        self._warnings = [] if warnings is None else warnings
        self._end_pause: Callable[[], None] = lambda: None

    async def run(self, question: InferenceRequest, approved: Sequence[GeneratedCall] = ()) -> LoopEnding:
        """The question's `max_tokens` is for all turns together. Raises RequestError.

        The `approved` calls run first. The question has them already, each with a result to be filled in.
        """
        aborted = False

        def abort() -> None:
            nonlocal aborted
            if not deadline.expired():
                aborted = True
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(self._runner.seconds if self._runner else None) as deadline:
                with self._gateway.track_loop(self._context.arrived, abort):
                    return await self._take_turns(question, approved)
        except TimeoutError:
            if not deadline.expired():
                raise
            if aborted:
                raise shutting_down() from None
            return "deadline"
        finally:
            self._end_pause()

    async def _take_turns(self, first: InferenceRequest, approved: Sequence[GeneratedCall]) -> LoopEnding:
        question, runner, calls = first, self._runner, approved
        if approved:
            question = await self._run_approved(first, approved)
        while True:
            try:
                turn, generation = await self._take_turn(_limit_tool_calls(question, runner))
            except RequestError as error:
                if error.code != "context_length_exceeded" or question is first:
                    raise
                if not (shorter := self._with_shorter_results(question, calls)):
                    return "length"
                question = shorter
                continue
            if turn.finish != "tool_calls" or not (runner and (calls := runner.ask_approvals(turn.calls))):
                return turn.finish or "stop"
            self._end_pause()
            self._end_pause = self._gateway.pause(generation, runner.expected_seconds(calls))
            results = await self._run(calls)
            if len(calls) < len(turn.calls):
                return "tool_calls"
            left = first.max_tokens and first.max_tokens - self.totals.usage.output_tokens
            if left == 0:
                return "length"
            question = _next_turn_request(question, [turn.message(), *results], generation, left)

    async def _run_approved(
        self, question: InferenceRequest, calls: Sequence[GeneratedCall]
    ) -> InferenceRequest:
        """A request that is going to be refused must run nothing, so it is admitted and tokenised first."""
        context = self._context
        context.reserve(QueueSize(1), flex=question.flex)
        await preprocess(question, context.tenant, None, await self._gateway.models.find(question.model))
        context.admit(flex=True)  # Like flex work, it is let in without being in line for a worker.
        results = {result.call_id: result for result in await self._run(calls)}
        choice = question.tool_choice
        return replace(
            question,
            messages=[results.get(message.call_id, message) for message in question.messages],
            tool_choice=_choice_after_calls(choice)
            if any(choice.allows(it.name) for it in calls)
            else choice,
            min_output_tokens=_least_room(question.max_tokens),
        )

    async def _run(self, calls: Sequence[GeneratedCall]) -> list[ChatMessage]:
        assert self._runner
        self._context.reserve(QueueSize(1))  # Or loops would pile up without bound in front of slow tools.
        self._context.usage.add(tool_calls=len(calls))
        with self._gateway.metrics.agents.waiting.track_inprogress():
            results = await self._runner.run(calls, self._client.wake if self._client else lambda: None)
        return [
            ChatMessage("tool", (result.text,), call_id=call.id, name=call.name)
            for call, result in zip(calls, results, strict=True)
        ]

    def _with_shorter_results(
        self, question: InferenceRequest, calls: Sequence[GeneratedCall]
    ) -> InferenceRequest | None:
        """The longest result of these calls loses its middle half. At last, any room will do."""
        messages, ids = list(question.messages), {call.id for call in calls}
        results = (at for at, message in enumerate(messages) if message.call_id in ids)
        at = max(results, key=lambda it: len(messages[it].text))
        text = messages[at].text
        if len(text) <= _MIN_RESULT_CHARACTERS:
            return replace(question, min_output_tokens=1) if question.min_output_tokens > 1 else None
        kept = len(text) // 4
        messages[at] = messages[at].with_text(f"{text[:kept]}\n[cut to fit the context]\n{text[-kept:]}")
        self._warn(f"the model got a result of {messages[at].name} without its middle, to fit the context")
        return replace(question, messages=messages)

    def _warn(self, *warnings: str) -> None:
        self._warnings += [it for it in warnings if it not in self._warnings]

    async def _take_turn(self, question: InferenceRequest) -> tuple[ModelTurn, Generation]:
        turn = ModelTurn(self._observer)
        async with self._gateway.generate(question, self._context) as answer:
            self._warn(*answer.warnings)
            try:
                await self._follow(answer, turn)
            finally:
                for delta in answer.take_deltas():  # What a turn that is cut off has written.
                    turn.take(delta)
                self.totals.add(answer.usage(), answer.timings())
            if question.previous_turn:
                earlier = len(question.previous_turn.tokens)
                self._gateway.metrics.agents.count_earlier(
                    earlier, min(earlier, answer.usage().cached_tokens)
                )
            (choice,) = answer.choices
            self.stop_string = choice.output.stop_string
            return turn, choice.generation

    async def _follow(self, answer: RequestOutput, turn: ModelTurn) -> None:
        while not turn.finish:
            for delta in await (answer.next_deltas() if self._client else answer.all_deltas()):
                turn.take(delta)
            if answer.error:
                raise answer.error
            if self._client:
                await self._client.flush()


def _limit_tool_calls(question: InferenceRequest, runner: ToolExecutor | None) -> InferenceRequest:
    """The grammar keeps the model within `max_tool_calls`, so no call is written that would not be run."""
    if not (runner and runner.targets):
        return question
    choice = question.tool_choice
    if runner.calls_left:
        return replace(
            question, tool_choice=choice._replace(max_calls=min(choice.max_calls, runner.calls_left))
        )
    names = {tool.name for tool in question.tools if choice.allows(tool.name)} - runner.targets.keys()
    return replace(question, tool_choice=choice._replace(names=frozenset(names)))


def _next_turn_request(
    question: InferenceRequest, added: Sequence[ChatMessage], ended: Generation, tokens_left: int | None
) -> InferenceRequest:
    request = ended.request
    return replace(
        question,
        messages=[*question.messages, *added],
        previous_turn=PreviousTurn(
            request.model_revision, [*request.prompt, *ended.output[:-1]], len(question.messages) + 1
        ),
        tool_choice=_choice_after_calls(question.tool_choice),
        max_tokens=tokens_left,
        min_output_tokens=_least_room(tokens_left),
    )


def _choice_after_calls(choice: ToolChoice) -> ToolChoice:
    """A call that was required has been made, and from here the model chooses."""
    return ToolChoice(None if choice.forced else choice.names, max_calls=choice.max_calls)


def _least_room(tokens_left: int | None) -> int:
    return min(_MIN_OUTPUT_TOKENS, tokens_left or _MIN_OUTPUT_TOKENS)
