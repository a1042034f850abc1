"""Loads, checks and renders manifest files, with no cluster or network."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tercet.common.arguments import UsageError
from tercet_core.engines.driver import MissingImageError
from tercet_core.engines.images import require_vendor_images
from tercet_core.errors import FieldError, FieldPath, ManifestError
from tercet_core.manifest import Manifest, parse_classes, parse_manifest
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.base import Image, Namespace
from tercet_core.resources.documents import MAX_BYTES, write_documents
from tercet_core.resources.pool import InferencePool
from tercet_gateway.text.prompt.template import compile_template
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool
from tercet_operator.render.replicas import with_every_replica

_STANDARD_INPUT = Path("-")


def load_manifest(file: Path, *, local: bool = False) -> Manifest:
    """With `local`, the pool is to run on this machine, so it needs no images."""
    check = _check_for_machine if local else check_for_cluster
    return parse_manifest(_read(file), file_name(file), check=check)


def load_classes(file: Path) -> Mapping[str, AcceleratorClass]:
    return parse_classes(_read(file), file_name(file))


def file_name(file: Path) -> str:
    return "standard input" if file == _STANDARD_INPUT else str(file)


def render_manifest(manifest: Manifest, image: str, namespace: str) -> str:
    """Keys are sorted, so that the output does not depend on their order in the manifest."""
    _check_option("--image", Image, image)
    _check_option("--namespace", Namespace, namespace)
    pools = [apply_defaults(_in_namespace(pool, namespace), manifest.accelerators) for pool in manifest.pools]
    rendered = (with_every_replica(pool, render_pool(pool, manifest.accelerators, image)) for pool in pools)
    objects = [obj for each in rendered for obj in each]
    return write_documents(objects, sort_keys=True)


def _read(file: Path) -> bytes:
    """Reads at most one byte past the limit, which is enough to refuse a file."""
    try:
        with sys.stdin.buffer if file == _STANDARD_INPUT else file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"cannot read {file_name(file)}: {error.strerror}"
        like_hub_id = len(file.parts) == 2 and file.suffix not in (".yaml", ".yml", ".json")
        if isinstance(error, FileNotFoundError) and like_hub_id and not file.parent.exists():
            message += f". If that is a model, give a manifest that has `source: {file}`"
        raise ManifestError(message) from None


def check_for_cluster(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    require_vendor_images(pool, accelerators)
    _check_pool(pool, accelerators)


def _check_for_machine(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    with suppress(MissingImageError):
        _check_pool(pool, accelerators)


def _check_pool(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    """Checks what the schema cannot: that templates compile and that the pool renders."""
    for index, model in enumerate(pool.spec.models):
        if model.chat_template:
            _check_template(("spec", "models", index, "chatTemplate"), model.chat_template)
    render_pool(pool, accelerators, "tercet")


def _check_template(path: FieldPath, source: str) -> None:
    try:
        compile_template(source)
    except ValueError as error:
        raise FieldError(path, f"the template {error}") from None
    if "messages" not in source:
        raise FieldError(path, "never reads `messages`", "give the Jinja source itself, not a name or a path")


def _check_option(option: str, form: Any, value: str) -> None:
    try:
        TypeAdapter(form).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"{option}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _in_namespace(pool: InferencePool, default: str) -> InferencePool:
    metadata = pool.metadata.model_copy(update={"namespace": pool.metadata.namespace or default})
    return pool.model_copy(update={"metadata": metadata})
