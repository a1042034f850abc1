"""Page keys: a chained hash of the model, the tenant and every token up to the page's end."""

import hashlib
import struct
from collections.abc import Sequence

PAGE_TOKENS = 32
SHORT_KEY_BYTES = 8
"""The prefix of a key that a worker reports to gateways. A collision only makes routing worse."""

_PAGE = struct.Struct(f"<{PAGE_TOKENS}I")


def digest(*fields: bytes) -> bytes:
    """SHA-256 over the fields, each prefixed by its length so that their boundaries count."""
    state = hashlib.sha256()
    for field in fields:
        state.update(struct.pack("<Q", len(field)))
        state.update(field)
    return state.digest()


def model_fingerprint(
    config_sha256: bytes,
    weight_sha256s: Sequence[bytes],
    weights: str,
    wire: str = "lossless",
    layout: bytes = b"",
) -> bytes:
    """A hash that is equal for workers whose pages are interchangeable. Weight files are sorted by name.

    `layout` is `KvSpec.layout_id`. A worker that knows only dense layers hashes no such field, so its
    fingerprint never equals that of a worker with other layers.
    """
    fields = [b"tercet.v1.model", config_sha256, b"".join(weight_sha256s), weights.encode(), wire.encode()]
    return digest(*fields, layout) if layout else digest(*fields)


def root_key(fingerprint: bytes, tenant: str) -> bytes:
    """The parent of the first page's key."""
    return digest(b"tercet.v1.root", fingerprint, tenant.encode())


def page_keys(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The keys of the full pages in `tokens`, which follow the page (or root) whose key is `parent`."""
    keys = []
    for start in range(0, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        parent = hashlib.sha256(parent + _PAGE.pack(*tokens[start : start + PAGE_TOKENS])).digest()
        keys.append(parent)
    return keys
