"""One sequence on a vLLM decode server. If its handoff fails, decode computes the prompt itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_gateway.clients.vllm import messages
from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError
from tercet_gateway.clients.vllm.handoff import NixlHandoff, NixlHandoffError
from tercet_gateway.clients.vllm.messages import Json, PrefillResult
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.errors import RequestError, internal, invalid
from tercet_gateway.types.request import EngineRequest, GenerationListener, PrefillReport

log = logging.getLogger(__name__)

_INTAKE_SECONDS = 0.5
"""vLLM sends a stream's headers a moment before its engine has the request."""
_HEALTH_LAG_SECONDS = 0.2
"""A server that is stopping fails its requests a moment before it fails its health check."""
_REFUSALS = (400, 422)


class VllmSequence:
    """The task that streams one sequence from a decode server to its listener."""

    def __init__(
        self,
        request: EngineRequest,
        output: Sequence[int],
        listener: GenerationListener,
        *,
        api: VllmApi,
        worker: WorkerState,
        check_health: Callable[[WorkerState], Awaitable[bool]],
        metrics: GatewayMetrics,
        handoff: NixlHandoff | None,
        overrides: Json,
    ) -> None:
        """`overrides` replace fields of the decode request."""
        self._request, self._output = request, list(output)
        self._listener: GenerationListener | None = listener
        self._api, self._worker, self._check_health = api, worker, check_health
        self._metrics = metrics
        self._handoff = handoff
        self.sent = self.has_token = False
        self.task = asyncio.create_task(self._run(overrides))
        if handoff:
            self.task.add_done_callback(lambda _: handoff.close())

    def cancel(self) -> None:
        """While blocks are in transit, the task runs on until decode knows of them and will free them."""
        if self._take_listener() and not (self._handoff and self._handoff.in_transit):
            self.task.cancel()

    def on_decode_lost(self, reason: str) -> None:
        self.task.cancel()
        if listener := self._take_listener():
            listener.on_worker_lost(reason)

    async def _run(self, overrides: Json) -> None:
        try:
            body = {**messages.decode_body(self._request, self._output, self._worker), **overrides}
            handed_off = self._handoff and await self._decode_with_handoff(self._handoff, body)
            if not handed_off and self._listener:
                await self._decode(body, None)
        except VllmCallError as error:
            if error.status in _REFUSALS:
                self._fail(invalid(f"vLLM refused the request: {error}"))
            elif self._listener:
                await self._server_is_healthy()  # If it is not, the retry must go elsewhere.
                self.on_decode_lost(str(error))
        except RequestError as error:
            self._fail(error)
        except Exception:
            log.exception("cannot serve a sequence on %s", self._worker.address)
            self._fail(internal())

    async def _decode_with_handoff(self, handoff: NixlHandoff, body: Json) -> bool:
        """False if the handoff failed before the first token."""
        try:
            async with handoff.prefill(self._request, self._output) as prefilled:
                await self._decode({**body, "kv_transfer_params": prefilled.params}, prefilled)
                return True
        except NixlHandoffError as error:
            if self.has_token:
                raise VllmCallError("its prefill server was lost") from None
            cause, reason = error.cause, str(error)
        except VllmCallError as error:
            if self.has_token or error.status in _REFUSALS or not await self._server_is_healthy():
                raise
            cause, reason = "transfer", str(error)
        self._handoff = None
        self._metrics.fallbacks.labels(cause).inc()
        log.warning(
            "the handoff from %s to %s failed: %s", handoff.worker.address, self._worker.address, reason
        )
        return False

    async def _decode(self, body: Json, prefilled: PrefillResult | None) -> None:
        self.sent = True
        last = None
        async with self._api.stream(body, self._request.trace.request_id) as chunks:
            if self._handoff:
                asyncio.get_running_loop().call_later(_INTAKE_SECONDS, self._on_taken_in, self._handoff)
            try:
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        if (finish := choice.get("finish_reason")) not in (None, "stop", "length"):
                            raise VllmCallError(f"it ended the sequence with {finish!r}", 500)
                        if not self.has_token:
                            self._on_first_token(prefilled)
                        if finish:
                            last = choice  # It is held back until the usage has said what was cached.
                        else:
                            self._deliver(choice)
                    if self._listener is None:
                        return
                    if last and not prefilled and not chunk["choices"] and (usage := chunk.get("usage")):
                        self._listener.on_prefill_done(PrefillReport(messages.cached_tokens(usage), 0, 0.0))
            except VllmCallError as error:
                if prefilled and error.status in _REFUSALS:  # Within a stream, vLLM tells prefill nothing.
                    with suppress(VllmCallError):
                        await self._api.complete(messages.release_body(prefilled))
                raise
            if last is None:
                raise VllmCallError("its stream ended early")
            self._deliver(last)

    def _on_first_token(self, prefilled: PrefillResult | None) -> None:
        self.has_token = True
        if self._handoff and prefilled:
            self._handoff.on_first_token()
            if self._listener:
                self._metrics.handoffs.inc()
                self._request.trace.span("handoff", self._handoff.prefilled_at, worker=self._worker.address)
                self._listener.on_prefill_done(prefilled.report)

    def _deliver(self, choice: Json) -> None:
        tokens, finish = choice["token_ids"], choice.get("finish_reason")
        logprobs = messages.read_logprobs(choice, self._request.sampling.top_logprobs)
        if (tokens or finish) and (listener := self._take_listener() if finish else self._listener):
            listener.on_tokens(tokens, logprobs, finish)

    def _on_taken_in(self, handoff: NixlHandoff) -> None:
        was_in_transit, handoff.in_transit = handoff.in_transit, False
        if was_in_transit and self._listener is None:
            self.task.cancel()

    async def _server_is_healthy(self) -> bool:
        await asyncio.sleep(_HEALTH_LAG_SECONDS)
        return await self._check_health(self._worker)

    def _fail(self, error: RequestError) -> None:
        if listener := self._take_listener():
            listener.on_error(error)

    def _take_listener(self) -> GenerationListener | None:
        listener, self._listener = self._listener, None
        return listener
