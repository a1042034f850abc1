"""The pool dashboard's rows for agent loops and tool workers."""

from monitoring.grafana import Panel
from monitoring.promql import POOL

_UP = POOL.series("tercet_tool_server_up")

AGENTS = [
    Panel(
        "Loops",
        "Responses that offered the pool's tools, by how they ended.",
        "reqps",
        {"{{ending}}": POOL.rate("tercet_agent_loops_total", by="ending")},
    ),
    Panel(
        "Waiting for a tool",
        "Responses that wait for a tool call. They take no place in a batch.",
        "short",
        {"responses": POOL.total("tercet_agent_waiting")},
    ),
    Panel(
        "Earlier tokens after a call",
        "Much `recomputed` means that the tiers are too small for the waiting agents.",
        "ops",
        {"{{kind}}": POOL.rate("tercet_agent_earlier_tokens_total", by="kind")},
    ),
]

TOOLS = [
    Panel(
        "Tool calls",
        "By how they ended. A `refused` call did not run.",
        "ops",
        {"{{outcome}}": POOL.rate("tercet_tool_calls_total", by="outcome")},
    ),
    Panel(
        "Failed tool calls",
        "By server, and those for which a gateway got no result from a worker.",
        "ops",
        {
            "{{server}}": POOL.rate("tercet_tool_calls_total", 'outcome=~"failed|refused"', by="server"),
            "gateway: {{cause}}": POOL.rate("tercet_gateway_tool_failures_total", by="cause"),
        },
    ),
    Panel(
        "Tool call time", "Excludes the time in the queue.", "s", POOL.percentiles("tercet_tool_call_seconds")
    ),
    Panel(
        "Running and queued calls",
        "A lasting queue needs more workers, or a higher `concurrency`.",
        "short",
        {"{{server}} {{state}}": POOL.total("tercet_tool_active_calls", by="server, state")},
    ),
    Panel(
        "Wait for a turn",
        "The time that a call spends in a tool worker's queue.",
        "s",
        POOL.percentiles("tercet_tool_queue_seconds"),
    ),
    Panel(
        "Servers up",
        "The share of tool workers on which each takes calls.",
        "percentunit",
        {"{{server}}": f"avg by (server) ({_UP})"},
    ),
    Panel(
        "Sandbox limits hit",
        "`python` calls that a limit ended.",
        "ops",
        {"{{limit}}": POOL.rate("tercet_tool_limits_hit_total", by="limit")},
    ),
]
