"""`tercet validate --models`: reads each model's files, but no weights, and says what a pool would find."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from tercet.common.findings import engine_name
from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.registry import enabled_drivers
from tercet_core.errors import TercetError, UnsupportedModelError
from tercet_core.manifest import Manifest
from tercet_core.models.adapters import fetch_adapter
from tercet_core.models.files import commit_of, fetch_model
from tercet_core.models.stores.oci import refuse_large_archives
from tercet_core.models.vision import takes_images
from tercet_core.resources.accelerator import PYTORCH_BACKENDS, Accelerators
from tercet_core.resources.pool import InferencePool, ModelSpec
from tercet_core.settings.reports import ModelFindings
from tercet_gateway.serving.findings import model_findings
from tercet_gateway.text.model import ModelText


def check_models(manifest: Manifest) -> None:
    """Prints every model. Then raises one error with all that a pool could not serve."""
    errors: list[TercetError] = []
    for pool in manifest.pools:
        for model in pool.spec.models:
            try:
                _check(pool, model, manifest.accelerators)
            except TercetError as error:
                error.args = (f"{pool.metadata.name}: model {model.name}: {error}",)
                errors.append(error)
    if errors:
        errors[0].args = ("\n".join(map(str, errors)),)
        raise errors[0]


def _check(pool: InferencePool, model: ModelSpec, accelerators: Accelerators) -> None:
    settings = model.to_settings()
    refuse_large_archives(settings, "run `tercet up`, or check the model's folder")
    folder = fetch_model(settings, weights=False)
    text = ModelText(folder, model.source, model.chat_template)
    found = model_findings(settings, text)
    commit = commit_of(settings, folder)
    print(
        f"\n{pool.metadata.name}: model {model.name}, from {model.source}{f' at {commit}' if commit else ''}"
    )
    drivers = enabled_drivers(pool, accelerators)
    for name, value in chain(_rows(found), _image_rows(folder, text, drivers), _adapter_rows(model)):
        print(f"  {name:<16}{value}", flush=True)
    for driver in drivers:
        driver.validate_config(text.config)
        backend = "torch" if driver.builtin_backend in PYTORCH_BACKENDS else driver.builtin_backend
        for it in found.engines:
            if (it.engine, it.backend) == (driver.group.engine, backend) and not it.runs:
                raise UnsupportedModelError(f"{driver.group.name} cannot run it: {it.reason}")


def _rows(found: ModelFindings) -> Iterator[tuple[str, str]]:
    if found.task == "embed":
        yield "task", found.task
    yield "call format", found.call_format
    yield "reasoning", found.reasoning
    if found.format_problem:
        yield "problem", found.format_problem
    yield "context", f"{found.context:,} tokens"
    for it in found.engines:
        yield engine_name(it), f"yes{it.reason and ', '}{it.reason}" if it.runs else f"no: {it.reason}"


def _image_rows(folder: Path, text: ModelText, drivers: Sequence[EngineDriver]) -> Iterator[tuple[str, str]]:
    if takes_images(folder):
        reason = next(filter(None, (driver.why_text_only() for driver in drivers)), "")
        if not text.image_placeholder:
            reason = "its chat template writes no added token for an image"
        yield "images", f"no: {reason}" if reason else "yes"


def _adapter_rows(model: ModelSpec) -> Iterator[tuple[str, str]]:
    for adapter in model.adapters:
        yield "adapter", f"{adapter.name}, of rank {fetch_adapter(adapter.to_settings(), weights=False).rank}"
