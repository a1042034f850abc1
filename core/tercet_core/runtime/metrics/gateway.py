"""What a gateway measures. The `gen_ai_server_*` names and their labels are OpenTelemetry's."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

from tercet_core.runtime.metrics import TOKEN_BUCKETS, WAIT_BUCKETS, Pages, new_registry, task_gauge
from tercet_core.runtime.metrics.agents import AgentMetrics
from tercet_core.runtime.metrics.tenants import TenantMetrics
from tercet_core.runtime.metrics.tokens import TokenCounts, TokenGaps, TokenTotals
from tercet_core.settings.process import WORKER_ROLES

Operation = Literal["chat", "text_completion"]
Objective = Literal["ttft", "tpot"]
Fallback = Literal["unavailable", "silent", "refused", "transfer", "unpaired"]

SERVER_ERRORS = (
    "internal_error",
    "model_replaced",
    "model_unavailable",
    "no_worker",
    "shutting_down",
    "worker_failed",
)
"""The error codes that are the pool's fault and not the client's."""

_RELOADED = ("settings", "keys", "text", "endpoints")
_PROVIDER = "tercet"
_DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(17))
"""OpenTelemetry's bounds for a request's duration, and three more for long answers."""


@dataclass(frozen=True, slots=True)
class SloHistogram:
    """A histogram and an exact count of misses, since an SLO seldom lies on a bucket's bound."""

    histogram: Histogram
    misses: Counter
    objective: Objective
    targets: Mapping[Objective, float]

    def observe(self, seconds: float) -> None:
        self.histogram.observe(seconds)
        if seconds > self.targets.get(self.objective, seconds):
            self.misses.inc()


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """The series of one model and operation, looked up once because every token touches some."""

    first_token_seconds: SloHistogram
    output_token_seconds: SloHistogram
    queue_seconds: Histogram
    tokens: TokenCounts
    migrations: Counter
    active: Gauge
    flex: bool
    """Flex requests have no targets, so their times are left out."""


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = new_registry()
        self.pages: Pages = {}
        self.agents = AgentMetrics(self.registry)
        self.tenants = TenantMetrics(self.registry)
        self.tasks = task_gauge(self.registry)
        self.tool_failures = Counter(
            "tercet_gateway_tool_failures",
            "Calls with no result from a tool worker: it or the server was `unavailable`, or it was `lost`.",
            ("cause",),
            registry=self.registry,
        )
        for cause in ("unavailable", "lost"):
            self.tool_failures.labels(cause)
        self._requests: dict[tuple[str, Operation, bool], RequestMetrics] = {}
        gen_ai = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")
        self._duration = self._histogram(
            "gen_ai_server_request_duration_seconds",
            "Time from a request's arrival to its end. `error_type` is empty for a success.",
            (*gen_ai, "error_type"),
            _DURATION_BUCKETS,
        )
        self._first_token = self._histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "Time from a successful interactive request's arrival to its first token.",
            gen_ai,
            WAIT_BUCKETS,
        )
        self._output_token = self._histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "A successful interactive request's mean time per token after the first.",
            gen_ai,
            TOKEN_BUCKETS,
        )
        self._targets: dict[Objective, float] = {}
        self._slo = self._gauge(
            "tercet_gateway_slo_seconds", "The pool's `ttft` and `tpot` targets.", ("slo",)
        )
        self._slo_misses = self._counter(
            "tercet_gateway_slo_misses",
            "Successful interactive requests that were slower than a target.",
            ("model", "slo"),
        )
        self._tokens: dict[str, TokenCounts] = {}
        self.registry.register(TokenGaps(self._tokens))
        self._queue = self._histogram(
            "tercet_gateway_queue_seconds",
            "Time that a successful interactive request waited, here and on decode, before work on it began.",
            ("model",),
            WAIT_BUCKETS,
        )
        self._flex_tokens: dict[str, TokenCounts] = {}
        self.registry.register(TokenTotals(self._tokens, self._flex_tokens))
        self._migrations = self._counter(
            "tercet_gateway_migrations", "Sequences that were resumed after their worker failed.", ("model",)
        )
        self.handoffs = self._counter(
            "tercet_gateway_handoffs", "Handoffs between vLLM servers that led to a first token.", ()
        )
        self.fallbacks = self._counter(
            "tercet_gateway_fallbacks",
            "Prompts that a vLLM decode server read itself for want of a handoff, by `cause`.",
            ("cause",),
        )
        self.errors = self._counter(
            "tercet_gateway_errors", "Error objects sent, in a reply or a stream, by their `code`.", ("code",)
        )
        self.reload_failures = self._counter(
            "tercet_gateway_reload_failures",
            "Failures to read `settings`, `keys`, a model's `text` or the workers' `endpoints`.",
            ("what",),
        )
        self._active = self._gauge(
            "tercet_gateway_active_requests", "Requests that are queued or being answered.", ("model",)
        )
        self.queued_requests = self._gauge(
            "tercet_gateway_queued_requests",
            "Interactive prompts that wait for room on a prefill worker, or for a decode worker to exist.",
            ("model",),
        )
        self.queued_tokens = self._gauge(
            "tercet_gateway_queued_tokens", "Tokens in those prompts.", ("model",)
        )
        self.queued_flex_requests = self._gauge(
            "tercet_gateway_queued_flex_requests", "Flex prompts that wait for a decode worker.", ("model",)
        )
        self.backlog = self._gauge(
            "tercet_gateway_backlog",
            "The `requests` and `tokens` that count against `gateway.queue`, wherever they wait.",
            ("unit",),
        )
        self.dropped_clients = self._counter(
            "tercet_gateway_dropped_clients", "Connections closed because the client did not read.", ()
        )
        self.routes = self._counter(
            "tercet_gateway_routes",
            "Sequences by the role that reads their prompt, and where the most of it was thought to be "
            "cached: `local`, on a `peer`, or `none`.",
            ("reader", "cache"),
        )
        self.known_pages = self._gauge(
            "tercet_gateway_known_pages", "KV pages that workers are thought to hold, in any tier.", ()
        )
        self.workers = self._gauge(
            "tercet_gateway_workers", "Workers that are connected and take new requests.", ("role",)
        )
        # `rate` cannot see the event that creates a series.
        for code in (*SERVER_ERRORS, "overloaded"):
            self.errors.labels(code)
        for cause in get_args(Fallback):
            self.fallbacks.labels(cause)
        for what in _RELOADED:
            self.reload_failures.labels(what)
        for reader, cache in product(WORKER_ROLES, ("local", "peer", "none")):
            self.routes.labels(reader, cache)

    def aim_for(self, *, ttft: float | None, tpot: float | None) -> None:
        targets: dict[Objective, float | None] = {"ttft": ttft, "tpot": tpot}
        for objective, seconds in targets.items():
            if seconds is not None:
                self._targets[objective] = seconds
                self._slo.labels(objective).set(seconds)
            elif self._targets.pop(objective, None) is not None:
                self._slo.remove(objective)

    def request(self, model: str, operation: Operation, *, flex: bool = False) -> RequestMetrics:
        """`model` must be one that the settings name."""
        if (model, operation, flex) not in self._requests:
            self._requests[model, operation, flex] = RequestMetrics(
                first_token_seconds=self._latency(self._first_token, "ttft", model, operation),
                output_token_seconds=self._latency(self._output_token, "tpot", model, operation),
                queue_seconds=self._queue.labels(model),
                tokens=(self._flex_tokens if flex else self._tokens).setdefault(model, TokenCounts()),
                migrations=self._migrations.labels(model),
                active=self._active.labels(model),
                flex=flex,
            )
        return self._requests[model, operation, flex]

    def duration(self, model: str, operation: Operation, error: str) -> Histogram:
        return self._duration.labels(operation, _PROVIDER, model, error)

    def declare(self, model: str) -> None:
        """Give a model its series before its first request, so that a scrape sees zeros and not gaps."""
        self.queued_requests.labels(model)
        self.queued_tokens.labels(model)
        self.queued_flex_requests.labels(model)
        for operation in get_args(Operation):
            self.request(model, operation)
            self.duration(model, operation, "")

    def _latency(
        self, times: Histogram, objective: Objective, model: str, operation: Operation
    ) -> SloHistogram:
        misses = self._slo_misses.labels(model, objective)
        return SloHistogram(times.labels(operation, _PROVIDER, model), misses, objective, self._targets)

    def token_gaps(self) -> tuple[float, float]:
        """Their number and their sum in seconds, over all models. Each token but a first has one, if of 0."""
        models = self._tokens.values()
        return sum(it.output - it.first for it in models), sum(it.gap_seconds for it in models)

    def _histogram(
        self, name: str, text: str, labels: tuple[str, ...], buckets: tuple[float, ...]
    ) -> Histogram:
        return Histogram(name, text, labels, buckets=buckets, registry=self.registry)

    def _counter(self, name: str, text: str, labels: tuple[str, ...]) -> Counter:
        return Counter(name, text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str, labels: tuple[str, ...]) -> Gauge:
        return Gauge(name, text, labels, registry=self.registry)
