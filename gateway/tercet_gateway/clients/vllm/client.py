"""One vLLM server: asked every second for its health and load, with a task for each sequence that it has."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial

from tercet_core.runtime.metrics.gateway import Fallback, GatewayMetrics
from tercet_core.settings.process import WorkerRole
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.clients.vllm import messages
from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError, as_call_errors
from tercet_gateway.clients.vllm.grammar_resumer import GrammarResumer
from tercet_gateway.clients.vllm.messages import Json
from tercet_gateway.clients.vllm.sequence import PrefillPeer, VllmSequence
from tercet_gateway.routing.router import SHORT_TOKENS, Route
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest, GenerationListener

POLL_SECONDS = 1.0
SILENT_POLLS = 4
STALLED_POLLS = 30
"""vLLM reports good health while its engine hangs. Then no stream moves, and nor does its use of KV."""
FIRST_TOKEN_POLLS = 120
"""The same while no request has had a token yet, since a prompt can take long."""


class _UnresponsiveError(VllmCallError):
    pass


class VllmWorkerClient:
    def __init__(
        self,
        role: WorkerRole,
        address: str,
        transports: WorkerTransports,
        changed: Callable[[], None],
        prefills: Callable[[], Sequence["VllmWorkerClient"]],
        expects_prefill: Callable[[], bool],
        metrics: GatewayMetrics,
    ) -> None:
        """`changed` is called when the server is found, is lost, or has room for flex work again.

        `prefills` gives the listed prefill links.
        """
        self.role = role
        self.state: WorkerState | None = None
        self.listed = True
        self.dialer = Dialer(f"{role} server {address}", transports)
        self._server = VllmApi(address)
        self._progress, self._stalled_polls = (0, 0.0), 0
        self._hung = False
        self._changed = changed
        self._prefills = prefills
        self._expects_prefill = expects_prefill
        self._metrics = metrics
        self._attempts: set[VllmSequence] = set()
        """Those that depend on this server. For prefill, that is until their first token."""

    def start(
        self, request: EngineRequest, output: Sequence[int], route: Route, listener: GenerationListener
    ) -> Callable[[], None]:
        if route.decode.takes_logit_bias:
            request = messages.with_earlier_penalties(request, output)
        if request.grammar and output:
            limit = messages.output_limit(request, route.decode)
            begin = partial(self._begin_if_there, route.decode)
            return GrammarResumer(request, request.grammar, output, listener, begin, limit).cancel
        prefill = None
        if route.prefill:
            partner = next(link for link in self._prefills() if link.state is route.prefill)
            prefill = PrefillPeer(partner._server, route.prefill, partner._attempts)
        elif cause := self._why_alone(request, route.decode):
            self._metrics.fallbacks.labels(cause).inc()
        return self._begin(VllmSequence(request, output, listener, self._metrics), route.decode, prefill)

    def pause(self, request: EngineRequest, tokens: Sequence[int], seconds: float) -> Callable[[], None]:
        """vLLM takes no such hint. Its prefix cache keeps what it has room for."""
        return lambda: None

    async def run(self, ended: Callable[[], None]) -> None:
        try:
            async for _ in self.dialer.attempts(self._wanted):
                await self._poll_until_lost()
            ended()
        finally:
            for attempt in list(self._attempts):
                attempt.abort()
            await self._server.close()

    def _wanted(self) -> bool:
        return bool(self.listed or self._attempts)

    async def _poll_until_lost(self) -> None:
        while self._wanted():
            try:
                await self._poll_patiently()
            except VllmCallError as error:
                self._lost(_UnresponsiveError(str(error)) if self._has_stalled(self._progress[1]) else error)
            await asyncio.sleep(POLL_SECONDS)
            if self.state is None:
                return

    def _begin(
        self, attempt: VllmSequence, decode: WorkerState, prefill: PrefillPeer | None
    ) -> Callable[[], None]:
        self._attempts.add(attempt)
        task = attempt.start(self._server, decode, prefill, self._still_serves)
        task.add_done_callback(lambda _: self._attempts.discard(attempt))
        return attempt.cancel

    def _begin_if_there(
        self,
        decode: WorkerState,
        request: EngineRequest,
        output: Sequence[int],
        listener: GenerationListener,
        fields: Json,
    ) -> Callable[[], None]:
        if self.state is decode and self.listed:
            return self._begin(VllmSequence(request, output, listener, self._metrics, fields), decode, None)
        return asyncio.get_running_loop().call_soon(listener.on_worker_lost, "its server has gone").cancel

    def _why_alone(self, request: EngineRequest, decode: WorkerState) -> Fallback | None:
        """None if no handoff was due: the prompt is short, its pages are here, or the pool has no prefill."""
        links = self._prefills()
        if not (links or self._expects_prefill()) or request.choice or len(request.prompt) <= SHORT_TOKENS:
            return None
        states = (link.state for link in links if link.state and link.state.transport == decode.transport)
        offered = [model for state in states for model in state.models.values()]
        if any(decode.models[request.model].pairs_with(model) for model in offered):
            return None
        return "unpaired" if offered else "unavailable"

    async def _poll_patiently(self) -> None:
        """Silence is counted in ticks, so that a pause of this process is not blamed on the server."""
        poll = asyncio.create_task(self._poll())
        try:
            silent = 0
            while silent < SILENT_POLLS:
                chunks = self._server.chunks
                await asyncio.wait([poll], timeout=POLL_SECONDS)
                if poll.done():
                    return poll.result()
                silent = silent + 1 if chunks == self._server.chunks else 1
            raise _UnresponsiveError(f"it did not answer for {SILENT_POLLS * POLL_SECONDS:g} s")
        finally:
            poll.cancel()

    async def _poll(self) -> None:
        known, server = self.state, self._server
        if not (transport := self.dialer.transport).listed:
            raise _UnresponsiveError("its transport is no longer listed")
        await server.check_health(transport)
        state = known or await self._describe()
        if self._hung:
            await server.complete({"model": state.instance, "prompt": [0], "max_tokens": 1})
            self._hung = False
        with as_call_errors():
            page = await server.get("/metrics")
            was_full = not state.has_flex_room
            messages.record_load(state, page)
        if self._has_stalled(state.used_page_share):
            self._hung = True
            raise _UnresponsiveError("its engine has stopped")
        was_draining, state.draining = state.draining, not self.listed
        if known is None:
            self.dialer.connected()
            self.state, state.transport = state, transport
        if known is None or state.draining != was_draining or (was_full and state.has_flex_room):
            self._changed()

    def _has_stalled(self, used_page_share: float) -> bool:
        """Call it once for each poll."""
        before, self._progress = self._progress, (self._server.chunks, used_page_share)
        waiting = [attempt for attempt in self._attempts if attempt.sent and self.role == "decode"]
        self._stalled_polls = self._stalled_polls + 1 if waiting and before == self._progress else 0
        return self._stalled_polls >= (
            STALLED_POLLS if any(it.begun for it in waiting) else FIRST_TOKEN_POLLS
        )

    async def _describe(self) -> WorkerState:
        models, version = await self._server.log_in(), await self._server.get("/version")
        with as_call_errors():
            return messages.worker_state(
                self.role, self._server.address, json.loads(models), json.loads(version)
            )

    async def _still_serves(self, state: WorkerState) -> bool:
        """Asked after a failed request, so that the next try does not go to a server that has died."""
        try:
            await self._server.get("/health")
            if (await self._describe()).models != state.models:
                raise VllmCallError("another server has taken its address")
        except VllmCallError as error:
            if self.state is state:
                self._lost(error)
            return False
        return True

    def _lost(self, error: VllmCallError) -> None:
        state, self.state = self.state, None
        reason = str(error)
        self.dialer.failed(reason, listed=self.listed)
        if state:
            self._changed()
        silent = isinstance(error, _UnresponsiveError)
        for attempt in list(self._attempts):
            if self.role == "prefill":
                attempt.prefill_lost("silent" if silent else "unavailable")
            elif silent:  # One that only refuses connections may be finishing its streams before it stops.
                attempt.decode_lost(reason)
