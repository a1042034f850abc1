"""Restarts requests that a rollout has left without a worker for their weights.

A sequence never resumes on other weights than it began with. But until its client has seen any of it, it can
restart, tokenised again for the revision that now has the model's name.
"""

import asyncio
import logging
from contextvars import Context
from dataclasses import replace

from tercet_gateway.clients.registry import WorkerRegistry
from tercet_gateway.routing.worker_state import decode_workers
from tercet_gateway.serving.generation import QUEUED, Generation
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ModelRegistry
from tercet_gateway.serving.preprocessing import PreprocessedRequest, preprocess
from tercet_gateway.serving.request_output import RequestOutput
from tercet_gateway.types.errors import RequestError, internal

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class ActiveRequests:
    """The requests that are being generated. While there are any, a task restarts the stranded ones."""

    def __init__(self, models: ModelRegistry, registry: WorkerRegistry) -> None:
        self.outputs: dict[RequestOutput, InferenceRequest] = {}
        self._models = models
        self._registry = registry
        self._task: asyncio.Task[None] | None = None

    def add(self, output: RequestOutput, request: InferenceRequest) -> None:
        self.outputs[output] = request
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll(), context=Context())  # Not in this request's trace.

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _poll(self) -> None:
        """It polls because any change of workers, settings, tokenizers or sequences can strand a request."""
        while self.outputs:
            await asyncio.sleep(_POLL_SECONDS)
            for output, request in list(self.outputs.items()):
                try:
                    await self._restart_stranded(output, request)
                except RequestError as error:
                    output.fail(error)
                except Exception:
                    log.exception("cannot move a request to another model")
                    output.fail(internal())

    async def _restart_stranded(self, output: RequestOutput, request: InferenceRequest) -> None:
        prepared: PreprocessedRequest | None = None
        for choice in output.choices:
            if not self._is_stranded(choice.generation) or self._follow_rename(choice.generation):
                continue
            name, revision = choice.generation.request.model, choice.generation.request.model_revision
            self._models.require(name)
            if not decode_workers(self._registry.available, name):
                continue
            if choice.seen:
                if not self._models.is_wanted(name, revision):
                    message = f"the model {name} was replaced, and this answer outlasted drainTimeout"
                    raise RequestError(503, "model_replaced", f"{message}; send the request again")
            elif model := self._models.choose(name):
                prepared = prepared or await preprocess(request, model)
                if self._is_stranded(choice.generation) and not choice.seen:
                    output.restart(choice, prepared)

    def _is_stranded(self, generation: Generation) -> bool:
        return generation.state is QUEUED and not self._registry.can_decode(generation.request)

    def _follow_rename(self, generation: Generation) -> bool:
        """Resubmits the sequence if its model's name is gone and the same weights have another."""
        if generation.request.model not in self._models.names:
            for name in self._models.names:
                if self._registry.can_decode(renamed := replace(generation.request, model=name)):
                    generation.resubmit(renamed)
                    return True
        return False
