"""The metrics of a tool worker."""

from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

from tercet_core.runtime.metrics.registry import WAIT_BUCKETS, MetricsRegistry
from tercet_core.runtime.metrics.server import Pages

Outcome = Literal["ok", "failed", "refused", "cancelled"]

SANDBOX_LABEL = "(sandbox)"
"""No MCP server can have this name."""
_LIMITS = ("time", "memory", "output", "processes", "disk")


@dataclass(frozen=True, slots=True)
class ToolServerMetrics:
    """The series of one MCP server, or of the sandbox."""

    calls: dict[Outcome, Counter]
    call_seconds: Histogram
    queue_seconds: Histogram
    running: Gauge
    queued: Gauge
    up: Gauge


class ToolMetrics:
    """All the metrics of a tool worker."""

    def __init__(self) -> None:
        self.registry = registry = MetricsRegistry()
        self.tasks = registry.task_gauge()
        self.pages: Pages = {}
        self._calls = registry.counter(
            "tercet_tool_calls",
            f"Calls that ended. `python` has the server `{SANDBOX_LABEL}`. A `refused` call did not run.",
            "server",
            "outcome",
        )
        self._call_seconds = registry.histogram(
            "tercet_tool_call_seconds", "How long a call ran.", "server", buckets=(*WAIT_BUCKETS, 120, 300)
        )
        self._queue_seconds = registry.histogram(
            "tercet_tool_queue_seconds", "How long a call was queued.", "server"
        )
        self._active = registry.gauge(
            "tercet_tool_active_calls", "Calls that are `running` or `queued`.", "server", "state"
        )
        self._up = registry.gauge(
            "tercet_tool_server_up", "1 if the server or the sandbox takes calls.", "server"
        )
        self.limits = registry.counter(
            "tercet_tool_limits_hit", "`python` calls that a limit ended.", "limit"
        )
        for limit in _LIMITS:
            self.limits.labels(limit)

    def server(self, name: str) -> ToolServerMetrics:
        label = name or SANDBOX_LABEL
        return ToolServerMetrics(
            {outcome: self._calls.labels(label, outcome) for outcome in get_args(Outcome)},
            self._call_seconds.labels(label),
            self._queue_seconds.labels(label),
            self._active.labels(label, "running"),
            self._active.labels(label, "queued"),
            self._up.labels(label),
        )
