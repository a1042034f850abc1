"""What prefill and decode workers measure."""

from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

from tercet_core.runtime.metrics import TOKEN_BUCKETS, WAIT_BUCKETS, new_registry, task_gauge
from tercet_core.runtime.metrics.cache import CacheMetrics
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
    def __init__(self, role: str) -> None:
        self.registry = registry = new_registry()
        self.tasks = task_gauge(registry)
        self._role = role
        labels = ("role", "model")
        self._step_seconds = Histogram(
            "tercet_worker_step_seconds",
            "Time of one step of the model, over all its sequences.",
            labels,
            buckets=TOKEN_BUCKETS,
            registry=registry,
        )
        self._step_errors = Counter(
            "tercet_worker_step_errors", "Steps that the back end failed.", labels, registry=registry
        )
        self._tokens = Counter(
            "tercet_worker_tokens",
            "Tokens whose KV was `computed` here or found `cached` here, and tokens `sampled`.",
            (*labels, "kind"),
            registry=registry,
        )
        self._drafts = Counter(
            "tercet_worker_draft_tokens",
            "Tokens that prompt lookup `drafted`, and those of them that the model `accepted`.",
            (*labels, "kind"),
            registry=registry,
        )
        self._batch_limit = Gauge(
            "tercet_worker_batch_limit",
            "How many sequences like the present ones may run at once, if there are pages for them.",
            labels,
            registry=registry,
        )
        self._preemptions = Counter(
            "tercet_worker_preemptions",
            "Times that a sequence was parked: it gave up its hot pages because they ran out.",
            labels,
            registry=registry,
        )
        self._sequences = Gauge(
            "tercet_worker_sequences",
            "Interactive sequences that hold pages (`running`), or wait for pages or a place (`waiting`).",
            (*labels, "state"),
            registry=registry,
        )
        self._flex = Gauge(
            "tercet_worker_flex_sequences",
            "Flex sequences that hold pages (`running`), or are new or parked (`waiting`).",
            (*labels, "state"),
            registry=registry,
        )
        self._flex_tokens = Counter(
            "tercet_worker_flex_tokens",
            "Tokens computed for flex sequences whose KV is all `hot`, or too large for that (`overflow`).",
            (*labels, "kv"),
            registry=registry,
        )
        self._pages = Gauge(
            "tercet_kv_pages",
            "KV pages of 32 tokens: `used` by a sequence, `cached` for reuse, or `free`.",
            (*labels, "state"),
            registry=registry,
        )
        self._handoff_bytes = Counter(
            "tercet_handoff_bytes", "KV sent by prefill, or received by decode.", labels, registry=registry
        )
        self._handoff_seconds = Histogram(
            "tercet_handoff_seconds",
            "Time of a complete handoff, with the prompt's computation that it overlaps.",
            labels,
            buckets=WAIT_BUCKETS,
            registry=registry,
        )
        self._handoff_failures = Counter(
            "tercet_handoff_failures",
            f"Handoffs that decode had to finish itself, by cause: {', '.join(get_args(HandoffFailure))}.",
            (*labels, "cause"),
            registry=registry,
        )
        self.refusals = Counter(
            "tercet_worker_refusals", "Sequences and calls that were refused.", ["role"], registry=registry
        ).labels(role)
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
