"""API keys: a folder with a file per tenant, and a key a line. That is how Kubernetes mounts a Secret."""

import codecs
import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from tercet_core.errors import TercetError

DEFAULT_TENANT = "default"


@dataclass(frozen=True, slots=True)
class Keys:
    digests: tuple[tuple[bytes, str], ...]
    """Each key's SHA-256, and its tenant."""

    @property
    def tenants(self) -> set[str]:
        return {tenant for _, tenant in self.digests}

    def tenant(self, key: str) -> str | None:
        """Compares with every key, in a time that does not depend on how much of one matches."""
        offered = _digest(key)
        matches = [tenant for digest, tenant in self.digests if hmac.compare_digest(digest, offered)]
        return matches[0] if matches else None


def read_keys(path: Path) -> Keys:
    """A file alone has the default tenant's."""
    try:
        files = _files_by_tenant(path) if path.is_dir() else {DEFAULT_TENANT: path}
        contents = {tenant: file.read_bytes() for tenant, file in files.items()}
    except OSError as error:
        raise TercetError(f"cannot read the API keys in {error.filename}: {error.strerror}") from None
    return Keys(tuple((_digest(key), tenant) for tenant, data in contents.items() for key in _lines(data)))


def _files_by_tenant(folder: Path) -> dict[str, Path]:
    """Kubernetes keeps its own entries under dotted names, and an editor's backup may hold a revoked key."""
    files = (
        it for it in sorted(folder.iterdir()) if not it.name.startswith(".") and not it.name.endswith("~")
    )
    return {file.name: file for file in files if file.is_file()}


def _lines(data: bytes) -> list[str]:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    lines = map(str.strip, data.decode(encoding, "replace").splitlines())
    # Otherwise the holder of a key that was commented out could send it with the mark, and get in.
    return [line for line in lines if line and not line.startswith("#")]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
