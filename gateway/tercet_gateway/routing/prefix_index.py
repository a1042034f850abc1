"""Which KV pages a worker is thought to hold. A mistake costs time, and never changes an answer."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import takewhile

from tercet_proto.keys import SHORT_KEY_BYTES, page_keys, root_key

_EXPECTED_PAGES = 65_536


class PromptKeys:
    """The short keys of the pages that a sequence could find in a cache, hashed when first wanted."""

    def __init__(self, tenant: str, tokens: Sequence[int]) -> None:
        self.length = len(tokens)
        self._tenant = tenant
        self._tokens = tokens[:-1]  # Decode computes the last position itself.
        self._keys: dict[bytes, Sequence[int]] = {}

    def of(self, fingerprint: bytes) -> Sequence[int]:
        if fingerprint not in self._keys:
            keys = page_keys(root_key(fingerprint, self._tenant), self._tokens)
            self._keys[fingerprint] = _numbers(b"".join(key[:SHORT_KEY_BYTES] for key in keys))
        return self._keys[fingerprint]


class PrefixIndex:
    """Pages are held if the worker has said so, and expected if this gateway has sent their prompt there.

    vLLM says nothing, so its pages stay expected until more recent ones have filled its `capacity`.
    """

    def __init__(self) -> None:
        self.capacity = _EXPECTED_PAGES
        self._held: set[int] = set()
        self._expected: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._held) + len(self._expected)

    def held(self, keys: Sequence[int]) -> int:
        """How many of the leading keys."""
        return _leading(self._held.__contains__, keys)

    def likely(self, keys: Sequence[int]) -> int:
        held = self.held(keys)
        return held + _leading(self._expected.__contains__, keys[held:])

    def report(self, added: bytes, removed: bytes) -> None:
        self._held.update(_numbers(added))
        self._held.difference_update(_numbers(removed))

    def expect(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # A prompt's end is forgotten first, as caches do it.
            self._expected[key] = None
            self._expected.move_to_end(key)
        while len(self._expected) > self.capacity:
            self._expected.popitem(last=False)

    def settle(self, keys: Sequence[int]) -> None:
        """From now on, only the worker's word counts for these."""
        for key in keys:
            self._expected.pop(key, None)


def _leading(known: Callable[[int], bool], keys: Sequence[int]) -> int:
    return len([*takewhile(known, keys)])


def _numbers(short_keys: bytes) -> list[int]:
    return memoryview(short_keys)[: len(short_keys) - len(short_keys) % SHORT_KEY_BYTES].cast("Q").tolist()
