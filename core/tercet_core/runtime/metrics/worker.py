"""The metrics of prefill and decode workers."""

from collections.abc import Callable
from typing import Literal, get_args

from tercet_core.runtime.metrics.registry import TOKEN_BUCKETS, LabelledMetrics, MetricsRegistry

HandoffFailure = Literal["unavailable", "refused", "silent", "corrupt", "internal"]
Tier = Literal["warm", "cold"]
Origin = Literal[Tier, "peer"]
Drop = Literal["full", "disk"]
Miss = Literal["missing", "damaged", "foreign", "slow"]
FetchOutcome = Literal["complete", "partial", "failed", "too_slow"]
Fault = Literal["damaged", "disk"]


class ModelMetrics:
    """One model's series on a worker, looked up once because a step touches most of them."""

    def __init__(self, registry: MetricsRegistry, role: str, model: str) -> None:
        define = LabelledMetrics(registry, role=role, model=model)
        counter, gauge, histogram = define.counter, define.gauge, define.histogram
        self.step_seconds = histogram(
            "tercet_worker_step_seconds",
            "Time of one step of the model, over all its sequences.",
            TOKEN_BUCKETS,
        )
        self.step_errors = counter("tercet_worker_step_errors", "Steps that failed in the back end.")()
        tokens = counter(
            "tercet_worker_tokens",
            "Tokens whose KV was `computed` here or found `cached` here, and tokens `sampled`.",
            "kind",
        )
        self.computed_tokens, self.sampled_tokens = tokens("computed"), tokens("sampled")
        self.cached_tokens = tokens("cached")
        drafts = counter(
            "tercet_worker_draft_tokens",
            "Tokens that prompt lookup `drafted` and the model `accepted`.",
            "kind",
        )
        self.drafted_tokens, self.accepted_tokens = drafts("drafted"), drafts("accepted")
        self.batch_limit = gauge(
            "tercet_worker_batch_limit", "The largest batch allowed for these sequences, if pages suffice."
        )()
        self.preemptions = counter(
            "tercet_worker_preemptions", "Sequences preempted for lack of hot pages."
        )()
        sequences = gauge(
            "tercet_worker_sequences",
            "Interactive sequences that hold pages (`running`), or wait for pages or a slot (`waiting`).",
            "state",
        )
        self.running, self.waiting = sequences("running"), sequences("waiting")
        flex = gauge(
            "tercet_worker_flex_sequences",
            "Flex sequences that hold pages (`running`), or are new or preempted (`waiting`).",
            "state",
        )
        self.flex_running, self.flex_waiting = flex("running"), flex("waiting")
        flex_tokens = counter(
            "tercet_worker_flex_tokens",
            "Tokens computed for flex sequences whose KV is all `hot`, or too large for that (`overflow`).",
            "kv",
        )
        self.flex_tokens, self.overflow_tokens = flex_tokens("hot"), flex_tokens("overflow")
        pages = gauge(
            "tercet_kv_pages", "KV pages of 32 tokens: `used` by a sequence, `cached`, or `free`.", "state"
        )
        self.used_pages, self.cached_pages, self.free_pages = pages("used"), pages("cached"), pages("free")
        self.handoff_bytes = counter("tercet_handoff_bytes", "KV sent by prefill, or received by decode.")()
        self.handoff_seconds = histogram("tercet_handoff_seconds", "Time of a handoff, with its prefill.")
        text = f"Handoffs that decode had to finish itself, by cause: {', '.join(get_args(HandoffFailure))}."
        self.handoff_failures = define.counters("tercet_handoff_failures", text, "cause", HandoffFailure)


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


class WeightMetrics:
    """The series of which models' weights are in a worker's memory, and of switching between models."""

    def __init__(self, define: LabelledMetrics) -> None:
        size = define.gauge(
            "tercet_weights_bytes",
            "Bytes of weights that are `resident`, and their `limit`: `weightMemory`, or else all of them.",
            "state",
        )
        self.resident_bytes, self.limit_bytes = size("resident"), size("limit")
        self.resident = define.gauge(
            "tercet_weights_resident", "1 if the model's weights are in memory, 0 if on disk.", "model"
        )
        self.loads = define.counter(
            "tercet_weights_loads", "Loads of the model's weights into memory after start-up.", "model"
        )
        self.load_seconds = define.histogram(
            "tercet_weights_load_seconds", "Time to load one model's weights into memory."
        )
        self.wait_seconds = define.histogram(
            "tercet_weights_wait_seconds", "Time that a model with requests waited for its weights."
        )
        self.faults = define.counters(
            "tercet_weights_faults",
            "Packed files that were `damaged` and packed again, or that could not be written to `disk`.",
            "cause",
            Fault,
        )


class WorkerMetrics:
    """All the metrics of a prefill or decode worker."""

    def __init__(self, role: str) -> None:
        self.registry = registry = MetricsRegistry()
        self.tasks = registry.task_gauge()
        self._role = role
        define = LabelledMetrics(registry, role=role)
        self.refusals = define.counter("tercet_worker_refusals", "Refused sequences and calls.")()
        self.cache = CacheMetrics(define)
        self.weights = WeightMetrics(define)

    def model(self, name: str) -> ModelMetrics:
        self.weights.resident(name)  # So that these series exist from the start.
        self.weights.loads(name)
        return ModelMetrics(self.registry, self._role, name)
