"""The metrics of a tool worker."""

from typing import Literal

from tercet_core.runtime.metrics.registry import WAIT_BUCKETS, LabelledMetrics, MetricsRegistry
from tercet_core.runtime.metrics.server import Pages

Outcome = Literal["ok", "failed", "refused", "cancelled"]

SANDBOX_LABEL = "(sandbox)"
"""No MCP server can have this name."""
_BUCKETS = (*WAIT_BUCKETS, 120, 300)
_LIMITS = ("time", "memory", "output", "processes", "disk")


class ToolServerMetrics:
    """The series of one MCP server, or of the sandbox."""

    def __init__(self, registry: MetricsRegistry, server: str) -> None:
        define = LabelledMetrics(registry, server=server)
        text = f"Calls that ended. `python` has the server `{SANDBOX_LABEL}`. A `refused` call did not run."
        self.calls = define.counters("tercet_tool_calls", text, "outcome", Outcome)
        self.call_seconds = define.histogram("tercet_tool_call_seconds", "How long a call ran.", _BUCKETS)
        self.queue_seconds = define.histogram("tercet_tool_queue_seconds", "How long a call was queued.")
        active = define.gauge("tercet_tool_active_calls", "Calls that are `running` or `queued`.", "state")
        self.running, self.queued = active("running"), active("queued")
        self.up = define.gauge("tercet_tool_server_up", "1 if the server or the sandbox takes calls.")()


class ToolMetrics:
    """All the metrics of a tool worker."""

    def __init__(self) -> None:
        self.registry = registry = MetricsRegistry()
        self.tasks = registry.task_gauge()
        self.pages: Pages = {}
        text = "`python` calls that hit a limit."
        self.limits = registry.counter("tercet_tool_limits_hit", text, limit=_LIMITS)

    def server(self, name: str) -> ToolServerMetrics:
        return ToolServerMetrics(self.registry, name or SANDBOX_LABEL)
