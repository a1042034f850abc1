"""What a worker measures of the KV tiers below the hot one, and of pages from its peers."""

from collections.abc import Callable
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tercet_core.runtime.metrics import WAIT_BUCKETS

Tier = Literal["warm", "cold"]
Origin = Literal[Tier, "peer"]
Drop = Literal["full", "disk"]
Miss = Literal["missing", "damaged", "foreign", "slow"]
FetchOutcome = Literal["complete", "partial", "failed", "too_slow"]


class CacheMetrics:
    def __init__(self, registry: CollectorRegistry, role: str) -> None:
        def counters(name: str, meaning: str, label: str, values: object) -> dict[str, Counter]:
            counter = Counter(name, meaning, ("role", label), registry=registry)
            return {value: counter.labels(role, value) for value in get_args(values)}

        self._role = role
        self._bytes = Gauge(
            "tercet_kv_tier_bytes",
            "Bytes `used` in the `warm` and `cold` tiers, and their `limit`. Cold counts its whole folder.",
            ("role", "tier", "state"),
            registry=registry,
        )
        self.written = counters("tercet_kv_written_pages", "Pages that moved down to a tier.", "tier", Tier)
        self.read = counters(
            "tercet_kv_read_pages", "Whole pages read from `warm`, `cold` or a `peer`.", "tier", Origin
        )
        self.dropped = counters(
            "tercet_kv_dropped_pages",
            "Pages that left the lowest tier because it was `full`, or that a failing `disk` did not take.",
            "cause",
            Drop,
        )
        self.misses = counters(
            "tercet_kv_misses",
            "Stored pages that were of no use: `missing`, `damaged`, `foreign`, or too `slow` to read.",
            "cause",
            Miss,
        )
        self.fetches = counters(
            "tercet_kv_fetches",
            "Fetches from a peer: `complete`, `partial`, `failed`, or not tried as `too_slow`.",
            "outcome",
            FetchOutcome,
        )
        self.restore_seconds = Histogram(
            "tercet_kv_restore_seconds",
            "Time to bring one sequence's pages up from the warm and cold tiers.",
            ["role"],
            buckets=WAIT_BUCKETS,
            registry=registry,
        ).labels(role)

    def watch(self, tier: Tier, limit: int, used: Callable[[], int]) -> None:
        self._bytes.labels(self._role, tier, "limit").set(limit)
        self._bytes.labels(self._role, tier, "used").set_function(used)
