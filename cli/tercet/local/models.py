"""Checks that a pool's workers can start and will fit on this machine, and then downloads its models."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import psutil

from tercet.local.gpus import gpus_of
from tercet.local.hardware import nvidia_gpus
from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.plugins import copy_plugins
from tercet_core.engines.registry import enabled_drivers, with_checked_tasks
from tercet_core.errors import TercetError
from tercet_core.models.adapters import LocalAdapter, fetch_adapter
from tercet_core.models.config import ModelConfig
from tercet_core.models.files import commit_of, fetch_model, weight_files
from tercet_core.models.server_files import fetch_for_server, link_files
from tercet_core.models.sizing import RUNTIME_BYTES
from tercet_core.models.task import checkpoint_task
from tercet_core.models.tokenizer import needs_conversion, save_tokenizer
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool, ModelSource
from tercet_core.runtime.host import available_memory, require_memory
from tercet_core.settings.process import ModelSettings
from tercet_core.settings.sources import is_path, scheme_of

_FITTED_CONTEXTS = [1 << power for power in range(20, 11, -1)]  # Down to 4,096.
_FITTED_SHARE = 0.9  # Of the free memory. Each worker checks it again, a little later.

_Source = TypeVar("_Source", bound=ModelSource)


def pin_sources(pool: InferencePool) -> InferencePool:
    """Gives each URL the revision that it has now, so that all of a run's processes load the same files."""

    def pinned(it: _Source, settings: ModelSettings, fetch: Callable[[ModelSettings], Path]) -> _Source:
        if not scheme_of(it.source):
            return it
        return it.model_copy(update={"revision": commit_of(settings, fetch(settings))})

    models = []
    for model in pool.spec.models:
        adapters = [
            pinned(it, it.to_settings(), lambda one: fetch_adapter(one).folder) for it in model.adapters
        ]
        found = pinned(model, model.to_settings(), partial(fetch_model, weights=False, progress=True))
        models.append(found.model_copy(update={"adapters": adapters}))
    return pool.model_copy(update={"spec": pool.spec.model_copy(update={"models": models})})


def fetch_models(pool: InferencePool, accelerators: Accelerators) -> tuple[InferencePool, list[Path]]:
    """Downloads the weights once for all processes, and only if they will fit.

    Returns the pool, with its checkpoints' tasks and with contexts that fit, and the models' folders.
    """
    drivers = enabled_drivers(pool, accelerators)
    _require_programs(drivers)
    _require_gpus(drivers)
    models = [model.to_settings() for model in pool.spec.models]
    configs = [fetch_model(model, weights=False) for model in models]
    pool = with_checked_tasks(pool, list(map(checkpoint_task, configs)))
    pool = fit_contexts(pool, accelerators, configs, available_memory())
    require_memory(_memory(pool, accelerators, configs))
    return pool, [_fetch_weights(model, drivers) for model in models]


def fit_contexts(
    pool: InferencePool, accelerators: Accelerators, configs: Sequence[Path], memory: int
) -> InferencePool:
    """If the pool does not fit, gives the models that have no `maxContext` the longest one that does.

    Small models have contexts of 128,000 tokens, whose KV takes several times the memory of their weights.
    """
    if _memory(pool, accelerators, configs) <= memory:
        return pool
    own_limits = [ModelConfig.read(folder).max_context(_FITTED_CONTEXTS[-1]) for folder in configs]
    for context in _FITTED_CONTEXTS:
        models = [
            it.model_copy(update={"max_context": context}) if not it.max_context and limit > context else it
            for it, limit in zip(pool.spec.models, own_limits, strict=True)
        ]
        fitted = pool.model_copy(update={"spec": pool.spec.model_copy(update={"models": models})})
        if _memory(fitted, accelerators, configs) <= _FITTED_SHARE * memory:
            names = ", ".join(new.name for new in models if new not in pool.spec.models)
            note = f"the whole context of {names} does not fit in memory, so it is {context:,} tokens"
            print(f"note: {note}; set maxContext to choose another", file=sys.stderr)
            return fitted
    return pool


def _memory(pool: InferencePool, accelerators: Accelerators, configs: Sequence[Path]) -> int:
    drivers = enabled_drivers(pool, accelerators)
    return RUNTIME_BYTES + sum(it.group.initial_pods * it.local_memory(configs) for it in drivers)


def fetch_adapters(pool: InferencePool) -> list[LocalAdapter]:
    fetched = (fetch_adapter(it.to_settings()) for it in pool.spec.adapters())
    return [it._replace(folder=it.folder.absolute()) for it in fetched]


@contextmanager
def server_folders(
    pool: InferencePool, accelerators: Accelerators, model_dirs: list[Path]
) -> Iterator[list[Path]]:
    """The models' folders or, if the cache has files that a third-party server should not see, links.

    The cache's own folder is preferred, because vLLM keeps what it has compiled by the folder's name.
    """
    files = _server_files(pool.spec.models[0].to_settings(), enabled_drivers(pool, accelerators))
    if not files or all(
        str(it.relative_to(model_dirs[0])) in files for it in model_dirs[0].rglob("*") if it.is_file()
    ):
        yield model_dirs
        return
    with TemporaryDirectory(prefix="tercet-model-") as folder:
        link_files(files, Path(folder))
        yield [Path(folder)]


@contextmanager
def converted_tokenizer(
    pool: InferencePool, accelerators: Accelerators, model: Path
) -> Iterator[Path | None]:
    """A temporary folder with the model's vocabulary, if a third-party server could not read its own."""
    if not (any(it.http_server for it in enabled_drivers(pool, accelerators)) and needs_conversion(model)):
        yield None
        return
    with TemporaryDirectory(prefix="tercet-tokenizer-") as folder:
        save_tokenizer(model, Path(folder))
        yield Path(folder)


@contextmanager
def plugin_folder(pool: InferencePool, accelerators: Accelerators) -> Iterator[Path | None]:
    """A temporary folder with the plugins of the pool's third-party servers, if it has any."""
    packages = {it.http_server.plugin_package for it in enabled_drivers(pool, accelerators) if it.http_server}
    if not packages:
        yield None
        return
    with TemporaryDirectory(prefix="tercet-") as folder:
        for package in packages:
            copy_plugins(package, Path(folder))
        yield Path(folder)


def _require_programs(drivers: Sequence[EngineDriver]) -> None:
    for driver in drivers:
        if (server := driver.http_server) and shutil.which(server.program) is None:
            raise TercetError(
                f"the pool has engine: {driver.group.engine}, but there is no `{server.program}` on the "
                f"PATH; install {server.packages}, in an environment of their own if you like, and add its "
                "bin folder to the PATH"
            )


def _require_gpus(drivers: Sequence[EngineDriver]) -> None:
    """Tercet's own workers can share a GPU. A third-party server fills those that it sees."""
    wanted = sum(it.group.initial_pods * gpus_of(it) for it in drivers if it.http_server)
    if wanted and wanted > (found := nvidia_gpus()):
        raise TercetError(
            f"each server needs GPUs of its own, {wanted} in all, and this machine has {found}; "
            "lower devices, nodes or replicas, or set prefill.replicas to 0"
        )


def _server_files(model: ModelSettings, drivers: Sequence[EngineDriver]) -> dict[str, Path] | None:
    """None if the workers read the model's folder as it is."""
    if is_path(model.source) or not any(it.http_server for it in drivers):
        return None
    return fetch_for_server(
        model, [name for it in drivers for name in it.server_inputs().files], progress=True
    )


def _fetch_weights(model: ModelSettings, drivers: Sequence[EngineDriver]) -> Path:
    if files := _server_files(model, drivers):
        return files["config.json"].parent.absolute()
    folder = fetch_model(model, weights=True, progress=True)
    weight_files(folder)
    return folder.absolute()


def discard_partial_downloads() -> None:
    """Deletes the hub client's own unfinished downloads, which it would never resume or remove."""
    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete"):
            Path(file.path).unlink(missing_ok=True)
