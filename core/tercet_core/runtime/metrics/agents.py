"""The gateway's metrics for agent loops, in which it runs tools for a model."""

from tercet_core.runtime.metrics.registry import MetricsRegistry

_ENDINGS = ("stop", "tool_calls", "length", "deadline", "failed")


class AgentMetrics:
    """The series of a gateway's agent loops."""

    def __init__(self, registry: MetricsRegistry) -> None:
        self.loops = registry.counter(
            "tercet_agent_loops",
            "Responses that offered the pool's tools. `tool_calls` is a call left to the client.",
            "ending",
        )
        for ending in _ENDINGS:
            self.loops.labels(ending)
        self.waiting = registry.gauge("tercet_agent_waiting", "Responses that wait for a tool.")
        tokens = registry.counter(
            "tercet_agent_earlier_tokens",
            "Tokens from before a tool call, by whether the next turn `reused` their KV or `recomputed` it.",
            "kind",
        )
        self._reused, self._recomputed = tokens.labels("reused"), tokens.labels("recomputed")

    def count_reuse(self, tokens: int, reused: int) -> None:
        self._reused.inc(reused)
        self._recomputed.inc(tokens - reused)
