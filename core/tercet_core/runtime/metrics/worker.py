"""The metrics of prefill and decode workers."""

from typing import Literal, get_args

from tercet_core.runtime.metrics.cache import CacheMetrics
from tercet_core.runtime.metrics.registry import TOKEN_BUCKETS, LabelledMetrics, MetricsRegistry
from tercet_core.runtime.metrics.weights import WeightMetrics

HandoffFailure = Literal["unavailable", "refused", "silent", "corrupt", "internal"]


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
