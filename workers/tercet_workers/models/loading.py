"""Loads a worker's models into their back end."""

import logging
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from tercet_core.errors import ManifestError, TercetError, UnsupportedModelError
from tercet_core.models.backend_features import BUILT_IN_FEATURES, runnable_shape
from tercet_core.models.files import commit_of, fetch_model, folder_revision, weight_files
from tercet_core.models.grammar import GrammarTokenizer
from tercet_core.models.sizing import ModelMemory, plan_memory
from tercet_core.models.tokenizer import require_vocabulary, vocabulary_digest
from tercet_core.runtime.host import available_cpus, available_memory, release_freed_memory, require_memory
from tercet_core.runtime.metrics.worker import Fault
from tercet_core.settings.process import ModelSettings, WorkerSettings
from tercet_core.shape import ModelShape
from tercet_proto.encodings import preferences
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Backend, BackendConfig, Row, Swapping, Swaps
from tercet_workers.backends.discovery import Loader, find_backend
from tercet_workers.backends.packed import sweep
from tercet_workers.models.fingerprint import fingerprint_files
from tercet_workers.scheduling.overflow import OverflowLayout

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model that is ready to run: its back end, and what the worker reports about it."""

    info: pb.ModelInfo
    backend: Backend
    pages: int
    token_seconds: float
    """How long a step of one token took at start-up."""
    weight_bytes: int
    resident: bool
    """Whether its weights are in memory at start-up."""
    grammar_tokenizer: GrammarTokenizer | None = None


def load_models(
    settings: WorkerSettings, report: Callable[[Fault], None] = lambda _: None
) -> list[LoadedModel]:
    """Everything that can be refused is checked before any weights are downloaded."""
    loader = find_backend(settings.backend)
    folders = [fetch_model(model, weights=False) for model in settings.models]
    features = BUILT_IN_FEATURES.get(settings.backend, getattr(loader, "features", None) or ())
    shapes = [
        runnable_shape(model, folder, settings.backend, features)
        for model, folder in zip(settings.models, folders, strict=True)
    ]
    plan = plan_memory(settings, shapes)
    require_memory(plan.total_bytes)
    if plan.peak_bytes > (available := available_memory()):
        message = "under load this worker may need %d MiB, and %d MiB is available; add memory"
        log.warning(message, plan.peak_bytes >> 20, available >> 20)
    swapping, folder = None, settings.packed_dir and settings.packed_dir / "packed"
    if plan.weight_bytes < sum(memory.weight_bytes for memory in plan.models):
        if folder is None:
            raise ManifestError("invalid settings: weight_bytes needs packed_dir")
        swapping = partial(Swapping, folder, report=report)
    tokenizers = _grammar_tokenizers(folders, shapes) if settings.role == "decode" else [None] * len(folders)
    load = partial(_load, settings, loader, swapping)
    models = list(map(load, settings.models, shapes, plan.models, tokenizers))
    if folder:
        sweep(folder)
    return _load_first(models, plan.weight_bytes) if swapping else models


def _grammar_tokenizers(folders: list[Path], shapes: list[ModelShape]) -> list[GrammarTokenizer | None]:
    """Built at start-up, since later it would stall every stream. Models with one tokenizer share one."""
    by_digest: dict[tuple[str, int], GrammarTokenizer] = {}

    def load(folder: Path, shape: ModelShape) -> GrammarTokenizer | None:
        try:
            key = vocabulary_digest(require_vocabulary(folder, str(folder))), shape.vocabulary_size
            by_digest[key] = by_digest.get(key) or GrammarTokenizer(folder, shape.vocabulary_size)
        except (OSError, UnsupportedModelError) as error:
            log.warning("requests with tools or a schema will be refused: %s", error)
            return None
        return by_digest[key]

    tokenizers = list(map(load, folders, shapes))
    release_freed_memory()  # Reading a tokenizer takes more than twice what it keeps.
    return tokenizers


def _load_first(models: list[LoadedModel], room: int) -> list[LoadedModel]:
    """Load the weights of each model that still fits, in the manifest's order."""
    loaded = []
    for model in models:
        if fits := model.weight_bytes <= room:
            cast(Swaps, model.backend).load_weights()
            room -= model.weight_bytes
        loaded.append(replace(model, resident=fits))
    return loaded


def _load(
    settings: WorkerSettings,
    loader: Loader,
    swapping: Callable[[bytes], Swapping] | None,
    model: ModelSettings,
    shape: ModelShape,
    memory: ModelMemory,
    tokenizer: GrammarTokenizer | None,
) -> LoadedModel:
    """Load one model and time a step. With `swapping`, unload its weights again."""
    folder = fetch_model(model, weights=True)
    files = weight_files(folder)
    revision = model.revision if commit_of(model, folder) else folder_revision(folder)
    int8 = settings.wire_format == "int8"
    weights = "bf16" if model.weights == "auto" else model.weights
    kv_spec, wire = shape.kv_spec.within(memory.context), "int8" if int8 else "lossless"
    fingerprint = fingerprint_files(folder / "config.json", files, weights, wire, kv_spec.layout_id())
    threads = settings.threads or available_cpus()
    config = BackendConfig(files, shape, memory.context, memory.pages, threads, settings.kv_format, weights)
    backend = loader(replace(config, swapping=swapping(fingerprint)) if swapping else config)
    if swapping and not isinstance(backend, Swaps):
        backend.close()
        raise ManifestError(
            f"spec.{settings.role}.weightMemory cannot hold all the models, and the {settings.backend} "
            "back end cannot unload weights; leave it out"
        )
    # `Backend` lets a back end leave out these two attributes.
    weight_format, folds = getattr(backend, "weight_format", "bf16"), getattr(backend, "folds", False)
    if weight_format != weights:
        backend.close()
        raise TercetError(
            f"model {model.name} has weights: {weights}, which the {settings.backend} back end lacks; "
            "leave it out"
        )
    start = time.monotonic()
    backend.run([Row(array("i", [0]), 0, 1, [0], samples=1, prompt_length=1)])
    seconds = time.monotonic() - start
    if swapping:
        cast(Swaps, backend).unload_weights()
    overflow_tokens = (
        OverflowLayout(memory.pages, shape.layers).max_tokens if folds and kv_spec.has_equal_layers else 0
    )
    info = pb.ModelInfo(
        name=model.name,
        source=model.source,
        revision=revision or "",
        fingerprint=fingerprint,
        max_tokens=min(memory.context, memory.pages * PAGE_TOKENS),
        max_flex_tokens=min(memory.context, memory.lower_pages * PAGE_TOKENS, overflow_tokens),
        vocabulary_size=shape.vocabulary_size,
        **kv_spec.info_fields(),
        kv_formats=preferences(backend.kv_format, int8=int8),
        grammars=tokenizer is not None,
    )
    log.info("loaded %s on %s with %d KV pages", model.name, backend.description, memory.pages)
    return LoadedModel(info, backend, memory.pages, seconds, memory.weight_bytes, not swapping, tokenizer)
