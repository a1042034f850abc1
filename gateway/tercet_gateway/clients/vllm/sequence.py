"""One sequence on one decode server: the handoff's two requests, or decode alone if either of them fails.

Prefill holds its blocks until decode reads them or gives them up, and for 30 s at most unless decode has the
request. So the second request follows the first at once, and is never dropped before decode has taken it in.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tercet_core.runtime.metrics.gateway import Fallback, GatewayMetrics
from tercet_gateway.clients.vllm import messages
from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError, as_call_errors
from tercet_gateway.clients.vllm.messages import Json, PrefillResult
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.errors import RequestError, internal, invalid
from tercet_gateway.types.request import EngineRequest, GenerationListener, PrefillReport

log = logging.getLogger(__name__)

PREFILL_SECONDS = 120.0
"""vLLM reports good health while its engine hangs."""
_INTAKE_SECONDS = 0.5
"""vLLM sends a stream's headers a moment before its engine has the request."""
_SETTLE_SECONDS = 0.2
"""A server that is stopping fails its requests a moment before its health check."""
_REFUSALS = (400, 422)

HealthCheck = Callable[[WorkerState], Awaitable[bool]]


class PrefillPeer(NamedTuple):
    server: VllmApi
    state: WorkerState
    dependants: set["VllmSequence"]


class VllmSequence:
    def __init__(
        self,
        request: EngineRequest,
        output: Sequence[int],
        listener: GenerationListener,
        metrics: GatewayMetrics,
        fields: Json | None = None,
    ) -> None:
        """`fields` replace those of decode's request."""
        self._fields = fields or {}
        self._request = request
        self._output = list(output)
        self._listener: GenerationListener | None = listener
        self._metrics = metrics
        self._prefill: PrefillPeer | None = None
        """Set for as long as the sequence depends on it."""
        self._patience: asyncio.Timeout | None = None
        self._cause: Fallback = "silent"
        self._in_transit = False
        """Prefill holds blocks that decode may not know of yet."""
        self.sent = self.begun = False
        """Decode has been given the request, and has sent a token."""
        self._handoff_began = 0.0

    def start(
        self, decode: VllmApi, state: WorkerState, prefill: PrefillPeer | None, still_serves: HealthCheck
    ) -> asyncio.Task[None]:
        self._decode, self._state, self._still_serves = decode, state, still_serves
        if prefill:
            self._prefill = prefill
            prefill.dependants.add(self)
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._leave_prefill())
        return self._task

    def cancel(self) -> None:
        if self._take_listener() and not self._in_transit:
            self._task.cancel()

    def abort(self) -> None:
        self._listener = None
        self._task.cancel()

    def decode_lost(self, reason: str) -> None:
        listener = self._listener
        self.abort()
        if listener:
            listener.on_worker_lost(reason)

    def prefill_lost(self, cause: Fallback) -> None:
        """Decode could wait for that server's KV for ever."""
        if self._patience and not self._patience.expired():
            self._cause = cause
            self._patience.reschedule(0)

    async def _run(self) -> None:
        try:
            body = {**messages.decode_body(self._request, self._output, self._state), **self._fields}
            handed_off = self._prefill and await self._hand_off(self._prefill, body)
            if not handed_off and self._listener:
                await self._stream(body, None)
        except VllmCallError as error:
            if error.status in _REFUSALS:
                self._fail(invalid(f"vLLM refused the request: {error}"))
            elif self._listener:
                await self._decode_is_well()
                self.decode_lost(str(error))
        except RequestError as error:
            self._fail(error)
        except Exception:
            log.exception("cannot serve a sequence on %s", self._decode.address)
            self._fail(internal())

    async def _hand_off(self, prefill: PrefillPeer, body: Json) -> bool:
        """False if decode is to read the prompt itself."""
        handoff, trace, began = None, self._request.trace, time.monotonic()
        try:
            async with asyncio.timeout(PREFILL_SECONDS) as self._patience:
                request = messages.prefill_body(self._request, self._output, prefill.state)
                with as_call_errors():
                    handoff = messages.read_handoff(await prefill.server.complete(request, trace.request_id))
                trace.span("prefill", began, worker=prefill.server.address)
                self._handoff_began = time.monotonic()
                if not self._patience.expired():
                    self._patience.reschedule(None)  # Decode renews the hold while the request is queued.
                self._in_transit = True
                await self._stream({**body, "kv_transfer_params": handoff.params}, handoff)
                return True
        except TimeoutError:
            if self.begun:
                raise VllmCallError("its prefill server was lost") from None
            cause, reason = self._cause, "it stopped answering"
        except VllmCallError as error:
            self._leave_prefill()
            if handoff is None:
                cause = "refused" if error.status else "unavailable"
            elif self.begun or error.status in _REFUSALS or not await self._decode_is_well():
                raise
            else:
                cause = "transfer"
            reason = str(error)
        finally:
            self._patience = None  # It cannot be rescheduled once its block is left.
        self._leave_prefill()
        self._metrics.fallbacks.labels(cause).inc()
        log.warning(
            "the handoff from %s to %s failed: %s", prefill.server.address, self._decode.address, reason
        )
        return False

    async def _stream(self, body: Json, handoff: PrefillResult | None) -> None:
        self.sent = True
        last = None
        async with self._decode.stream(body, self._request.trace.request_id) as chunks:
            if handoff:
                asyncio.get_running_loop().call_later(_INTAKE_SECONDS, self._taken_in)
            try:
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        if choice.get("finish_reason") not in (None, "stop", "length"):
                            raise VllmCallError(
                                f"it ended the sequence with {choice['finish_reason']!r}", 500
                            )
                        self._begin(handoff)
                        if choice.get("finish_reason"):
                            last = choice  # It waits for the usage, which says what was cached.
                        else:
                            self._deliver(choice)
                    if self._listener is None:
                        return
                    if last and not handoff and not chunk["choices"] and chunk.get("usage"):
                        self._listener.on_prefill_done(
                            PrefillReport(messages.cached_tokens(chunk["usage"]), 0, 0.0)
                        )
            except VllmCallError as error:
                if handoff and error.status in _REFUSALS:  # Within a stream, vLLM tells prefill nothing.
                    with suppress(VllmCallError):
                        await self._decode.complete(messages.release_body(handoff))
                raise
            if last is None:
                raise VllmCallError("its stream ended early")
            self._deliver(last)

    def _begin(self, handoff: PrefillResult | None) -> None:
        if not self.begun:
            self.begun = True
            if self._patience and not self._patience.expired():
                self._patience.reschedule(None)
            self._leave_prefill()
            if handoff and self._listener:
                self._metrics.handoffs.inc()
                self._request.trace.span("handoff", self._handoff_began, worker=self._decode.address)
                self._listener.on_prefill_done(handoff.report)

    def _deliver(self, choice: Json) -> None:
        tokens, finish = choice["token_ids"], choice.get("finish_reason")
        logprobs = messages.read_logprobs(choice, self._request.sampling.top_logprobs)
        if (tokens or finish) and (listener := self._take_listener() if finish else self._listener):
            listener.on_tokens(tokens, logprobs, finish)

    def _taken_in(self) -> None:
        waited, self._in_transit = self._in_transit, False
        if waited and self._listener is None:
            self._task.cancel()

    def _leave_prefill(self) -> None:
        if self._prefill:
            self._prefill.dependants.discard(self)
        self._prefill, self._patience, self._in_transit = None, None, False

    async def _decode_is_well(self) -> bool:
        await asyncio.sleep(_SETTLE_SECONDS)
        return await self._still_serves(self._state)

    def _fail(self, error: RequestError) -> None:
        if listener := self._take_listener():
            listener.on_error(error)

    def _take_listener(self) -> GenerationListener | None:
        listener, self._listener = self._listener, None
        return listener
