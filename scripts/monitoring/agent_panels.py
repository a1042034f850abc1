"""The pool dashboard's row for agent loops."""

from monitoring.grafana import Panel
from monitoring.promql import POOL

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
