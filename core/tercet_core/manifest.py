"""Reads and validates manifests: YAML files, and objects from the API server.

The fields are in `resources/`, and each engine's rules in `engines/`. Objects of other kinds are skipped, so
a pool can share a file with its Namespace, its Secrets or the Gateway API's InferencePool.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from tercet_core.engines.registry import ENGINE_RULES
from tercet_core.errors import FieldError, ManifestError
from tercet_core.resources.accelerator import (
    ACCELERATOR_KIND,
    AcceleratorClass,
    Accelerators,
    builtin_accelerators,
    find_accelerator,
)
from tercet_core.resources.base import API_VERSION
from tercet_core.resources.documents import DocumentError, YamlDocument, read_documents
from tercet_core.resources.field_errors import MAX_SHOWN, field_errors
from tercet_core.resources.pod_template import with_pool_template
from tercet_core.resources.pool import POOL_KIND, InferencePool

Resource = TypeVar("Resource", InferencePool, AcceleratorClass)
PoolCheck = Callable[[InferencePool, Accelerators], object]
"""A further check of a pool. It raises a FieldError, whose path gives the line number."""


class InvalidResourceError(ManifestError):
    """A resource breaks its schema or its rules, in one field or several."""

    def __init__(self, errors: list[FieldError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = errors


@dataclass(frozen=True)
class Manifest:
    """The valid contents of a manifest file."""

    pools: list[InferencePool]
    """At least one."""
    accelerators: Accelerators
    """The file's classes over the built-in ones. Every class that the pools name is here."""


def parse_pool(obj: Mapping[str, Any]) -> InferencePool:
    """Accepts what the API server accepts. Raises an InvalidResourceError otherwise.

    In the result, each role's `podTemplate` includes the pool's.
    """
    pool = _parse(InferencePool, obj)
    for rule in ENGINE_RULES:
        if not rule.holds(pool.spec):
            raise InvalidResourceError([FieldError(["spec"], rule.message, rule.fix)])
    return with_pool_template(pool)


def parse_accelerator(obj: Mapping[str, Any]) -> AcceleratorClass:
    return _parse(AcceleratorClass, obj)


def parse_manifest(data: bytes, file_name: str, check: PoolCheck | None = None) -> Manifest:
    """Raises a ManifestError with a line for each error, as `file:line: field: message; fix`."""
    manifest, documents = _read(data, file_name, check)
    if not manifest.pools:
        raise ManifestError(
            f"{file_name}: has no pool{_found_instead(documents)}; "
            f"expected apiVersion: {API_VERSION} and kind: {POOL_KIND}"
        )
    return manifest


def parse_classes(data: bytes, file_name: str) -> Accelerators:
    """The file's classes over the built-in ones. It needs no pool."""
    manifest, documents = _read(data, file_name, None)
    if not any(document.text("kind") == ACCELERATOR_KIND for document in documents):
        raise ManifestError(f"{file_name}: has no {ACCELERATOR_KIND}")
    return manifest.accelerators


def _read(data: bytes, file_name: str, check: PoolCheck | None) -> tuple[Manifest, list[YamlDocument]]:
    reader = _ManifestReader()
    try:
        documents = list(_unpack(read_documents(data)))
        manifest = reader.read([document for document in documents if _is_ours(document)], check)
    except DocumentError as error:
        place = f"{file_name}:{error.line}" if error.line else file_name
        raise ManifestError(f"{place}: {error}") from None
    if reader.errors:
        lines = (f"{file_name}:{line}: {text}" for line, text in reader.errors[:MAX_SHOWN])
        raise ManifestError("\n".join(lines))
    return manifest, documents


def _parse(kind: type[Resource], obj: Mapping[str, Any]) -> Resource:
    try:
        return kind.model_validate(dict(obj), by_name=False)
    except ValidationError as error:
        raise InvalidResourceError(field_errors(kind, error)) from None


class _ManifestReader:
    """Parses a file's resources and collects their errors, so that one run shows them all."""

    def __init__(self) -> None:
        self.errors: list[tuple[int, str]] = []

    def read(self, documents: list[YamlDocument], check: PoolCheck | None) -> Manifest:
        for document in documents:
            if document.text("apiVersion") != API_VERSION:
                self._report(document, FieldError(["apiVersion"], f"must be {API_VERSION}"))
            if document.text("kind") not in (POOL_KIND, ACCELERATOR_KIND):
                self._report(document, FieldError(["kind"], f"must be {POOL_KIND} or {ACCELERATOR_KIND}"))
        classes = self._read_all(parse_accelerator, ACCELERATOR_KIND, documents)
        accelerators = {**builtin_accelerators(), **{item.metadata.name: item for _, item in classes}}
        classes_are_known = not self.errors
        pools = self._read_all(parse_pool, POOL_KIND, documents)
        for document, pool in pools if classes_are_known else ():
            try:
                for role, spec in pool.spec.scalable().items():
                    find_accelerator(accelerators, spec.accelerator, ("spec", role))
                if check:
                    check(pool, accelerators)
            except FieldError as error:
                self._report(document, error)
        return Manifest([pool for _, pool in pools], accelerators)

    def _read_all(
        self, parse: Callable[[Mapping[str, Any]], Resource], kind_name: str, documents: list[YamlDocument]
    ) -> list[tuple[YamlDocument, Resource]]:
        found: dict[tuple[str | None, str], tuple[YamlDocument, Resource]] = {}
        for document in documents:
            if (document.text("apiVersion"), document.text("kind")) != (API_VERSION, kind_name):
                continue
            try:
                resource = parse(_without_cluster_state(document.value()))
            except InvalidResourceError as error:
                self._report(document, *error.errors)
                continue
            key = (resource.metadata.namespace, resource.metadata.name)
            if key in found:
                message = f"the {kind_name} on line {found[key][0].line()} has this name too; rename one"
                self._report(document, FieldError(["metadata", "name"], message))
            found[key] = (document, resource)
        return list(found.values())

    def _report(self, document: YamlDocument, *errors: FieldError) -> None:
        self.errors += sorted((document.line(error.path), str(error)) for error in errors)


def _unpack(documents: Iterable[YamlDocument]) -> Iterator[YamlDocument]:
    """`kubectl get -o yaml` puts several objects in a `List`."""
    for document in documents:
        kind = document.text("kind")
        if kind.endswith("List") or (not kind and document.items()):
            yield from _unpack(document.items())
        else:
            yield document


def _is_ours(document: YamlDocument) -> bool:
    """Whether the object is meant for Tercet, even if its apiVersion is misspelt or missing."""
    api_version = document.text("apiVersion").lower()
    ungrouped = "/" not in api_version and document.text("kind") in (POOL_KIND, ACCELERATOR_KIND)
    return api_version.startswith("tercet") or ungrouped


def _without_cluster_state(obj: dict[str, Any]) -> dict[str, Any]:
    """Removes what ties an exported object to the cluster that it came from."""
    obj.pop("status", None)
    if isinstance(obj.get("metadata"), dict):
        obj["metadata"] |= {"uid": None, "generation": None}
    return obj


def _found_instead(documents: list[YamlDocument]) -> str:
    kinds = (f"{it.text('apiVersion')} {it.text('kind')}".strip()[:80] for it in documents)
    shown = ", ".join([repr(kind) for kind in dict.fromkeys(kinds) if kind][:5])
    return f", only {shown}" if shown else ""
