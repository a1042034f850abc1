"""What a gateway measures of the loops in which it runs tools for a model."""

from prometheus_client import CollectorRegistry, Counter, Gauge

_ENDINGS = ("stop", "tool_calls", "length", "deadline", "failed")


class AgentMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.loops = Counter(
            "tercet_agent_loops",
            "Responses that offered the pool's tools. `tool_calls` is a call left to the client.",
            ("ending",),
            registry=registry,
        )
        for ending in _ENDINGS:
            self.loops.labels(ending)
        self.waiting = Gauge("tercet_agent_waiting", "Responses that wait for a tool.", registry=registry)
        tokens = Counter(
            "tercet_agent_earlier_tokens",
            "Tokens from before a tool call, by whether the next turn `reused` their KV or `recomputed` it.",
            ("kind",),
            registry=registry,
        )
        self._reused, self._recomputed = tokens.labels("reused"), tokens.labels("recomputed")

    def count_earlier(self, tokens: int, reused: int) -> None:
        self._reused.inc(reused)
        self._recomputed.inc(tokens - reused)
