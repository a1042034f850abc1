"""A worker's metrics for the warm and cold KV tiers, and for pages fetched from peers."""

from collections.abc import Callable
from typing import Literal

from tercet_core.runtime.metrics.registry import LabelledMetrics

Tier = Literal["warm", "cold"]
Origin = Literal[Tier, "peer"]
Drop = Literal["full", "disk"]
Miss = Literal["missing", "damaged", "foreign", "slow"]
FetchOutcome = Literal["complete", "partial", "failed", "too_slow"]


class CacheMetrics:
    """The series of a worker's warm and cold tiers and its peer fetches."""

    def __init__(self, define: LabelledMetrics) -> None:
        self._bytes = define.gauge(
            "tercet_kv_tier_bytes",
            "Bytes `used` in the `warm` and `cold` tiers, and their `limit`. Cold counts its whole folder.",
            "tier",
            "state",
        )
        self.written = define.counters("tercet_kv_written_pages", "Pages offloaded to a tier.", "tier", Tier)
        self.read = define.counters(
            "tercet_kv_read_pages", "Whole pages read from `warm`, `cold` or a `peer`.", "tier", Origin
        )
        self.dropped = define.counters(
            "tercet_kv_dropped_pages",
            "Pages lost because the lowest tier was `full`, or because a write to `disk` failed.",
            "cause",
            Drop,
        )
        self.misses = define.counters(
            "tercet_kv_misses",
            "Unusable stored pages: `missing`, `damaged`, `foreign`, or too `slow` to read.",
            "cause",
            Miss,
        )
        self.fetches = define.counters(
            "tercet_kv_fetches",
            "Fetches from a peer: `complete`, `partial`, `failed`, or not tried as `too_slow`.",
            "outcome",
            FetchOutcome,
        )
        self.restore_seconds = define.histogram(
            "tercet_kv_restore_seconds", "Time to load one sequence's pages from the warm and cold tiers."
        )

    def watch(self, tier: Tier, limit: int, used: Callable[[], int]) -> None:
        self._bytes(tier, "limit").set(limit)
        self._bytes(tier, "used").set_function(used)
