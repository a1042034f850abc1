"""The gateway without its HTTP layer. `Gateway.generate` takes a request from admission to its output."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import WORKER_ROLES, GatewaySettings
from tercet_core.settings.reports import STATUS_PATH, GatewayReport
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.discovery import WorkerDiscovery
from tercet_gateway.clients.registry import WorkerRegistry
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.scheduling.load_report import LoadMeter
from tercet_gateway.serving.embedding import EmbeddingOutput, EmbeddingRequest, plan_batches, tokens_in
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.image_reader import ImageReader
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ModelRegistry
from tercet_gateway.serving.preprocessing import count_tokens, preprocess
from tercet_gateway.serving.request_output import RequestOutput
from tercet_gateway.serving.status import found_models, role_connections, status_page, unserved_models
from tercet_gateway.serving.stranded import ActiveRequests
from tercet_gateway.tenants.admission import AdmissionController, QueueSize
from tercet_gateway.tenants.context import RequestContext
from tercet_gateway.text.threads import run_in_thread
from tercet_gateway.types.errors import RequestError, shutting_down
from tercet_gateway.types.request import Cancel


class Gateway:
    """Connects a pool's models, admission control, dispatcher and workers, and serves requests with them."""

    def __init__(self, settings: GatewaySettings, keys: ApiKeys | None, metrics: GatewayMetrics) -> None:
        self.metrics = metrics
        self.started = int(time.time())
        self.draining = False
        failures = metrics.reload_failures
        self.models = ModelRegistry(failures.labels("text").inc)
        self.credentials = PoolCredentials(settings.trust.model_copy(update={"tls_dir": None}))
        self.transports = WorkerTransports(self.credentials)
        self.admission = AdmissionController()
        self.tools = ToolPoolClient(metrics, self.transports)
        self._registry = registry = WorkerRegistry(self._on_workers_changed, metrics, self.transports)
        self._discovery = WorkerDiscovery(registry, self.tools, failures.labels("endpoints").inc)
        self._dispatcher = Dispatcher(registry, metrics)
        self.images = ImageReader(self.models, self._dispatcher)
        self.load_meter = LoadMeter(settings.pool, self._dispatcher, metrics)
        self._active = ActiveRequests(self.models, registry)
        self._aborts: dict[Callable[[], None], float] = {}
        self.configure(settings, keys)
        metrics.backlog.labels("requests").set_function(lambda: self.admission.waiting.requests)
        metrics.backlog.labels("tokens").set_function(lambda: self.admission.waiting.tokens)
        metrics.known_pages.set_function(lambda: sum(len(w.prefix_index) for w in registry.available))
        metrics.pages[STATUS_PATH] = status_page(self.report)

    @asynccontextmanager
    async def generate(
        self, request: InferenceRequest, context: RequestContext
    ) -> AsyncIterator[RequestOutput]:
        """Runs one turn of the model. However the block ends, nothing stays in the queue or on a worker."""
        self.models.require(request.model)
        flex, tpot = request.flex, self.settings.tpot_slo_seconds
        request = replace(request, tenant=context.tenant, tpot_seconds=tpot, trace=context.trace)
        with self._record_outcome(request, context) as arrived:
            # Admission runs before tokenising, which is costly, and again when the length is known.
            choices = request.n * (len(request.prompts) or 1)
            context.reserve(QueueSize(choices), flex=flex)
            request = await self.images.resolve(request, context.tenant)
            model = await self.models.find(request.model)
            model.require_task("generate")
            prepared = await preprocess(request, model)
            prompt_tokens = sum(len(it.prompt) for it in prepared.engine_requests)
            context.reserve(QueueSize(choices, prompt_tokens), flex=flex)
            context.admit(flex=flex)

            metrics = self.metrics.request(request.model, request.operation, flex=flex)
            output = RequestOutput(prepared, request.n, self._dispatcher, metrics, arrived, context.release)
            self._active.add(output, request)
            try:
                output.start()  # Generation.start -> Dispatcher.submit -> route -> WorkerClient.start
                yield output
            finally:
                del self._active.outputs[output]
                context.usage.add(**output.usage()._asdict(), migrations=output.timings().migrations)
                output.close()
            context.usage.error = output.error.code if output.error else ""

    async def embed(self, request: EmbeddingRequest, context: RequestContext) -> tuple[list[bytes], int]:
        """Each input's vector, and the tokens in all of them."""
        self.models.require(request.model)
        with self._record_outcome(request, context) as arrived:
            context.reserve(QueueSize(1), flex=request.flex)
            model = await self.models.find(request.model)
            model.require_task("embed")
            batches = await run_in_thread(lambda: plan_batches(request, model, context))
            context.reserve(QueueSize(len(batches), tokens_in(batches)), flex=request.flex)
            context.admit(flex=request.flex)

            metrics = self.metrics.request(request.model, request.operation, flex=request.flex)
            output = EmbeddingOutput(batches, self._dispatcher, metrics)
            try:
                with self.abortable(arrived, lambda: output.on_error(shutting_down())):
                    vectors = await output.run()
            finally:
                context.usage.add(prompt_tokens=output.prompt_tokens, migrations=output.migrations)
            context.release()
            return vectors, output.prompt_tokens

    async def count_tokens(self, request: InferenceRequest, tenant: str, warnings: list[str]) -> int:
        request = await self.images.resolve(request, tenant)
        warnings += request.warnings
        return await count_tokens(request, await self.models.find(request.model))

    def pause(self, ended: Generation, seconds: float) -> Cancel:
        """Tells the worker that the sequence continues in about `seconds`. The result ends the wait."""
        worker, request = ended.worker, ended.request
        if worker is None or worker not in self._registry.available:
            return lambda: None
        return self._registry.client(worker).pause(request, [*request.prompt, *ended.output[:-1]], seconds)

    @contextmanager
    def abortable(self, arrived: float, abort: Callable[[], None]) -> Iterator[None]:
        """Lets `abort_requests` reach work with no `RequestOutput`: embeddings, and a loop between turns."""
        self._aborts[abort] = arrived
        try:
            yield
        finally:
            del self._aborts[abort]

    def abort_requests(self, older_than: float) -> None:
        now = time.monotonic()
        for output in self._active.outputs:
            if now - output.arrived >= older_than:
                output.fail(shutting_down())
        for abort, arrived in self._aborts.items():
            if now - arrived >= older_than:
                abort()

    def configure(self, settings: GatewaySettings, keys: ApiKeys | None) -> None:
        """Applies new settings and keys. Running requests are not affected."""
        self.transports.configure(settings)
        self._discovery.configure(settings.workers, settings.engine)
        self.settings, self.keys = settings, keys
        self.admission.bounds, self.admission.caps = settings.queue, settings.tenant_caps
        self.tools.settings = settings.tools
        self._registry.context.expects_prefill = settings.expects_prefill
        self._dispatcher.scales_from_zero = settings.wakes
        self.models.configure(settings.models)
        self.metrics.set_slo(ttft=settings.ttft_slo_seconds, tpot=settings.tpot_slo_seconds)
        self.metrics.tenants.show_header(settings.header_in_metrics)
        for model in settings.models:
            self.metrics.declare(model.name)
            for tenant in keys.tenants if keys else [DEFAULT_TENANT]:
                self.metrics.tenants.declare(tenant, model.name)

    def unready_reason(self) -> str | None:
        """Why this gateway should get no requests, or None if it is ready."""
        if self.draining:
            return "shutting down"
        if not self.models.loaded:
            return "loading the tokenizers"
        missing = self._discovery.waiting_for()
        return f"waiting for {missing}" if missing else None

    def report(self) -> GatewayReport:
        dialers: dict[str, list[Dialer]] = {role: [] for role in WORKER_ROLES}
        for endpoint, dialer in self._registry.dialers().items():
            dialers[endpoint.role].append(dialer)
        dialers["tools"] = list(self.tools.dialers().values())
        return GatewayReport(
            pool=self.settings.pool,
            transports=[transport.settings.name for transport in self.transports.usable],
            workers={role: role_connections(some, self.transports) for role, some in dialers.items()},
            unserved=unserved_models(self.models, self._dispatcher),
            models=found_models(self.models, self.settings.models),
        )

    async def close(self) -> None:
        self._active.close()
        self.models.close()
        self._dispatcher.model_check.close()
        await self._discovery.close()
        await self._registry.close()
        await self.tools.close()

    @contextmanager
    def _record_outcome(
        self, request: InferenceRequest | EmbeddingRequest, context: RequestContext
    ) -> Iterator[float]:
        """Records the turn's duration and outcome. Yields the time at which it began."""
        context.usage.fields.update(model=request.model, service_tier="flex" if request.flex else "default")
        later_turn = isinstance(request, InferenceRequest) and request.previous_turn
        outcome, arrived = "internal_error", time.monotonic() if later_turn else context.arrived
        try:
            yield arrived
            if outcome := context.usage.error:  # The HTTP error handler does not count an error in a stream.
                self.metrics.errors.labels(outcome).inc()
        except (RequestError, asyncio.CancelledError, ConnectionError) as error:
            outcome = error.code if isinstance(error, RequestError) else "cancelled"
            raise
        finally:
            seconds = time.monotonic() - arrived
            self.metrics.duration(request.model, request.operation, outcome).observe(seconds)

    def _on_workers_changed(self) -> None:
        workers = self._registry.available
        self.models.on_workers_changed(workers)
        self._dispatcher.on_workers_changed()
        self.admission.estimates_wait = any(worker.role == "decode" for worker in workers)
        for role in WORKER_ROLES:
            self.metrics.workers.labels(role).set(sum(worker.role == role for worker in workers))
