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

    def flush_soon(self) -> None:
        """The observer has something for it."""

    async def flush(self) -> None: ...


class AgentLoop:
    def __init__(
        self,
        gateway: Gateway,
        context: RequestContext,
        observer: TurnObserver,
        warnings: list[str],
        client: StreamingClient | None,
        executor: ToolExecutor | None = None,
    ) -> None:
        """Without a `runner`, there is one turn. `warnings` is added to before the client gets anything."""
        self.totals = LoopTotals()
        self.stop_string: str | None = None
        self._gateway = gateway
        self._context = context
        self._observer = observer
        self._client = client
        self._executor = executor
        self._warnings = warnings
        self._end_pause: Callable[[], None] = lambda: None

    async def run(self, inference: InferenceRequest, approved: Sequence[GeneratedCall] = ()) -> LoopEnding:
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
            async with asyncio.timeout(
                self._executor.timeout_seconds if self._executor else None
            ) as deadline:
                with self._gateway.track_loop(self._context.arrived, abort):
                    return await self._run_turns(inference, approved)
        except TimeoutError:
            if not deadline.expired():
                raise
            if aborted:
                raise shutting_down() from None
            return "deadline"
        finally:
            self._end_pause()

    async def _run_turns(self, first: InferenceRequest, approved: Sequence[GeneratedCall]) -> LoopEnding:
        inference, executor, calls = first, self._executor, approved
        if approved:
            inference = await self._run_approved(first, approved)
        while True:
            try:
                turn, generation = await self._run_turn(_limit_tool_calls(inference, executor))
            except RequestError as error:
                if error.code != "context_length_exceeded" or inference is first:
                    raise
                if not (shorter := self._with_shorter_results(inference, calls)):
                    return "length"
                inference = shorter
                continue
            if turn.finish != "tool_calls" or not (
                executor and (calls := executor.request_approvals(turn.calls))
            ):
                return turn.finish or "stop"
            self._end_pause()
            self._end_pause = self._gateway.pause(generation, executor.expected_seconds(calls))
            results = await self._run_calls(calls)
            if len(calls) < len(turn.calls):
                return "tool_calls"
            left = first.max_tokens and first.max_tokens - self.totals.usage.output_tokens
            if left == 0:
                return "length"
            inference = _next_turn_request(inference, [turn.message(), *results], generation, left)

    async def _run_approved(
        self, inference: InferenceRequest, calls: Sequence[GeneratedCall]
    ) -> InferenceRequest:
        """A request that is going to be refused must run nothing, so it is admitted and tokenised first."""
        context = self._context
        context.reserve(QueueSize(1), flex=inference.flex)
        await preprocess(inference, context.tenant, None, await self._gateway.models.find(inference.model))
        context.admit(flex=True)  # Like flex work, it is let in without being in line for a worker.
        results = {result.call_id: result for result in await self._run_calls(calls)}
        choice = inference.tool_choice
        return replace(
            inference,
            messages=[results.get(message.call_id, message) for message in inference.messages],
            tool_choice=_choice_after_calls(choice)
            if any(choice.allows(it.name) for it in calls)
            else choice,
            min_output_tokens=_min_output_tokens(inference.max_tokens),
        )

    async def _run_calls(self, calls: Sequence[GeneratedCall]) -> list[ChatMessage]:
        assert self._executor
        self._context.reserve(QueueSize(1))  # Or loops would pile up without bound in front of slow tools.
        self._context.usage.add(tool_calls=len(calls))
        with self._gateway.metrics.agents.waiting.track_inprogress():
            results = await self._executor.run(
                calls, self._client.flush_soon if self._client else lambda: None
            )
        return [
            ChatMessage("tool", (result.text,), call_id=call.id, name=call.name)
            for call, result in zip(calls, results, strict=True)
        ]

    def _with_shorter_results(
        self, inference: InferenceRequest, calls: Sequence[GeneratedCall]
    ) -> InferenceRequest | None:
        """The longest result of these calls loses its middle half. At last, any room will do."""
        messages, ids = list(inference.messages), {call.id for call in calls}
        results = (at for at, message in enumerate(messages) if message.call_id in ids)
        at = max(results, key=lambda it: len(messages[it].text))
        text = messages[at].text
        if len(text) <= _MIN_RESULT_CHARACTERS:
            return replace(inference, min_output_tokens=1) if inference.min_output_tokens > 1 else None
        kept = len(text) // 4
        messages[at] = messages[at].with_text(f"{text[:kept]}\n[cut to fit the context]\n{text[-kept:]}")
        self._warn(f"the model got a result of {messages[at].name} without its middle, to fit the context")
        return replace(inference, messages=messages)

    def _warn(self, *warnings: str) -> None:
        self._warnings += [it for it in warnings if it not in self._warnings]

    async def _run_turn(self, inference: InferenceRequest) -> tuple[ModelTurn, Generation]:
        turn = ModelTurn(self._observer)
        async with self._gateway.generate(inference, self._context) as output:
            self._warn(*output.warnings)
            try:
                await self._read_output(output, turn)
            finally:
                for delta in output.take_deltas():  # What a turn that is cut off has written.
                    turn.add(delta)
                self.totals.add(output.usage(), output.timings())
            if inference.previous_turn:
                earlier = len(inference.previous_turn.tokens)
                self._gateway.metrics.agents.count_earlier(
                    earlier, min(earlier, output.usage().cached_tokens)
                )
            (choice,) = output.choices
            self.stop_string = choice.output.stop_string
            return turn, choice.generation

    async def _read_output(self, output: RequestOutput, turn: ModelTurn) -> None:
        while not turn.finish:
            for delta in await (output.next_deltas() if self._client else output.all_deltas()):
                turn.add(delta)
            if output.error:
                raise output.error
            if self._client:
                await self._client.flush()


def _limit_tool_calls(inference: InferenceRequest, executor: ToolExecutor | None) -> InferenceRequest:
    """The grammar keeps the model within `max_tool_calls`, so no call is written that would not be run."""
    if not (executor and executor.targets):
        return inference
    choice = inference.tool_choice
    if executor.calls_left:
        return replace(
            inference, tool_choice=choice._replace(max_calls=min(choice.max_calls, executor.calls_left))
        )
    names = {tool.name for tool in inference.tools if choice.allows(tool.name)} - executor.targets.keys()
    return replace(inference, tool_choice=choice._replace(names=frozenset(names)))


def _next_turn_request(
    inference: InferenceRequest, added: Sequence[ChatMessage], ended: Generation, tokens_left: int | None
) -> InferenceRequest:
    request = ended.request
    return replace(
        inference,
        messages=[*inference.messages, *added],
        previous_turn=PreviousTurn(
            request.model_revision, [*request.prompt, *ended.output[:-1]], len(inference.messages) + 1
        ),
        tool_choice=_choice_after_calls(inference.tool_choice),
        max_tokens=tokens_left,
        min_output_tokens=_min_output_tokens(tokens_left),
    )


def _choice_after_calls(choice: ToolChoice) -> ToolChoice:
    """A call that was required has been made, and from here the model chooses."""
    return ToolChoice(None if choice.forced else choice.names, max_calls=choice.max_calls)


def _min_output_tokens(tokens_left: int | None) -> int:
    return min(_MIN_OUTPUT_TOKENS, tokens_left or _MIN_OUTPUT_TOKENS)
