"""The metrics of a gateway. The `gen_ai_server_*` names and their labels are OpenTelemetry's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram

from tercet_core.runtime.metrics.registry import TOKEN_BUCKETS, MetricsRegistry
from tercet_core.runtime.metrics.server import Pages
from tercet_core.runtime.metrics.tenants import TenantMetrics
from tercet_core.runtime.metrics.tokens import TokenCollector, TokenCounts
from tercet_core.settings.process import WORKER_ROLES

Operation = Literal["chat", "text_completion", "embeddings"]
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

_PROVIDER = "tercet"
_DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(17))
"""OpenTelemetry's bounds for a request's duration, and three more for long answers."""


@dataclass(frozen=True, slots=True)
class SloHistogram:
    """A latency histogram with a count of SLO misses, since a target seldom lies on a bucket's bound."""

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


class AgentMetrics:
    """The series of agent loops, in which the gateway runs tools for a model."""

    def __init__(self, registry: MetricsRegistry) -> None:
        self.loops = registry.counter(
            "tercet_agent_loops",
            "Responses that offered the pool's tools. `tool_calls` is a call left to the client.",
            ending=("stop", "tool_calls", "length", "deadline", "failed"),
        )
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


class GatewayMetrics:
    """All the metrics of a gateway."""

    def __init__(self) -> None:
        self.registry = registry = MetricsRegistry()
        counter, gauge, histogram = registry.counter, registry.gauge, registry.histogram
        self.pages: Pages = {}
        self.agents = AgentMetrics(registry)
        self.tenants = TenantMetrics(registry)
        self.tasks = registry.task_gauge()
        self.tool_failures = counter(
            "tercet_gateway_tool_failures",
            "Tool calls with no result: the worker or server was `unavailable`, or the worker was `lost`.",
            cause=("unavailable", "lost"),
        )
        self._requests: dict[tuple[str, Operation, bool], RequestMetrics] = {}
        gen_ai = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")
        self._duration = histogram(
            "gen_ai_server_request_duration_seconds",
            "Time from a request's arrival to its end. `error_type` is empty for a success.",
            *gen_ai,
            "error_type",
            buckets=_DURATION_BUCKETS,
        )
        self._first_token = histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "Time from a successful interactive request's arrival to its first token.",
            *gen_ai,
        )
        self._output_token = histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "A successful interactive request's mean time per token after the first.",
            *gen_ai,
            buckets=TOKEN_BUCKETS,
        )
        self._targets: dict[Objective, float] = {}
        self._slo = gauge("tercet_gateway_slo_seconds", "The pool's `ttft` and `tpot` targets.", "slo")
        self._slo_misses = counter(
            "tercet_gateway_slo_misses",
            "Successful interactive requests that missed a target.",
            "model",
            "slo",
        )
        self._tokens = TokenCollector()
        registry.register(self._tokens)
        self._queue = histogram(
            "tercet_gateway_queue_seconds",
            "Time that a successful interactive request was queued, in the gateway and on decode.",
            "model",
        )
        self._migrations = counter(
            "tercet_gateway_migrations", "Sequences resumed after a worker failed.", "model"
        )
        self.handoffs = counter(
            "tercet_gateway_handoffs", "Handoffs between vLLM servers that led to a first token."
        )
        self.fallbacks = counter(
            "tercet_gateway_fallbacks",
            "Prompts that a vLLM decode server computed with no handoff.",
            cause=get_args(Fallback),
        )
        self.errors = counter(
            "tercet_gateway_errors",
            "Error objects sent, in a reply or a stream.",
            code=(*SERVER_ERRORS, "overloaded"),
        )
        self.reload_failures = counter(
            "tercet_gateway_reload_failures",
            "Failures to read `settings`, `keys`, a model's `text` or the workers' `endpoints`.",
            what=("settings", "keys", "text", "endpoints"),
        )
        self._active = gauge("tercet_gateway_active_requests", "Queued and running requests.", "model")
        self.queued_requests = gauge(
            "tercet_gateway_queued_requests",
            "Interactive prompts and batches of embeddings that wait for a worker with room.",
            "model",
        )
        self.queued_tokens = gauge("tercet_gateway_queued_tokens", "Tokens in those prompts.", "model")
        self.queued_flex_requests = gauge(
            "tercet_gateway_queued_flex_requests", "Flex prompts that wait for a decode worker.", "model"
        )
        self.backlog = gauge(
            "tercet_gateway_backlog",
            "The `requests` and `tokens` that count against `gateway.queue`, wherever they wait.",
            "unit",
        )
        self.dropped_clients = counter(
            "tercet_gateway_dropped_clients", "Connections closed because the client did not read."
        )
        self.routes = counter(
            "tercet_gateway_routes",
            "Sequences by the role that computes their prompt, and where most of it was expected to be "
            "cached: `local`, on a `peer`, or `none`.",
            reader=WORKER_ROLES,
            cache=("local", "peer", "none"),
        )
        self.known_pages = gauge("tercet_gateway_known_pages", "KV pages that workers are thought to hold.")
        self.workers = gauge("tercet_gateway_workers", "Connected workers that take new requests.", "role")

    def set_slo(self, *, ttft: float | None, tpot: float | None) -> None:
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
            counts = self._tokens.flex if flex else self._tokens.interactive
            self._requests[model, operation, flex] = RequestMetrics(
                first_token_seconds=self._latency(self._first_token, "ttft", model, operation),
                output_token_seconds=self._latency(self._output_token, "tpot", model, operation),
                queue_seconds=self._queue.labels(model),
                tokens=counts.setdefault(model, TokenCounts()),
                migrations=self._migrations.labels(model),
                active=self._active.labels(model),
                flex=flex,
            )
        return self._requests[model, operation, flex]

    def duration(self, model: str, operation: Operation, error: str) -> Histogram:
        return self._duration.labels(operation, _PROVIDER, model, error)

    def declare(self, model: str) -> None:
        """Creates a model's series before its first request, so that a scrape sees zeros and not gaps."""
        self.queued_requests.labels(model)
        self.queued_tokens.labels(model)
        self.queued_flex_requests.labels(model)
        for operation in get_args(Operation):
            if operation != "embeddings":  # It has no tokens to time.
                self.request(model, operation)
            self.duration(model, operation, "")

    def _latency(
        self, times: Histogram, objective: Objective, model: str, operation: Operation
    ) -> SloHistogram:
        misses = self._slo_misses.labels(model, objective)
        return SloHistogram(times.labels(operation, _PROVIDER, model), misses, objective, self._targets)

    def token_gaps(self) -> tuple[float, float]:
        """The count and the total seconds of all gaps between tokens. Tokens sent together have gaps of 0."""
        models = self._tokens.interactive.values()
        return sum(it.output - it.first for it in models), sum(it.gap_seconds for it in models)
