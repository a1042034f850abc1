"""What a tool worker measures."""

from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

from tercet_core.runtime.metrics import WAIT_BUCKETS, Pages, new_registry, task_gauge

Outcome = Literal["ok", "failed", "refused", "cancelled"]

SANDBOX_LABEL = "(sandbox)"
"""No MCP server can have this name."""
_LIMITS = ("time", "memory", "output", "processes", "disk")


@dataclass(frozen=True, slots=True)
class ToolServerMetrics:
    calls: dict[Outcome, Counter]
    call_seconds: Histogram
    queue_seconds: Histogram
    running: Gauge
    queued: Gauge
    up: Gauge


class ToolMetrics:
    def __init__(self) -> None:
        self.registry = registry = new_registry()
        self.tasks = task_gauge(registry)
        self.pages: Pages = {}
        self._calls = Counter(
            "tercet_tool_calls",
            f"Calls that ended. `python` has the server `{SANDBOX_LABEL}`. A `refused` call did not run.",
            ("server", "outcome"),
            registry=registry,
        )
        self._call_seconds = Histogram(
            "tercet_tool_call_seconds",
            "How long a call ran.",
            ("server",),
            buckets=(*WAIT_BUCKETS, 120, 300),
            registry=registry,
        )
        self._queue_seconds = Histogram(
            "tercet_tool_queue_seconds",
            "How long a call waited for its turn.",
            ("server",),
            buckets=WAIT_BUCKETS,
            registry=registry,
        )
        self._active = Gauge(
            "tercet_tool_active_calls",
            "Calls that are `running` or `queued`.",
            ("server", "state"),
            registry=registry,
        )
        self._up = Gauge(
            "tercet_tool_server_up",
            "1 if the server or the sandbox takes calls.",
            ("server",),
            registry=registry,
        )
        self.limits = Counter(
            "tercet_tool_limits_hit", "`python` calls that a limit ended.", ("limit",), registry=registry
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
