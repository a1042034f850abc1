"""What a pool's fetch Job does: find each model's commit and size, and fill the model cache.

The operator cannot see a pool's claim, folders or token, so it asks a pod. The answer comes back as its
termination message. Images outlive operators, so both the question and the answer may only gain fields.
"""

import logging
import os
from pathlib import Path

from pydantic import Field

from tercet_core.errors import EmptyCacheError, UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import commit_of, fetch_model, weight_files
from tercet_core.models.sizing import ModelSize
from tercet_core.settings.process import ModelSettings, Settings

log = logging.getLogger(__name__)


class FetchSettings(Settings):
    models: tuple[ModelSettings, ...]
    weights: bool = False
    """Whether the cache outlives this process, so that weights are worth downloading."""
    any_family: bool = False
    """The workers have a back end that is not ours, and may run models that ours cannot."""


class FetchedModel(Settings):
    commit: str | None = None
    """None for a folder."""
    size: ModelSize | None = None
    """It travels as a list of three numbers, because the answer for 32 models must fit in 4 KiB."""


class FetchReport(Settings):
    models: tuple[FetchedModel, ...] = Field(min_length=1)
    """In the order of the settings."""


def fetch_all(settings: FetchSettings) -> FetchReport:
    """Everything that can be refused is checked before any weights are downloaded."""
    report = FetchReport(models=tuple(_resolve(model, settings.any_family) for model in settings.models))
    if settings.weights:
        for model, found in zip(settings.models, report.models, strict=True):
            log.info("fetching the weights of %s", model.source)
            weight_files(fetch_model(model.model_copy(update={"revision": found.commit}), weights=True))
    return report


def require_writable_if_empty(cache: Path) -> None:
    """A new claim often belongs to root. Told so, the operator runs the Job again with `fsGroup`."""
    closed = os.access(cache, os.R_OK) and not os.access(cache, os.W_OK)
    if closed and all(entry.name == "lost+found" for entry in cache.iterdir()):
        raise EmptyCacheError(f"the cache {cache} is empty, and user {os.getuid()} may not write to it")


def _resolve(model: ModelSettings, any_family: bool) -> FetchedModel:
    folder = fetch_model(model, weights=False)
    try:
        size = ModelSize.of(read_shape(folder))
    except UnsupportedModelError as error:
        if not any_family:
            raise UnsupportedModelError(f"{model.source}: {error}") from None
        size = None
    return FetchedModel(commit=commit_of(model, folder), size=size)
