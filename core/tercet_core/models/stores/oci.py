"""Models in OCI registries, `oci://registry/repository:tag`. A revision is the manifest's digest.

Tercet pulls them itself. Kubernetes' image volumes need a recent runtime and a feature gate, and would
keep a copy of the weights on every node, the gateways' too.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.stores.layers import Layer, model_files, unpack
from tercet_core.models.stores.snapshot import Snapshot, SourceCache, is_digest, matching
from tercet_core.models.stores.transfer import RemoteFile, download_files, format_bytes
from tercet_core.settings.process import ModelSettings
from tercet_core.settings.sources import scheme_of, split_url

if TYPE_CHECKING:
    from tercet_core.models.stores.registry import Repository

SMALL_ARCHIVE_BYTES = 2 * 10**9


class _Reference(NamedTuple):
    """What to pull."""

    host: str
    repository: str
    version: str
    """A digest, or else a tag."""

    @property
    def cache(self) -> SourceCache:
        return SourceCache(f"oci://{self.host}/{self.repository}")


def cached(model: ModelSettings) -> Snapshot | None:
    reference = _reference(model)
    return reference.cache.find(reference.version)


def download(model: ModelSettings, patterns: Sequence[str], *, progress: bool = False) -> Snapshot:
    """Downloads the matching files that the cache lacks, and every archive that does not name its file."""
    reference, source = _reference(model), model.source
    cache = reference.cache

    def fetch(layers: Iterable[Layer], *, progress: bool) -> None:
        files = (
            RemoteFile(
                layer.name or layer.digest,
                layer.location(cache.folder),
                layer.size,
                partial(repository.read_blob, layer.digest),
                layer.digest.removeprefix("sha256:"),
                partial(unpack, source, layer) if layer.is_archive else None,
            )
            for layer in layers
        )
        download_files(source, files, cache.folder, progress=progress)

    with closing(_open(source, reference)) as repository, cache.storing(source):
        revision, layers = _read_manifest(source, repository, reference.version)
        fetch((layer for layer in layers if not layer.name), progress=progress)
        files = model_files(source, layers, cache.folder)
        wanted = {name: files[name] for name in matching(files, patterns)}
        fetch((layer for layer, _ in wanted.values()), progress=progress)
        for name, (layer, path) in wanted.items():
            if not path.is_file():
                raise UnsupportedModelError(f"the layer {layer.digest} of {source} lacks its file {name!r}")
        return cache.record(revision, files.keys(), {name: path for name, (_, path) in wanted.items()})


def refuse_large_archives(model: ModelSettings, fix: str) -> None:
    """For a process that wants no weights. It could reach the config only by downloading them all."""
    if scheme_of(model.source) != "oci" or cached(model):
        return
    reference = _reference(model)
    with closing(_open(model.source, reference)) as repository:
        _, layers = _read_manifest(model.source, repository, reference.version)
    archives = (it for it in layers if not (it.name or it.location(reference.cache.folder).exists()))
    if (size := sum(layer.size for layer in archives)) > SMALL_ARCHIVE_BYTES:
        raise ModelNotFoundError(
            f"{model.source} keeps its config among {format_bytes(size)} of archives, which must be "
            f"downloaded whole; {fix}"
        )


def _reference(model: ModelSettings) -> _Reference:
    host, path = split_url(model.source)
    tagged, _, digest = path.partition("@")
    repository, _, tag = tagged.partition(":")
    pinned = model.revision if is_digest(model.revision) and ":" in (model.revision or "") else None
    if pinned and digest not in ("", pinned):
        raise ModelNotFoundError(f"{model.source} and its revision name two digests; remove one")
    return _Reference(host, repository, pinned or digest or tag or "latest")


def _open(source: str, reference: _Reference) -> "Repository":
    from tercet_core.models.stores.registry import Repository  # Its HTTP client is slow to import.

    return Repository(source, reference.host, reference.repository)


def _read_manifest(source: str, repository: "Repository", version: str) -> tuple[str, list[Layer]]:
    try:
        revision, manifest = repository.manifest(version)
        if "manifests" in manifest:
            # Every pod must take the same entry, whatever its own CPU. An attestation's system is unknown.
            entries = (it for it in manifest["manifests"] if it.get("platform", {}).get("os") != "unknown")
            _, manifest = repository.manifest(next(entries)["digest"])
        return revision, [Layer.parse(source, entry) for entry in manifest["layers"]]
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError):
        raise UnsupportedModelError(f"the registry gave no OCI manifest with layers for {source}") from None
