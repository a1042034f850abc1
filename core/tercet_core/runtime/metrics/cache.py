"""A worker's metrics for the warm and cold KV tiers, and for pages fetched from peers."""

from collections.abc import Callable
from typing import Literal, get_args

from prometheus_client import Counter

from tercet_core.runtime.metrics.registry import MetricsRegistry

Tier = Literal["warm", "cold"]
Origin = Literal[Tier, "peer"]
Drop = Literal["full", "disk"]
Miss = Literal["missing", "damaged", "foreign", "slow"]
FetchOutcome = Literal["complete", "partial", "failed", "too_slow"]


class CacheMetrics:
    """The series of a worker's warm and cold tiers and its peer fetches."""

    def __init__(self, registry: MetricsRegistry, role: str) -> None:
        def counters(name: str, text: str, label: str, values: object) -> dict[str, Counter]:
            counter = registry.counter(name, text, "role", label)
            return {value: counter.labels(role, value) for value in get_args(values)}

        self._role = role
        self._bytes = registry.gauge(
            "tercet_kv_tier_bytes",
            "Bytes `used` in the `warm` and `cold` tiers, and their `limit`. Cold counts its whole folder.",
            "role",
            "tier",
            "state",
        )
        self.written = counters("tercet_kv_written_pages", "Pages offloaded to a tier.", "tier", Tier)
        self.read = counters(
            "tercet_kv_read_pages", "Whole pages read from `warm`, `cold` or a `peer`.", "tier", Origin
        )
        self.dropped = counters(
            "tercet_kv_dropped_pages",
            "Pages lost because the lowest tier was `full`, or because a write to `disk` failed.",
            "cause",
            Drop,
        )
        self.misses = counters(
            "tercet_kv_misses",
            "Unusable stored pages: `missing`, `damaged`, `foreign`, or too `slow` to read.",
            "cause",
            Miss,
        )
        self.fetches = counters(
            "tercet_kv_fetches",
            "Fetches from a peer: `complete`, `partial`, `failed`, or not tried as `too_slow`.",
            "outcome",
            FetchOutcome,
        )
        self.restore_seconds = registry.histogram(
            "tercet_kv_restore_seconds",
            "Time to load one sequence's pages from the warm and cold tiers.",
            "role",
        ).labels(role)

    def watch(self, tier: Tier, limit: int, used: Callable[[], int]) -> None:
        self._bytes.labels(self._role, tier, "limit").set(limit)
        self._bytes.labels(self._role, tier, "used").set_function(used)
