"""Runs the tool calls of one response on the pool's tool workers."""

import asyncio
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tercet_gateway.agent.turn import GeneratedCall
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.types.tools import ToolResult

_REMEMBERED_TOOLS = 4096


class HostedTool(NamedTuple):
    """A tool that the pool runs, named as its server lists it."""

    server: str
    name: str


class ExecutionObserver(Protocol):
    """Receives the progress of the calls that the pool runs."""

    def on_approval_needed(self, call: GeneratedCall) -> None: ...

    def on_call_running(self, call: GeneratedCall) -> None: ...

    def on_call_result(self, call: GeneratedCall, result: ToolResult) -> None: ...


class ToolDurations:
    """A moving average of each tool's run time, which tells a worker how long a sequence will pause."""

    def __init__(self) -> None:
        self._seconds: dict[HostedTool, float] = {}

    def expected(self, target: HostedTool) -> float:
        return self._seconds.get(target, 0.0)

    def record(self, target: HostedTool, seconds: float) -> None:
        self._seconds[target] = (self._seconds.pop(target, seconds) + seconds) / 2
        if len(self._seconds) > _REMEMBERED_TOOLS:
            del self._seconds[next(iter(self._seconds))]


@dataclass
class ToolExecutor:
    """Runs one response's calls of hosted tools, and keeps count of how many it may still run."""

    pool: ToolPoolClient
    targets: Mapping[str, HostedTool]
    """The hosted tools, by the names that the model knows."""
    observer: ExecutionObserver
    durations: ToolDurations
    tenant: str
    calls_left: int
    needing_approval: Container[str]
    has_run: bool = False

    def request_approvals(self, calls: Sequence[GeneratedCall]) -> list[GeneratedCall]:
        """Reports the calls that need approval, and returns the hosted calls that need none."""
        for call in calls:
            if call.name in self.needing_approval:
                self.observer.on_approval_needed(call)
        return [it for it in calls if it.name in self.targets and it.name not in self.needing_approval]

    def expected_seconds(self, calls: Sequence[GeneratedCall]) -> float:
        return max(self.durations.expected(self.targets[call.name]) for call in calls)

    async def run(self, calls: Sequence[GeneratedCall], on_event: Callable[[], None]) -> list[ChatMessage]:
        """Runs the calls concurrently. `on_event` is called after each event that the observer gets."""
        self.calls_left -= len(calls)
        self.has_run = True
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._run(call, on_event)) for call in calls]
        return [task.result() for task in tasks]

    async def _run(self, call: GeneratedCall, on_event: Callable[[], None]) -> ChatMessage:
        target, began = self.targets[call.name], time.monotonic()
        self.observer.on_call_running(call)
        on_event()
        result = await self.pool.call(*target, call.arguments, self.tenant)
        self.durations.record(target, time.monotonic() - began)
        self.observer.on_call_result(call, result)
        on_event()
        return ChatMessage("tool", (result.text,), call_id=call.id, name=call.name)
