"""A gateway apart from HTTP: its settings, its workers, and the way from an API's request to an answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context
from dataclasses import replace
from functools import partial

from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.gateway_report import STATUS_PATH, GatewayReport
from tercet_core.settings.process import (
    WORKER_ROLES,
    EngineName,
    GatewaySettings,
    ServiceWorkers,
    StaticWorkers,
)
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.discovery import ApiServer, follow_services
from tercet_gateway.clients.registry import WorkerEndpoint, WorkerRegistry
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.scheduling.load_report import LoadMeter
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ModelRegistry
from tercet_gateway.serving.preprocessing import Preprocessor, count_tokens, preprocess
from tercet_gateway.serving.request_output import RequestOutput
from tercet_gateway.serving.status import role_connections, status_page, unserved_models
from tercet_gateway.serving.stranded import restart_stranded
from tercet_gateway.tenants.admission import AdmissionController, QueueSize
from tercet_gateway.tenants.context import RequestContext
from tercet_gateway.types.errors import RequestError, shutting_down


class Gateway:
    def __init__(self, settings: GatewaySettings, keys: ApiKeys | None, metrics: GatewayMetrics) -> None:
        self.settings = settings
        self.metrics = metrics
        self.started = int(time.time())
        self.draining = False
        self.models = ModelRegistry(metrics.reload_failures.labels("text").inc)
        self.membership = PoolCredentials(settings.trust.model_copy(update={"tls_dir": None}))
        self.transports = WorkerTransports(self.membership)
        self.admission = AdmissionController()
        metrics.backlog.labels("requests").set_function(lambda: self.admission.waiting.requests)
        metrics.backlog.labels("tokens").set_function(lambda: self.admission.waiting.tokens)
        self.tools = ToolPoolClient(metrics, self.transports)
        self._registry = WorkerRegistry(self._workers_changed, metrics, self.transports)
        self._dispatcher = Dispatcher(self._registry, metrics)
        self._meter = LoadMeter(settings.pool, self._registry, self._dispatcher, metrics)
        metrics.known_pages.set_function(
            lambda: sum(len(worker.prefix_index) for worker in self._registry.available)
        )
        self._answers: dict[RequestOutput, Preprocessor] = {}
        self._loops: dict[Callable[[], None], float] = {}
        self._discovery: asyncio.Task[None] | None = None
        self._workers: StaticWorkers | ServiceWorkers | None = None
        self.configure(settings, keys)
        self._rescuing = self._start_rescuing()
        metrics.pages[STATUS_PATH] = status_page(self.report)

    def configure(self, settings: GatewaySettings, keys: ApiKeys | None) -> None:
        """Requests that have begun go on as they were."""
        self.transports.configure(settings)
        if settings.workers != self._workers or settings.engine != self.settings.engine:
            self._discover(settings.workers, settings.engine)
        self.settings, self.keys = settings, keys
        self.admission.bounds, self.admission.caps = settings.queue, settings.tenant_caps
        self.tools.settings = settings.tools
        self._registry.expects_prefill = settings.expects_prefill
        self._dispatcher.wakes = settings.wakes
        self.models.configure(settings.models)
        self.metrics.aim_for(ttft=settings.ttft_slo_seconds, tpot=settings.tpot_slo_seconds)
        self.metrics.tenants.show_header(settings.header_in_metrics)
        for model in settings.models:
            self.metrics.declare(model.name)
            for tenant in keys.tenants if keys else [DEFAULT_TENANT]:
                self.metrics.tenants.declare(tenant, model.name)

    def unready_reason(self) -> str | None:
        """Why this gateway should get no requests, if so."""
        if self.draining:
            return "shutting down"
        if not self.models.loaded:
            return "loading the tokenizers"
        if not self._registry.discovered:
            return "waiting for the list of workers"
        if isinstance(self._workers, StaticWorkers) and (missing := self._registry.unconnected()):
            return "waiting for " + ", ".join(f"{role} worker {address}" for role, address, _ in missing)
        if isinstance(self._workers, StaticWorkers) and (addresses := self.tools.unconnected()):
            return "waiting for " + ", ".join(f"tool worker {address}" for address in addresses)
        return None

    def report(self) -> GatewayReport:
        dialers: dict[str, list[Dialer]] = {role: self._registry.dialers(role) for role in WORKER_ROLES}
        dialers["tools"] = self.tools.dialers()
        return GatewayReport(
            pool=self.settings.pool,
            transports=[transport.settings.name for transport in self.transports.usable],
            workers={role: role_connections(some, self.transports) for role, some in dialers.items()},
            unserved=unserved_models(
                self.models, self._registry.available, self._dispatcher.model_check.failing
            ),
        )

    @asynccontextmanager
    async def generate(
        self, question: InferenceRequest, context: RequestContext
    ) -> AsyncIterator[RequestOutput]:
        """However the block is left, nothing of the answer stays in the queue or on a worker."""
        self.models.require(question.model)
        context.usage.fields.update(model=question.model, service_tier="flex" if question.flex else "default")
        outcome, arrived = "internal_error", time.monotonic() if question.previous_turn else context.arrived
        try:
            question = replace(question, trace=context.trace)
            tokenise_for = partial(preprocess, question, context.tenant, self.settings.tpot_slo_seconds)
            answer = await self._prepare(question, tokenise_for, context, arrived)
            self._answers[answer] = tokenise_for
            if self._rescuing.done():
                self._rescuing = self._start_rescuing()
            try:
                answer.start()
                yield answer
            finally:
                del self._answers[answer]
                context.usage.add(**answer.usage()._asdict(), migrations=answer.timings().migrations)
                answer.close()
            outcome = context.usage.error = answer.error.code if answer.error else ""
            if outcome:  # It went out in a stream, where the handler of HTTP errors does not see it.
                self.metrics.errors.labels(outcome).inc()
        except RequestError as error:
            outcome = error.code
            raise
        except (asyncio.CancelledError, ConnectionError):
            outcome = "cancelled"
            raise
        finally:
            self.metrics.duration(question.model, question.operation, outcome).observe(
                time.monotonic() - arrived
            )

    async def count_tokens(self, question: InferenceRequest) -> int:
        return await count_tokens(question, await self.models.find(question.model))

    def pause(self, ended: Generation, seconds: float) -> Callable[[], None]:
        """Tell its worker that it will go on in about so long. Call the result when the wait is over."""
        worker, request = ended.worker, ended.request
        if worker is None or worker not in self._registry.available:
            return lambda: None
        return self._registry.client(worker).pause(request, [*request.prompt, *ended.output[:-1]], seconds)

    @contextmanager
    def track_loop(self, arrived: float, abort: Callable[[], None]) -> Iterator[None]:
        """For a request that is not always within an answer. `abort_requests` reaches it all the same."""
        self._loops[abort] = arrived
        try:
            yield
        finally:
            del self._loops[abort]

    def abort_requests(self, older_than: float) -> None:
        now = time.monotonic()
        for answer in self._answers:
            if now - answer.arrived >= older_than:
                answer.fail(shutting_down())
        for abort, arrived in self._loops.items():
            if now - arrived >= older_than:
                abort()

    async def close(self) -> None:
        self._rescuing.cancel()
        self.models.close()
        self._meter.close()
        self._dispatcher.model_check.close()
        if self._discovery:
            self._discovery.cancel()
            await asyncio.wait([self._discovery])
        await self._registry.close()
        await self.tools.close()

    async def _prepare(
        self, question: InferenceRequest, tokenise_for: Preprocessor, context: RequestContext, arrived: float
    ) -> RequestOutput:
        flex, choices = question.flex, question.n * (len(question.prompts) or 1)
        context.reserve(QueueSize(choices), flex=flex)  # Before the work of tokenising it.
        tokenised = await tokenise_for(await self.models.find(question.model))
        context.reserve(
            QueueSize(choices, sum(len(request.prompt) for request in tokenised.requests)), flex=flex
        )
        context.admit(flex=flex)
        metrics = self.metrics.request(question.model, question.operation, flex=flex)
        answer = RequestOutput(tokenised, question.n, self._dispatcher, metrics, arrived)
        answer.served = context.release
        return answer

    def _start_rescuing(self) -> "asyncio.Task[None]":
        rescuing = restart_stranded(self._answers, self.models, self._registry)
        return asyncio.create_task(rescuing, context=Context())  # It is not one request's.

    def _discover(self, workers: StaticWorkers | ServiceWorkers, engine: EngineName) -> None:
        previous, self._discovery = self._discovery, None
        if isinstance(workers, StaticWorkers):
            self._registry.update(
                {WorkerEndpoint(role, a, engine) for role in WORKER_ROLES for a in getattr(workers, role)}
            )
            self.tools.update(set(workers.tools))
        else:
            failed = self.metrics.reload_failures.labels("endpoints").inc
            following = follow_services(
                ApiServer.in_cluster(), workers, self._registry.update, self.tools.update, failed
            )
            self._discovery = asyncio.create_task(following)
        if previous:
            previous.cancel()
        self._workers = workers

    def _workers_changed(self) -> None:
        workers = self._registry.available
        self.models.observe(workers)
        self._dispatcher.workers_changed()
        self.admission.paced = any(worker.role == "decode" for worker in workers)
        for role in WORKER_ROLES:
            self.metrics.workers.labels(role).set(sum(worker.role == role for worker in workers))
