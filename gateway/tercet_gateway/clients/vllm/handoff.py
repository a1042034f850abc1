"""The handoff step: has a vLLM prefill server compute a prompt, for a decode worker to pull through NIXL.

Prefill holds the KV blocks until decode has read or released them, but only for 30 s unless decode has the
request. So the decode request must follow at once, and must not be dropped before decode has taken it in.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from tercet_core.runtime.metrics.gateway import Fallback
from tercet_gateway.clients.vllm import messages
from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError, as_call_errors
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest, PrefillReport

PREFILL_SECONDS = 120.0
"""The limit on a prefill call, since vLLM reports good health while its engine hangs."""


class NixlHandoffError(Exception):
    """The prefill server failed or was lost, so decode has to compute the prompt itself."""

    def __init__(self, cause: Fallback, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


class NixlHandoff:
    """One sequence's use of a prefill server, from the prefill call until decode's first token."""

    params: messages.Json
    """Prefill's `kv_transfer_params`, which decode gets unchanged. Set by `prefill`, as is `report`."""
    report: PrefillReport

    def __init__(
        self, api: VllmApi, worker: WorkerState, engine: int | None, open_handoffs: set["NixlHandoff"]
    ) -> None:
        """It stays in the server's `open_handoffs` until `close`."""
        self.worker = worker
        self.prefilled_at = 0.0
        self.in_transit = False
        """Prefill holds blocks that decode may not know of yet."""
        self._api, self._engine = api, engine
        self._timeout: asyncio.Timeout | None = None
        self._timeout_cause: Fallback = "silent"
        self._open_handoffs = open_handoffs
        open_handoffs.add(self)

    @asynccontextmanager
    async def prefill(self, request: EngineRequest, output: Sequence[int]) -> AsyncIterator[None]:
        """Run decode in the block. If the prefill server is lost, that ends with NixlHandoffError too."""
        try:
            async with asyncio.timeout(PREFILL_SECONDS) as self._timeout:
                await self._call_prefill(request, output)
                self._set_deadline(None)  # Decode renews the hold while the request is in its queue.
                self.prefilled_at, self.in_transit = time.monotonic(), True
                yield
        except TimeoutError:
            raise NixlHandoffError(self._timeout_cause, "it stopped answering") from None
        finally:
            self.close()

    def on_prefill_lost(self, cause: Fallback) -> None:
        """Ends the block, since decode could wait for that server's KV for ever."""
        if self._set_deadline(0):
            self._timeout_cause = cause

    def on_first_token(self) -> None:
        self._set_deadline(None)
        self.close()

    def close(self) -> None:
        self._open_handoffs.discard(self)
        self._timeout, self.in_transit = None, False

    async def _call_prefill(self, request: EngineRequest, output: Sequence[int]) -> None:
        began, body = time.monotonic(), messages.prefill_body(request, output, self.worker)
        try:
            with as_call_errors():
                reply = await self._api.complete(body, request.trace.request_id, self._engine)
                self.params, self.report = messages.read_prefill(reply)
        except VllmCallError as error:
            raise NixlHandoffError("refused" if error.status else "unavailable", str(error)) from None
        request.trace.span("prefill", began, worker=self.worker.address)

    def _set_deadline(self, when: float | None) -> bool:
        if self._timeout is None or self._timeout.expired():
            return False
        self._timeout.reschedule(when)
        return True
