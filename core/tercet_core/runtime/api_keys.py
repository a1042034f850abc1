"""Parses API keys from a Secret or a folder, which has an entry for each tenant and one key on each line.

Gateways check requests against the keys, and the operator reports errors in them.
"""

import codecs
import hashlib
import hmac
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self

DEFAULT_TENANT = "default"


@dataclass(frozen=True, slots=True)
class ApiKeys:
    """A pool's API keys, held as digests."""

    digests: tuple[tuple[bytes, str], ...] = ()
    """Each valid key's SHA-256, and its tenant."""
    entries: frozenset[str] = frozenset()
    """The tenants that have an entry, even one with no valid key."""
    sharing: tuple[tuple[str, ...], ...] = ()
    """Each set of tenants that have a key in common. Such a key is not valid."""

    @classmethod
    def parse(cls, entries: Mapping[str, bytes]) -> Self:
        tenants = sorted(filter(is_tenant_entry, entries))
        owners: defaultdict[bytes, list[str]] = defaultdict(list)
        for tenant in tenants:
            for key in dict.fromkeys(_lines(entries[tenant])):
                owners[_digest(key)].append(tenant)
        return cls(
            tuple((digest, names[0]) for digest, names in owners.items() if len(names) == 1),
            frozenset(tenants),
            tuple(sorted({tuple(names) for names in owners.values() if len(names) > 1})),
        )

    @property
    def tenants(self) -> set[str]:
        return {tenant for _, tenant in self.digests}

    def includes(self, other: Self) -> bool:
        """Whether every valid key of `other` is valid here too, for the same tenant."""
        return set(other.digests) <= set(self.digests)

    def tenant(self, key: str) -> str | None:
        """The tenant that owns the key. It compares in constant time, so timing reveals nothing of a key."""
        offered = _digest(key)
        matches = [tenant for digest, tenant in self.digests if hmac.compare_digest(digest, offered)]
        return matches[0] if matches else None


def is_tenant_entry(entry: str) -> bool:
    """False for Kubernetes' own dotted files, and for an editor's backup, which may hold a revoked key."""
    return not entry.startswith(".") and not entry.endswith("~")


def shared_key_errors(keys: ApiKeys) -> list[str]:
    return [
        f"the tenants {' and '.join(names)} have the same API key, which is refused until only one has it"
        for names in keys.sharing
    ]


def unknown_tenant_errors(listed: Iterable[str], keys: ApiKeys | None, *, has_header: bool) -> list[str]:
    """An error for each name in `gateway.tenants` that no request can have. A header allows OWNER/NAME."""
    if keys is None and has_header:
        return []
    known = [DEFAULT_TENANT] if keys is None else sorted(keys.entries)
    errors: list[str] = []
    why = "has no entry among the API keys" if keys else "no request can have without keys or a header"
    for name in listed:
        if (owner := name.partition("/")[0] if has_header else name) not in known:
            # Finding a near name compares with every tenant, and nobody reads more than a few hints.
            near = get_close_matches(owner, known, n=1) if len(errors) < 4 else []
            hint = f"; did you mean {near[0]}?" if near else ""
            errors.append(f"gateway.tenants names {name}, which {why}{hint}")
    return errors


def _lines(data: bytes) -> list[str]:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    lines = map(str.strip, data.decode(encoding, "replace").splitlines())
    # Comments are dropped. Otherwise the holder of a commented-out key could get in by sending the `#` too.
    return [line for line in lines if line and not line.startswith("#")]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
