"""The client of one vLLM server. It polls health and load, follows the cache, and runs each sequence."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tercet_core.settings.process import WorkerRole
from tercet_gateway.clients.base import ClientContext, WorkerClient, WorkerLostError
from tercet_gateway.clients.vllm import embeddings, images, messages
from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError, as_call_errors
from tercet_gateway.clients.vllm.cache_reports import follow_cache
from tercet_gateway.clients.vllm.grammar_resumer import GrammarResumer
from tercet_gateway.clients.vllm.handoff import NixlHandoff
from tercet_gateway.clients.vllm.sequence import VllmSequence
from tercet_gateway.routing.query import Route
from tercet_gateway.routing.router import SHORT_TOKENS
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.images import Image
from tercet_gateway.types.request import Cancel, EngineRequest, GenerationListener

POLL_SECONDS = 1.0
SILENT_POLLS = 4
STALLED_POLLS = 30
"""A hung vLLM engine still reports good health, so this many polls with no token or KV change are a hang."""
FIRST_TOKEN_POLLS = 120
"""The limit while no sequence has had a token yet, since a prompt can take long."""
RENDER_SECONDS = 60.0
_HEALTH_LAG_SECONDS = 0.2
"""A server that is stopping fails its requests a moment before it fails its health check."""


class _UnresponsiveError(VllmCallError):
    """The server hangs or cannot be used any more, so its open streams will not finish."""


class VllmWorkerClient(WorkerClient):
    """A prefill or decode worker that is a stock vLLM server."""

    port_name = "http"
    noun = "server"

    def __init__(self, role: WorkerRole, address: str, context: ClientContext) -> None:
        super().__init__(role, address, context)
        self._api = VllmApi(address)
        self._sequences: set[VllmSequence] = set()
        self._handoffs: set[NixlHandoff] = set()
        self._progress, self._stalled_polls = (0, 0.0), 0
        self._hung = False
        self._cache_task: asyncio.Task[None] | None = None

    def start(
        self, request: EngineRequest, output: Sequence[int], route: Route, listener: GenerationListener
    ) -> Cancel:
        if route.decode.takes_logit_bias:
            request = messages.with_earlier_penalties(request, output)
        if request.grammar and output:
            request = replace(request, max_tokens=route.decode.output_limit(request))
            return GrammarResumer(request, output, listener, partial(self._start, route)).cancel
        return self._start(route, request, output, listener, {}, self._open_handoff(request, route))

    async def count_image_tokens(self, worker: WorkerState, image: Image, request_id: str) -> int | str:
        body = images.render_body(worker.instance, image)
        try:
            with as_call_errors():  # It includes a timeout, which is an OSError.
                async with asyncio.timeout(RENDER_SECONDS):
                    return images.read_token_count(await self._api.post(images.RENDER_PATH, body, request_id))
        except VllmCallError as error:
            if error.is_refusal:
                return f"vLLM cannot use the image: {error}"
            await self._is_healthy(worker)  # If it is not, the next try must go elsewhere.
            raise WorkerLostError(str(error)) from None

    async def run(self) -> None:
        async for _ in self.dialer.attempts(self._wanted):
            while self._wanted():
                try:
                    await self._poll_with_timeout()
                except VllmCallError as error:
                    stalled = self._has_stalled(self._progress[1])
                    self._on_lost(_UnresponsiveError(str(error)) if stalled else error)
                await asyncio.sleep(POLL_SECONDS)
                if self.state is None:
                    break

    async def close(self) -> None:
        for sequence in self._sequences:
            sequence.task.cancel()
        self._stop_following_cache()
        await self._api.close()

    def _wanted(self) -> bool:
        return bool(self.listed or self._sequences or self._handoffs)

    def _start(
        self,
        route: Route,
        request: EngineRequest,
        output: Sequence[int],
        listener: GenerationListener,
        overrides: messages.Json,
        handoff: NixlHandoff | None = None,
    ) -> Cancel:
        worker, engine = route.decode, route.decode_engine
        if self.state is not worker or not self.listed:  # A grammar resumer starts long after it was routed.
            return asyncio.get_running_loop().call_soon(listener.on_worker_lost, "its server has gone").cancel
        api, metrics = self._api, self._context.metrics
        sequence = VllmSequence(
            request,
            list(output),
            listener,
            overrides,
            handoff,
            api,
            worker,
            engine,
            self._is_healthy,
            metrics,
        )
        self._sequences.add(sequence)
        sequence.task.add_done_callback(lambda _: self._sequences.discard(sequence))
        return sequence.cancel

    def _open_handoff(self, request: EngineRequest, route: Route) -> NixlHandoff | None:
        prefills = [it for it in self._context.clients if it.listed and it.role == "prefill"]
        servers = [it for it in prefills if isinstance(it, VllmWorkerClient)]
        if route.prefill:
            server = next(it for it in servers if it.state is route.prefill)
            return NixlHandoff(server._api, route.prefill, route.prefill_engine, server._handoffs)
        # A later choice has the prompt's pages here already.
        handoff_due = request.reuses_kv and not request.choice and len(request.prompt) > SHORT_TOKENS
        if handoff_due and (servers or self._context.expects_prefill):
            states = [it.state for it in servers if it.state and it.state.transport == route.decode.transport]
            if not any(state.can_send_kv(route.decode, request.model) for state in states):
                self._context.metrics.fallbacks.labels("unpaired" if states else "unavailable").inc()
        return None

    async def _poll_with_timeout(self) -> None:
        """The timeout counts ticks, so that a pause of this process is not blamed on the server."""
        poll = asyncio.create_task(self._poll())
        try:
            silent = 0
            while silent < SILENT_POLLS:
                chunks = self._api.chunks
                await asyncio.wait([poll], timeout=POLL_SECONDS)
                if poll.done():
                    return poll.result()
                silent = silent + 1 if chunks == self._api.chunks else 1
            raise _UnresponsiveError(f"it did not answer for {SILENT_POLLS * POLL_SECONDS:g} s")
        finally:
            poll.cancel()

    async def _poll(self) -> None:
        known, api = self.state, self._api
        if not (transport := self.dialer.transport).listed:
            raise _UnresponsiveError("its transport is no longer listed")
        drains = await api.check_health(transport)
        state = known or await self._read_state()
        if self._hung:  # It gets requests again only after it has produced a token or a vector.
            if any(model.task == "embed" for model in state.models.values()):
                await api.post(embeddings.EMBEDDINGS_PATH, {"model": state.instance, "input": [0]})
            else:
                await api.complete({"model": state.instance, "prompt": [0], "max_tokens": 1})
            self._hung = False
        with as_call_errors():
            page = await api.get("/metrics")
            was_full = not state.has_flex_room
            messages.record_load(state, page)
        if self._has_stalled(state.used_page_share):
            self._hung = True
            raise _UnresponsiveError("its engine has stopped")
        was_draining, state.draining = state.draining, drains or not self.listed
        if known is None:
            self.dialer.on_connected()
            self.state, state.transport = state, transport
            self._cache_task = asyncio.create_task(follow_cache(api, state))
        if known is None or state.draining != was_draining or (was_full and state.has_flex_room):
            self._context.on_change()

    def _has_stalled(self, used_page_share: float) -> bool:
        """Call it once for each poll."""
        before, self._progress = self._progress, (self._api.chunks, used_page_share)
        sent = [sequence for sequence in self._sequences if sequence.sent]
        self._stalled_polls = self._stalled_polls + 1 if sent and before == self._progress else 0
        limit = STALLED_POLLS if any(it.has_token for it in sent) else FIRST_TOKEN_POLLS
        return self._stalled_polls >= limit

    async def _read_state(self) -> WorkerState:
        models, version = await self._api.log_in(), await self._api.get("/version")
        with as_call_errors():
            return messages.worker_state(self.role, self.address, json.loads(models), json.loads(version))

    async def _is_healthy(self, state: WorkerState) -> bool:
        """Called after a failed request, so that its retry does not go to a server that has died."""
        await asyncio.sleep(_HEALTH_LAG_SECONDS)
        try:
            await self._api.get("/health")
            if (await self._read_state()).models != state.models:
                raise VllmCallError("another server has taken its address")
        except VllmCallError as error:
            if self.state is state:
                self._on_lost(error)
            return False
        return True

    def _stop_following_cache(self) -> None:
        if self._cache_task:
            self._cache_task.cancel()

    def _on_lost(self, error: VllmCallError) -> None:
        state, self.state = self.state, None
        self._stop_following_cache()
        self.dialer.on_failed(str(error), listed=self.listed)
        if state:
            self._context.on_change()
        unresponsive = isinstance(error, _UnresponsiveError)
        for handoff in self._handoffs:
            handoff.on_prefill_lost("silent" if unresponsive else "unavailable")
        if unresponsive:  # A server that only refuses connections may finish its streams before it stops.
            for sequence in list(self._sequences):
                sequence.on_decode_lost(str(error))
