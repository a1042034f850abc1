"""Models on a claim, `pvc://claim/path`. The operator mounts the claim, and they are read in place."""

import hashlib
import os
from pathlib import Path

from tercet_core.errors import ModelNotFoundError
from tercet_core.models.stores.snapshot import digest_of, is_model_file
from tercet_core.settings import sources

_WHOLE_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 32, 4096


def find_folder(source: str) -> Path:
    name, path = sources.split_url(source)
    root = sources.CLAIMS_FOLDER / name
    try:
        if not root.is_dir():
            raise ModelNotFoundError(
                f"{source} is on a claim, which only the pods of a pool that names it mount; "
                "outside a cluster, give the folder as source"
            )
        if not (sources.stays_inside(path or name) and (root / path).is_dir()):
            raise ModelNotFoundError(f"the claim {name} has no folder {path}")
        next((root / path).iterdir(), None)
    except OSError as error:
        raise _unreadable(source, error) from None
    return root / path


def model_files(folder: Path) -> list[str]:
    found = (it for pattern in ("*", "*/*") for it in folder.glob(pattern))
    names = (str(it.relative_to(folder)) for it in found)
    return sorted(name for name in names if is_model_file(name) and (folder / name).is_file())


def find_revision(source: str, folder: Path) -> str:
    """A digest that changes when a file does, without reading hundreds of gigabytes at each start."""
    try:
        return digest_of({name: _identity(folder / name) for name in model_files(folder)})
    except OSError as error:
        raise _unreadable(source, error) from None


def _identity(path: Path) -> str:
    """A large file is known by its size, its time and samples. A copy can keep the first two."""
    with path.open("rb") as file:
        if (stat := os.fstat(file.fileno())).st_size <= _WHOLE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(f"{stat.st_size} {stat.st_mtime_ns}".encode())
        for index in range(_SAMPLES):
            offset = (stat.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        return digest.hexdigest()


def _unreadable(source: str, error: OSError) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"cannot read {source} as user {os.getuid()}: {error.strerror} on {error.filename}; "
        "let that user or its group read the files"
    )
