"""Finds a model's files in the layers of an OCI artifact.

| Form | A layer is |
| ORAS | A file, named by an annotation, or an archive of a folder |
| ModelPack | A file or an archive of it, named by an annotation |
| KServe's modelcar | An archive of changes to an image, in which the model is `/models` |
"""

import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.stores.snapshot import is_model_file
from tercet_core.models.stores.transfer import CHUNK_BYTES, open_in_place, require_room
from tercet_core.settings.sources import stays_inside

_MODELPACK_NAMES = ("org.cncf.model.filepath", "org.cnai.model.filepath")
_ORAS_NAME, _ORAS_FOLDER = "org.opencontainers.image.title", "io.deis.oras.content.unpack"
_IMAGE_FOLDER = "models"
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_CONFIGS = ("config.json", "adapter_config.json")


class Layer(NamedTuple):
    """One layer of a manifest."""

    digest: str
    size: int
    name: str | None
    """The one file that it holds. None for an archive whose files are known only once it is unpacked."""
    is_archive: bool
    within: str = ""
    """The only folder of the archive that matters."""

    @classmethod
    def parse(cls, source: str, entry: Mapping[str, Any]) -> Self:
        digest, size, notes = entry["digest"], int(entry["size"]), entry.get("annotations") or {}
        if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
            raise UnsupportedModelError(f"{source} has a layer whose digest is not a SHA-256")
        if name := next(filter(None, map(notes.get, _MODELPACK_NAMES)), None):
            return cls(digest, size, _checked(source, name), ".tar" in entry["mediaType"])
        if notes.get(_ORAS_FOLDER) == "true":
            return cls(digest, size, None, True)
        if name := notes.get(_ORAS_NAME):  # ORAS calls any file's layer a tar.
            return cls(digest, size, _checked(source, name), False)
        return cls(digest, size, None, True, _IMAGE_FOLDER)

    def location(self, cache: Path) -> Path:
        """Where the cache has its file, or its unpacked files."""
        return cache / ("layers" if self.is_archive else "blobs") / self.digest.removeprefix("sha256:")


def unpack(source: str, layer: Layer, archive: BinaryIO, folder: Path) -> None:
    """Writes only plain files that a model may need, so no link in an archive can lead out of `folder`."""
    try:
        with tarfile.open(fileobj=archive, mode="r:*") as members:
            for member in members:
                if member.isdir():
                    continue
                path = PurePosixPath(_checked(source, member.name.lstrip("/")))
                is_whiteout = path.name.startswith(_WHITEOUT)
                if not is_whiteout and not (path.is_relative_to(layer.within) and is_model_file(path.name)):
                    continue
                if not (is_whiteout or member.isfile()):
                    raise UnsupportedModelError(f"{str(path)[:200]!r} in {source} is a link; store the file")
                require_room(source, folder, member.size)
                with open_in_place(folder / path) as file:
                    if member.isfile() and (content := members.extractfile(member)):
                        shutil.copyfileobj(content, file, CHUNK_BYTES)
                        file.truncate()
                        os.fsync(file.fileno())
    except (tarfile.TarError, EOFError, zlib.error):
        raise UnsupportedModelError(
            f"the layer {layer.digest} of {source} is not a whole tar archive, plain or compressed by gzip"
        ) from None


def model_files(source: str, layers: Sequence[Layer], cache: Path) -> dict[str, tuple[Layer, Path]]:
    """Each file's layer and place in the cache. The archives without a name must have been unpacked."""
    files: dict[PurePosixPath, tuple[Layer, Path]] = {}
    for layer in layers:
        place = layer.location(cache)
        if layer.name:
            files[PurePosixPath(layer.name)] = layer, place / layer.name if layer.is_archive else place
            continue
        paths = [PurePosixPath(it.relative_to(place)) for it in place.rglob("*") if it.is_file()]
        whiteouts = [path for path in paths if path.name.startswith(_WHITEOUT)]
        for mark in whiteouts:
            gone = mark.parent if mark.name == _OPAQUE else mark.parent / mark.name.removeprefix(_WHITEOUT)
            files = {path: it for path, it in files.items() if not path.is_relative_to(gone)}
        files |= {path: (layer, place / path) for path in paths if path not in whiteouts}
    root = _model_folder(source, [path.parent for path in files if path.name in _CONFIGS])
    names = {str(path.relative_to(root)): it for path, it in files.items() if path.is_relative_to(root)}
    return {name: it for name, it in names.items() if is_model_file(name)}


def _model_folder(source: str, with_config: Sequence[PurePosixPath]) -> PurePosixPath:
    if not with_config:
        raise UnsupportedModelError(f"{source} has no config.json; an image must have the model in /models")
    depth = min(len(folder.parts) for folder in with_config)
    first, *others = sorted({folder for folder in with_config if len(folder.parts) == depth})
    if others:
        raise UnsupportedModelError(f"{source} holds several models: {str(first)!r} and {str(others[0])!r}")
    return first


def _checked(source: str, name: str) -> str:
    if not stays_inside(name):
        raise UnsupportedModelError(f"{source} names the file {name[:200]!r}, which is outside its folder")
    return name
