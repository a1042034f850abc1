"""The work of a pool's fetch Job: find each model's commit and size, and fill the model cache.

The operator cannot see a pool's claim, folders or token, so it runs this in a pod, which reports through its
termination message. The pod's image may be older than the operator, so `FetchSettings` and `FetchReport` may
only gain fields.
"""

import logging
import os
from pathlib import Path

from pydantic import Field

from tercet_core.errors import EmptyCacheError, UnsupportedModelError
from tercet_core.models.adapters import copy_adapter, fetch_adapter
from tercet_core.models.backend_features import BUILT_IN_FEATURES, require_features
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.files import commit_of, fetch_model, list_files, weight_files
from tercet_core.models.server_files import fetch_for_server, link_files, seen_by_server, stamp_files
from tercet_core.models.sizing import size_of
from tercet_core.models.stores.oci import refuse_large_archives
from tercet_core.models.task import NEEDS_VLLM, checkpoint_task
from tercet_core.models.tokenizer import needs_conversion, save_tokenizer
from tercet_core.models.vision import takes_images
from tercet_core.models.working_memory import BufferSizes
from tercet_core.settings.process import ModelSettings, Settings, Task
from tercet_core.settings.sources import claim_of, is_path

log = logging.getLogger(__name__)

MODELS_PER_JOB = 16
"""The report on more might not fit in a termination message."""


class FetchSettings(Settings):
    """The operator's request to a fetch Job."""

    models: tuple[ModelSettings, ...]
    weights: bool = False
    """Whether to download weights, which is useful only if the cache outlives the Job."""
    any_family: bool = False
    """Whether the workers' engine or back end may run architectures that Tercet's own cannot."""
    adapters: tuple[ModelSettings, ...] = ()
    copy_to: Path | None = None
    """In a worker's init container, a folder in which each adapter gets a subfolder, numbered from 0."""
    tokenizer_to: Path | None = None
    """In a worker's init container, a folder for the first model's vocabulary as a `tokenizer.json`."""
    backends: tuple[str, ...] = ()
    """Those of Tercet's own back ends that must be able to run the models."""
    server_files: tuple[str, ...] | None = None
    """Set if the workers are third-party servers: patterns of the files that they read beyond the usual."""
    link_to: Path | None = None
    """In a server's init container, a folder for links to the first model's files."""
    progress_host: str | None = None
    """The address at which to report a download's progress."""


class FetchedModel(Settings):
    """What a fetch Job found out about one model."""

    commit: str | None = None
    """None for a folder."""
    size: tuple[int, int, int] | None = None
    """A `ModelSize` without `buffers`, as every release reads it. A list keeps the report within 4 KiB."""
    buffers: BufferSizes | None = None
    task: Task = "generate"
    """The checkpoint's own."""
    images: bool | None = None
    recurrent: bool | None = None
    convert_tokenizer: bool | None = None
    """Whether vLLM needs a converted copy of its vocabulary."""
    adapter_rank: int | None = None
    checkpoint: Checkpoint | None = None
    """Only for third-party servers, which have one model."""


class FetchReport(Settings):
    """A fetch Job's answer to the operator."""

    models: tuple[FetchedModel, ...] = Field(min_length=1)
    """In the order of the settings, and then the adapters."""


def fetch_all(settings: FetchSettings) -> FetchReport:
    """Checks every model before it downloads any weights."""
    resolved = [_resolve(model, settings) for model in settings.models]
    adapters = [_resolve_adapter(adapter) for adapter in settings.adapters]
    if settings.copy_to:
        for index, adapter in enumerate(settings.adapters):
            copy_adapter(adapter, settings.copy_to / str(index))
    if settings.tokenizer_to:
        save_tokenizer(fetch_model(settings.models[0], weights=False), settings.tokenizer_to)
    for model, found in zip(settings.models, resolved, strict=True):
        if settings.weights or settings.link_to or claim_of(model.source):  # A claim's are only checked.
            _fetch_weights(model.model_copy(update={"revision": found.commit}), settings)
    return FetchReport(models=(*resolved, *adapters))


def require_writable_if_empty(cache: Path) -> None:
    """A new claim often belongs to root. On this error the operator reruns the Job with `fsGroup`."""
    read_only = os.access(cache, os.R_OK) and not os.access(cache, os.W_OK)
    if read_only and all(entry.name == "lost+found" for entry in cache.iterdir()):
        raise EmptyCacheError(f"the cache {cache} is empty, and user {os.getuid()} may not write to it")


def _fetch_weights(model: ModelSettings, settings: FetchSettings) -> None:
    log.info("fetching the weights of %s", model.source)
    if settings.server_files is None:
        weight_files(fetch_model(model, weights=True))
    elif not is_path(model.source):  # A server is given such a folder as it is.
        files = fetch_for_server(model, settings.server_files)
        if settings.link_to:
            link_files(files, settings.link_to)
            if claim_of(model.source):
                stamp_files(files, settings.link_to)


def _resolve_adapter(adapter: ModelSettings) -> FetchedModel:
    folder, rank = fetch_adapter(adapter)
    return FetchedModel(commit=commit_of(adapter, folder), adapter_rank=rank)


def _resolve(model: ModelSettings, settings: FetchSettings) -> FetchedModel:
    if not settings.weights:
        refuse_large_archives(model, "set modelCache, or every gateway would download them too")
    folder = fetch_model(model, weights=False)
    try:
        config, task = ModelConfig.read(folder), checkpoint_task(folder)
        if not settings.any_family:
            if (model.task or task) == "embed":
                raise UnsupportedModelError(NEEDS_VLLM)
            shape = derive_shape(config)
            for backend in BUILT_IN_FEATURES.keys() & settings.backends:
                require_features(shape, backend, BUILT_IN_FEATURES[backend])
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{model.source}: {error}") from None
    commit, size = commit_of(model, folder), size_of(config)
    seen = None
    if not is_path(model.source):
        seen = seen_by_server(list_files(model, folder), settings.server_files or ())
    return FetchedModel(
        commit=commit,
        size=size and size[:3],
        buffers=size and size.buffers,
        task=task,
        images=takes_images(folder) or None,
        recurrent=bool(config.recurrent) or None,
        convert_tokenizer=needs_conversion(folder, seen) or None,
        checkpoint=None if settings.server_files is None else Checkpoint.of(config),
    )
