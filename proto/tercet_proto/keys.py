"""Page keys: a page is named by the model, the tenant and every token up to its end."""

import hashlib
import struct
from collections.abc import Sequence

PAGE_TOKENS = 32
SHORT_KEY_BYTES = 8
"""How much of a key a worker reports to gateways. A collision costs only a poor choice of worker."""

_PAGE = struct.Struct(f"<{PAGE_TOKENS}I")


def digest(*fields: bytes) -> bytes:
    """SHA-256 over fields that cannot run together, since each follows its length."""
    state = hashlib.sha256()
    for field in fields:
        state.update(struct.pack("<Q", len(field)))
        state.update(field)
    return state.digest()


def model_fingerprint(
    config_sha256: bytes, weight_sha256s: Sequence[bytes], weights: str, wire: str = "lossless"
) -> bytes:
    """Equal for workers whose pages are interchangeable. The weight files are in the order of their names."""
    return digest(
        b"tercet.v1.model", config_sha256, b"".join(weight_sha256s), weights.encode(), wire.encode()
    )


def root_key(fingerprint: bytes, tenant: str) -> bytes:
    """What the first page's key is chained to."""
    return digest(b"tercet.v1.root", fingerprint, tenant.encode())


def page_keys(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The keys of the full pages in `tokens`, which follow the page (or root) whose key is `parent`."""
    keys = []
    for start in range(0, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        parent = hashlib.sha256(parent + _PAGE.pack(*tokens[start : start + PAGE_TOKENS])).digest()
        keys.append(parent)
    return keys
