"""The metrics of a tool worker."""

from typing import Literal, get_args

from prometheus_client import Counter

from tercet_core.runtime.metrics.registry import WAIT_BUCKETS, MetricsRegistry
from tercet_core.runtime.metrics.server import Pages

Outcome = Literal["ok", "failed", "refused", "cancelled"]

SANDBOX_LABEL = "(sandbox)"
"""No MCP server can have this name."""
_CALL_BUCKETS = (*WAIT_BUCKETS, 120, 300)
_LIMITS = ("time", "memory", "output", "processes", "disk")


class ToolServerMetrics:
    """The series of one MCP server, or of the sandbox."""

    def __init__(self, registry: MetricsRegistry, server: str) -> None:
        counter, gauge, histogram = registry.counter, registry.gauge, registry.histogram
        text = f"Calls that ended. `python` has the server `{SANDBOX_LABEL}`. A `refused` call did not run."
        calls = counter("tercet_tool_calls", text, "server", "outcome")
        self.calls: dict[Outcome, Counter] = {it: calls.labels(server, it) for it in get_args(Outcome)}
        ran = histogram("tercet_tool_call_seconds", "How long a call ran.", "server", buckets=_CALL_BUCKETS)
        queued = histogram("tercet_tool_queue_seconds", "How long a call was queued.", "server")
        self.call_seconds, self.queue_seconds = ran.labels(server), queued.labels(server)
        active = gauge("tercet_tool_active_calls", "Calls that are `running` or `queued`.", "server", "state")
        self.running, self.queued = active.labels(server, "running"), active.labels(server, "queued")
        up = gauge("tercet_tool_server_up", "1 if the server or the sandbox takes calls.", "server")
        self.up = up.labels(server)


class ToolMetrics:
    """All the metrics of a tool worker."""

    def __init__(self) -> None:
        self.registry = registry = MetricsRegistry()
        self.tasks = registry.task_gauge()
        self.pages: Pages = {}
        self.limits = registry.counter("tercet_tool_limits_hit", "`python` calls that hit a limit.", "limit")
        for limit in _LIMITS:
            self.limits.labels(limit)

    def server(self, name: str) -> ToolServerMetrics:
        return ToolServerMetrics(self.registry, name or SANDBOX_LABEL)
