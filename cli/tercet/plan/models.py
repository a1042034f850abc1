"""Resolves `--model` to a model's config. Presets need no network."""

from dataclasses import dataclass
from pathlib import Path

from tercet.plan.formats import stored_as
from tercet.plan.presets import PRESETS
from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings

DEFAULT_CONTEXT = 131_072
"""Assumed for a model whose config states no context."""


@dataclass(frozen=True)
class PlannedModel:
    """The model that `--model` names."""

    name: str
    source: str
    """The value for `source` in a manifest."""
    config: ModelDimensions

    @property
    def stored_as(self) -> str:
        return stored_as(self.config)

    @property
    def context(self) -> int:
        return self.config.max_context(DEFAULT_CONTEXT)

    @property
    def runs_on_tercet(self) -> bool:
        """On a GPU. Not with a window, for which that engine holds more KV than is planned."""
        try:
            derive_shape(self.config)
        except UnsupportedModelError:
            return False
        return all((it.kv.window or self.context) >= self.context for it in self.config.attention)


def load_model(given: str) -> PlannedModel:
    for name, (source, fields) in PRESETS.items():
        if given.lower() in (name, source.lower()):
            return PlannedModel(name, source, ModelDimensions(fields))
    try:
        folder = fetch_model(ModelSettings(name=given, source=given), weights=False)
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"{error}. The presets are {', '.join(PRESETS)}") from None
    source = str(folder.absolute()) if folder == Path(given).expanduser() else given
    model = PlannedModel(Path(source).name, source, ModelDimensions.read(folder))
    try:
        model.config.check()
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot plan for {given}: {error}") from None
    return model
