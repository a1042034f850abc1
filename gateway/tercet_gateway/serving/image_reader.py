"""Resolves a request's attachments before it is tokenised, and finds how many tokens each image takes.

That number depends on the model's image processor, which only its workers have. So a worker is asked once for
each image, which also proves that the image can be decoded before any KV is computed for it.
"""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tercet_gateway.clients.base import WorkerLostError
from tercet_gateway.routing.worker_state import WorkerState, decode_workers
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ModelRegistry, ResolvedModel
from tercet_gateway.text.attachments import ReadImages, as_text, attachments_of, image_error
from tercet_gateway.text.conversation import Attachment, ImageSource
from tercet_gateway.text.images import (
    MAX_IMAGES,
    MAX_TOTAL_BYTES,
    MAX_TOTAL_PIXELS,
    ImageError,
    is_intact,
    read_image,
)
from tercet_gateway.text.threads import run_in_thread
from tercet_gateway.types.errors import RequestError, invalid, too_long
from tercet_gateway.types.images import Image, PromptImage
from tercet_gateway.types.request import EngineRequest, FinishReason, Logprobs, ModelRevision

_KNOWN_IMAGES = 16_384
_TRIES = 3
_Result = TypeVar("_Result")


class ImageReader:
    """Replaces attachments with marks and notes. It remembers the token counts of recent images."""

    def __init__(self, models: ModelRegistry, dispatcher: Dispatcher) -> None:
        self._models = models
        self._dispatcher = dispatcher
        self._counts: OrderedDict[tuple[ModelRevision, frozenset[bytes], bytes], int] = OrderedDict()
        self._decoding = asyncio.Lock()

    async def resolve(self, request: InferenceRequest, tenant: str) -> InferenceRequest:
        """The request with only text in its messages, and its images beside them. Raises RequestError."""
        if not (attachments := list(attachments_of(request.messages))):
            return request
        request, model = replace(request, tenant=tenant), await self._models.find(request.model)
        parts = [it for it in attachments if it.image]
        if parts and model.text.image_placeholder:
            model = await self._once_served(request)
        takes_images = bool(model.text.image_placeholder and self._able_workers(model))
        read = await self._read(parts, request, model) if parts and takes_images else {}
        messages, images, warnings = as_text(request.messages, read, takes_images=takes_images)
        return replace(request, messages=messages, images=images, warnings=warnings)

    async def _read(
        self, parts: Sequence[Attachment], request: InferenceRequest, model: ResolvedModel
    ) -> ReadImages:
        if len(parts) > MAX_IMAGES:
            raise image_error(parts[MAX_IMAGES], f"a request may have at most {MAX_IMAGES} images")
        read: dict[ImageSource, PromptImage | str] = {}
        tokens = 0
        checked = await self._in_thread(lambda: _check(parts, request.tenant, request.n))
        for source, image in checked.items():
            found = image if isinstance(image, str) else await self._count(image, request, model)
            read[source] = found
            tokens += 0 if isinstance(found, str) else found.tokens
            if tokens > model.flex_context and len(read) < len({it.image for it in parts}):
                limit = f"this model's maximum context length is {model.flex_context} tokens"
                raise too_long(f"{limit}, but the first {len(read)} images take {tokens}", "messages")
        return read

    async def _count(
        self, image: Image, request: InferenceRequest, model: ResolvedModel
    ) -> PromptImage | str:
        # A worker's pairing covers the settings of its image processor, which change the count.
        pairings = frozenset(it.models[model.name].pairing for it in self._able_workers(model))
        key = model.model_revision, pairings, image.digest
        count = self._counts.pop(key, None) or await self._ask_worker(image, request)
        if isinstance(count, str):
            return count
        self._counts[key] = count
        if len(self._counts) > _KNOWN_IMAGES:
            self._counts.popitem(last=False)
        return PromptImage(image, count)

    async def _ask_worker(self, image: Image, request: InferenceRequest) -> int | str:
        """The image's tokens, or why it cannot be read. Prefill is asked first, as it serves no streams.

        Some damaged files make a worker fail instead of refusing them, so after a failure it is decoded here.
        """
        registry, reason, failed = self._dispatcher.registry, "", set[WorkerState]()
        for attempt in range(_TRIES):
            if not (able := self._able_workers(await self._once_served(request))):
                raise invalid("no worker of this model takes images; it reads only text", "model")
            untried = [it for it in able if it not in failed] or able
            worker = random.choice([it for it in untried if it.role == "prefill"] or untried)
            try:
                return await registry.client(worker).count_image_tokens(
                    worker, image, request.trace.request_id
                )
            except WorkerLostError as error:
                reason = str(error)
                failed.add(worker)
            if not attempt and not await self._in_thread(lambda: is_intact(image)):
                return "the image is damaged"
        raise RequestError(
            502, "worker_failed", f"{_TRIES} tries to read an image failed, the last because {reason}"
        )

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        """One request's images at a time, which bounds memory and leaves the other threads to text."""
        async with self._decoding:
            return await run_in_thread(work)

    def _able_workers(self, model: ResolvedModel) -> list[WorkerState]:
        served = ((it, it.models.get(model.name)) for it in self._dispatcher.registry.available)
        return [w for w, it in served if it and it.images and it.model_revision == model.model_revision]

    async def _once_served(self, request: InferenceRequest) -> ResolvedModel:
        """With no worker, it queues the smallest request, which wakes a pool that has scaled to zero."""
        model = await self._models.find(request.model)
        if decode_workers(self._dispatcher.registry.available, model.name):
            return model
        probe = replace(EngineRequest.probe(model.name, model.model_revision), tenant=request.tenant)
        consumer = _FirstEvent()
        generation = Generation(probe, self._dispatcher, consumer)
        try:
            generation.start()
            if error := await consumer.events.get():
                raise error
        finally:
            generation.close()
        return await self._models.find(request.model)


class _FirstEvent:
    """Records whether a sequence gave a token or an error."""

    def __init__(self) -> None:
        self.events = asyncio.Queue[RequestError | None]()

    def on_tokens(self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> None:
        self.events.put_nowait(None)

    def on_error(self, error: RequestError) -> None:
        self.events.put_nowait(error)


def _check(parts: Sequence[Attachment], tenant: str, choices: int) -> dict[ImageSource, Image | str]:
    """Each source's image, or what is wrong with it. A fault in the current turn is raised at once."""
    checked: dict[ImageSource, Image | str] = {}
    pixels = size = 0
    for part in parts:
        assert part.image
        try:
            checked[part.image] = found = checked.get(part.image) or read_image(part.image, tenant)
        except ImageError as error:
            checked[part.image] = found = str(error)
        if isinstance(found, str):
            if not part.earlier:
                raise image_error(part, found)
            continue
        pixels, size = pixels + choices * found.pixels, size + choices * len(found.data_url)
        if pixels > MAX_TOTAL_PIXELS or size > MAX_TOTAL_BYTES:
            most = f"{MAX_TOTAL_PIXELS:,} pixels and {MAX_TOTAL_BYTES >> 20} MiB of base64"
            raise image_error(part, f"a request's images, times n, may have {most} in all")
    return checked
