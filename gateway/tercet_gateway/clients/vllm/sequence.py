"""One sequence on a vLLM decode server. If its handoff fails, decode computes the prompt itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_gateway.clients.vllm import embeddings, messages
from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError, as_call_errors
from tercet_gateway.clients.vllm.handoff import NixlHandoff, NixlHandoffError
from tercet_gateway.clients.vllm.messages import Json
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.errors import RequestError, internal, invalid, unsupported
from tercet_gateway.types.request import EmbeddingBatch, EngineRequest, GenerationListener, PrefillReport

log = logging.getLogger(__name__)

_INTAKE_SECONDS = 0.5
"""vLLM sends a stream's headers a moment before its engine has the request."""


@dataclass(eq=False)
class VllmSequence:
    """The task that streams one sequence from a decode server to its listener."""

    _request: EngineRequest
    _output: Sequence[int]
    _listener: GenerationListener | None
    _overrides: Json
    """These replace fields of the decode request."""
    _handoff: NixlHandoff | None
    _api: VllmApi
    _worker: WorkerState
    _engine: int | None
    _is_healthy: Callable[[WorkerState], Awaitable[bool]]
    _metrics: GatewayMetrics

    def __post_init__(self) -> None:
        self.sent = self._accepted = self.has_token = False
        self.task = asyncio.create_task(self._run())
        if handoff := self._handoff:
            self.task.add_done_callback(lambda _: handoff.close())

    def cancel(self) -> None:
        """While blocks are in transit, the task runs on until decode knows of them and will free them."""
        if self._take_listener() and not (self._handoff and self._handoff.in_transit):
            self.task.cancel()

    def on_decode_lost(self, reason: str) -> None:
        self.task.cancel()
        if listener := self._take_listener():
            listener.on_worker_lost(reason)

    async def _run(self) -> None:
        try:
            if self._request.embedding:
                return await self._embed(self._request.embedding)
            body = {**messages.decode_body(self._request, self._output, self._worker), **self._overrides}
            handed_off = self._handoff and await self._decode_with_handoff(self._handoff, body)
            if not handed_off and self._listener:
                await self._decode(body)
        except VllmCallError as error:
            if error.is_refusal:
                self._fail(invalid(f"vLLM refused the request: {error}"))
            elif self._listener:
                await self._is_healthy(self._worker)  # If it is not, the retry must go elsewhere.
                self.on_decode_lost(str(error))
        except RequestError as error:
            self._fail(error)
        except Exception:
            log.exception("cannot serve a sequence on %s", self._worker.address)
            self._fail(internal())

    async def _embed(self, batch: EmbeddingBatch) -> None:
        self.sent = True
        body = embeddings.embeddings_body(self._request, batch, self._worker)
        try:
            reply = await self._api.post(embeddings.EMBEDDINGS_PATH, body, self._request.trace.request_id)
        except VllmCallError as error:
            if error.is_refusal and batch.dimensions:
                raise unsupported(f"vLLM refused dimensions: {error}", "dimensions") from None
            raise
        self._api.chunks += 1
        with as_call_errors():
            vectors = embeddings.read_embeddings(reply, batch)
        if listener := self._take_listener():
            listener.on_embeddings(vectors)
            listener.on_tokens([], (), "stop")

    async def _decode_with_handoff(self, handoff: NixlHandoff, body: Json) -> bool:
        """False if the handoff failed before the first token."""
        try:
            async with handoff.prefill(self._request, self._output):
                await self._decode({**body, "kv_transfer_params": handoff.params})
                return True
        except NixlHandoffError as error:
            if self.has_token:
                raise VllmCallError("its prefill server was lost") from None
            cause, reason = error.cause, str(error)
        except VllmCallError as error:
            if error.is_refusal and (self._accepted or self._request.images):
                await self._release(handoff)
            if self.has_token or error.is_refusal or not await self._is_healthy(self._worker):
                raise
            cause, reason = "transfer", str(error)
        self._handoff = None
        self._metrics.fallbacks.labels(cause).inc()
        prefill, decode = handoff.worker.address, self._worker.address
        log.warning("the handoff from %s to %s failed: %s", prefill, decode, reason)
        return False

    async def _release(self, handoff: NixlHandoff) -> None:
        """After a refusal within a stream, or of a prompt with images, vLLM tells prefill nothing.

        It has no call to give up a handoff, but decode frees one that names an unknown model.
        """
        with suppress(VllmCallError):
            await self._api.complete(
                {"model": "tercet:release", "prompt": [0], "kv_transfer_params": handoff.params}
            )

    async def _decode(self, body: Json) -> None:
        self.sent = True
        handoff, last = self._handoff, None
        async with self._api.stream(body, self._request.trace.request_id, self._engine) as chunks:
            self._accepted = True
            if handoff:
                asyncio.get_running_loop().call_later(_INTAKE_SECONDS, self._on_taken_in, handoff)
            async for chunk in chunks:
                for choice in chunk["choices"]:
                    if (finish := choice.get("finish_reason")) not in (None, "stop", "length"):
                        raise VllmCallError(f"it ended the sequence with {finish!r}", 500)
                    if not self.has_token:
                        self._on_first_token()
                        if self._request.prompt_logprobs:
                            await self._deliver_prompt_logprobs(choice)
                    if finish:
                        last = choice  # It is held back until the usage has said what was cached.
                    else:
                        self._deliver(choice)
                if self._listener is None:
                    return
                if last and not handoff and not chunk["choices"] and (usage := chunk.get("usage")):
                    self._listener.on_prefill_done(PrefillReport(messages.cached_tokens(usage), 0, 0.0))
            if last is None:
                raise VllmCallError("its stream ended early")
            self._deliver(last)

    def _on_first_token(self) -> None:
        self.has_token = True
        if self._handoff:
            self._handoff.on_first_token()
            if self._listener:
                self._metrics.handoffs.inc()
                self._request.trace.span("handoff", self._handoff.prefilled_at, worker=self._worker.address)
                self._listener.on_prefill_done(self._handoff.report)

    async def _deliver_prompt_logprobs(self, choice: Json) -> None:
        for part in messages.take_prompt_logprobs(choice, self._request):
            if self._listener:
                self._listener.on_prompt_logprobs(part)
            await asyncio.sleep(0)

    def _deliver(self, choice: Json) -> None:
        tokens, finish = choice["token_ids"], choice.get("finish_reason")
        logprobs = messages.read_logprobs(choice, self._request.sampling.top_logprobs)
        if (tokens or finish) and (listener := self._take_listener() if finish else self._listener):
            listener.on_tokens(tokens, logprobs, finish)

    def _on_taken_in(self, handoff: NixlHandoff) -> None:
        was_in_transit, handoff.in_transit = handoff.in_transit, False
        if was_in_transit and self._listener is None:
            self.task.cancel()

    def _fail(self, error: RequestError) -> None:
        if listener := self._take_listener():
            listener.on_error(error)

    def _take_listener(self) -> GenerationListener | None:
        listener, self._listener = self._listener, None
        return listener
