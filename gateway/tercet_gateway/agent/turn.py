"""One turn of the model, reported to an observer as it is written, and the totals over all turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tercet_gateway.serving.request_output import CompletionDelta, RequestTimings, TokenUsage
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.output.processor import ScoredToken
from tercet_gateway.text.tools import new_call_id
from tercet_gateway.types.request import FinishReason


@dataclass(eq=False, slots=True)
class GeneratedCall:
    """A tool call that the model is writing or has written."""

    name: str
    id: str = field(default_factory=new_call_id)
    arguments: str = ""
    complete: bool = False


class TurnObserver(Protocol):
    """Receives a turn as it is written: first its reasoning, then its text, then its calls in order."""

    def on_reasoning(self, text: str) -> None: ...

    def on_text(self, text: str, scored: Sequence[ScoredToken]) -> None: ...

    def on_call_start(self, call: GeneratedCall) -> None: ...

    def on_call_delta(self, call: GeneratedCall, text: str) -> None:
        """`call.arguments` already ends with `text`."""


class ModelTurn:
    """Collects one turn's reasoning, text and calls from its deltas."""

    def __init__(self, observer: TurnObserver) -> None:
        self.calls: list[GeneratedCall] = []
        self.finish: FinishReason | None = None
        self._observer = observer
        self._reasoning: list[str] = []
        self._text: list[str] = []

    def add(self, delta: CompletionDelta) -> None:
        observer = self._observer
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
            observer.on_reasoning(delta.reasoning)
        if text := delta.text:
            self._text.append(text)
            observer.on_text(text, delta.scored)
        for part in delta.calls:
            if part.name:
                self.calls.append(GeneratedCall(part.name))
                observer.on_call_start(self.calls[-1])
            else:
                call = self.calls[part.number]
                call.arguments += part.arguments
                call.complete = part.complete
                observer.on_call_delta(call, part.arguments)
        self.finish = delta.finish

    def message(self) -> ChatMessage:
        calls = tuple(ToolCall.from_json(call.id, call.name, call.arguments) for call in self.calls)
        return ChatMessage("assistant", ("".join(self._text),), "".join(self._reasoning), calls)


class LoopTotals:
    """The usage and timings of all the turns of one response."""

    def __init__(self) -> None:
        self.usage = TokenUsage(0, 0, 0)
        self._turns: list[tuple[RequestTimings, int]] = []

    def add(self, usage: TokenUsage, timings: RequestTimings) -> None:
        self.usage = TokenUsage(*map(sum, zip(self.usage, usage, strict=True)))
        self._turns.append((timings, max(0, usage.output_tokens - 1)))

    @property
    def timings(self) -> RequestTimings:
        turns = [timings for timings, _ in self._turns]
        gaps = sum(count for _, count in self._turns)
        return RequestTimings(
            queue_ms=round(sum(it.queue_ms for it in turns), 3),
            ttft_ms=turns[0].ttft_ms if turns else 0.0,
            tpot_ms=round(sum(it.tpot_ms * count for it, count in self._turns) / max(gaps, 1), 3),
            transferred_tokens=sum(it.transferred_tokens for it in turns),
            migrations=sum(it.migrations for it in turns),
        )
