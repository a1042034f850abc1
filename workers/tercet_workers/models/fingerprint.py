"""A model's fingerprint, from its files. Hashing weights is slow, so a digest is computed at most once."""

import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tercet_core.errors import ModelNotFoundError
from tercet_proto.keys import digest, model_fingerprint

_SHA256_NAME = re.compile("[0-9a-f]{64}")
_STABLE_SECONDS = 2.0
"""File times are coarse. A file changed more recently than this could change again without showing it."""


def fingerprint_files(
    config: Path, shards: Sequence[Path], weights: str, wire: str = "lossless", layout: bytes = b""
) -> bytes:
    try:
        digests = [_hub_digest(path) or _cached_digest(path) for path in shards]
        return model_fingerprint(_sha256(config), digests, weights, wire, layout)
    except OSError as error:
        raise ModelNotFoundError(f"cannot read {error.filename}: {error.strerror}") from None


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _hub_digest(path: Path) -> bytes | None:
    """The hub's cache links each large file to a blob named by its SHA-256."""
    blob = path.readlink() if path.is_symlink() else path
    is_blob = blob.parts[:-1] == ("..", "..", "blobs") and _SHA256_NAME.fullmatch(blob.name)
    return bytes.fromhex(blob.name) if is_blob else None


def _cached_digest(path: Path) -> bytes:
    """The cache key includes the change time, because a copy can keep a file's size and modification time."""
    from huggingface_hub import cached_assets_path  # Slow to import, and the hub's files do not need it.

    stat = path.stat()
    identity = (path.resolve(), stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    stable = time.time() - stat.st_ctime > _STABLE_SECONDS
    try:
        cache_file = cached_assets_path("tercet", subfolder="sha256") / digest(repr(identity).encode()).hex()
    except OSError:
        return _sha256(path)
    with suppress(OSError):
        if len(known := cache_file.read_bytes()) == hashlib.sha256().digest_size:
            return known
    computed = _sha256(path)
    if stable:
        with suppress(OSError):
            cache_file.write_bytes(computed)
    return computed
