"""The metrics of prefill and decode workers."""

from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

from tercet_core.runtime.metrics.cache import CacheMetrics
from tercet_core.runtime.metrics.registry import TOKEN_BUCKETS, MetricsRegistry
from tercet_core.runtime.metrics.weights import WeightMetrics

HandoffFailure = Literal["unavailable", "refused", "silent", "corrupt", "internal"]


@dataclass(frozen=True, slots=True)
class ModelMetrics:
    """One model's series, looked up once because a step touches most of them."""

    step_seconds: Histogram
    step_errors: Counter
    computed_tokens: Counter
    sampled_tokens: Counter
    cached_tokens: Counter
    drafted_tokens: Counter
    accepted_tokens: Counter
    preemptions: Counter
    batch_limit: Gauge
    running: Gauge
    waiting: Gauge
    flex_running: Gauge
    flex_waiting: Gauge
    flex_tokens: Counter
    overflow_tokens: Counter
    used_pages: Gauge
    cached_pages: Gauge
    free_pages: Gauge
    handoff_bytes: Counter
    handoff_seconds: Histogram
    handoff_failures: dict[HandoffFailure, Counter]


class WorkerMetrics:
    """All the metrics of a prefill or decode worker."""

    def __init__(self, role: str) -> None:
        self.registry = registry = MetricsRegistry()
        self.tasks = registry.task_gauge()
        self._role = role

        def counter(name: str, text: str, *labels: str) -> Counter:
            return registry.counter(name, text, "role", "model", *labels)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return registry.gauge(name, text, "role", "model", *labels)

        self._step_seconds = registry.histogram(
            "tercet_worker_step_seconds",
            "Time of one step of the model, over all its sequences.",
            "role",
            "model",
            buckets=TOKEN_BUCKETS,
        )
        self._step_errors = counter("tercet_worker_step_errors", "Steps that failed in the back end.")
        self._tokens = counter(
            "tercet_worker_tokens",
            "Tokens whose KV was `computed` here or found `cached` here, and tokens `sampled`.",
            "kind",
        )
        self._drafts = counter(
            "tercet_worker_draft_tokens",
            "Tokens that prompt lookup `drafted` and the model `accepted`.",
            "kind",
        )
        self._batch_limit = gauge(
            "tercet_worker_batch_limit",
            "The largest batch allowed for the current sequences, if pages suffice.",
        )
        self._preemptions = counter(
            "tercet_worker_preemptions", "Times that a sequence was preempted because hot pages ran out."
        )
        self._sequences = gauge(
            "tercet_worker_sequences",
            "Interactive sequences that hold pages (`running`), or wait for pages or a slot (`waiting`).",
            "state",
        )
        self._flex = gauge(
            "tercet_worker_flex_sequences",
            "Flex sequences that hold pages (`running`), or are new or preempted (`waiting`).",
            "state",
        )
        self._flex_tokens = counter(
            "tercet_worker_flex_tokens",
            "Tokens computed for flex sequences whose KV is all `hot`, or too large for that (`overflow`).",
            "kv",
        )
        self._pages = gauge(
            "tercet_kv_pages",
            "KV pages of 32 tokens: `used` by a sequence, `cached` for reuse, or `free`.",
            "state",
        )
        self._handoff_bytes = counter("tercet_handoff_bytes", "KV sent by prefill, or received by decode.")
        self._handoff_seconds = registry.histogram(
            "tercet_handoff_seconds", "Time of a complete handoff, including the prefill.", "role", "model"
        )
        self._handoff_failures = counter(
            "tercet_handoff_failures",
            f"Handoffs that decode had to finish itself, by cause: {', '.join(get_args(HandoffFailure))}.",
            "cause",
        )
        refusals = registry.counter(
            "tercet_worker_refusals", "Sequences and calls that were refused.", "role"
        )
        self.refusals = refusals.labels(role)
        self.cache = CacheMetrics(registry, role)
        self.weights = WeightMetrics(registry, role)

    def model(self, name: str) -> ModelMetrics:
        labels = (self._role, name)
        self.weights.resident(name)  # So that these series exist from the start.
        self.weights.loads(name)
        return ModelMetrics(
            step_seconds=self._step_seconds.labels(*labels),
            step_errors=self._step_errors.labels(*labels),
            computed_tokens=self._tokens.labels(*labels, "computed"),
            sampled_tokens=self._tokens.labels(*labels, "sampled"),
            cached_tokens=self._tokens.labels(*labels, "cached"),
            drafted_tokens=self._drafts.labels(*labels, "drafted"),
            accepted_tokens=self._drafts.labels(*labels, "accepted"),
            batch_limit=self._batch_limit.labels(*labels),
            preemptions=self._preemptions.labels(*labels),
            running=self._sequences.labels(*labels, "running"),
            waiting=self._sequences.labels(*labels, "waiting"),
            flex_running=self._flex.labels(*labels, "running"),
            flex_waiting=self._flex.labels(*labels, "waiting"),
            flex_tokens=self._flex_tokens.labels(*labels, "hot"),
            overflow_tokens=self._flex_tokens.labels(*labels, "overflow"),
            used_pages=self._pages.labels(*labels, "used"),
            cached_pages=self._pages.labels(*labels, "cached"),
            free_pages=self._pages.labels(*labels, "free"),
            handoff_bytes=self._handoff_bytes.labels(*labels),
            handoff_seconds=self._handoff_seconds.labels(*labels),
            handoff_failures={
                cause: self._handoff_failures.labels(*labels, cause) for cause in get_args(HandoffFailure)
            },
        )
