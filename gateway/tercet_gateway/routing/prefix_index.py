"""The gateway's view of a worker's KV cache. A wrong entry costs time, but never changes an output."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from itertools import takewhile

from tercet_proto.keys import SHORT_KEY_BYTES

_DEFAULT_CAPACITY = 65_536
_HIT_ENDS = 1024


class PrefixIndex:
    """The keys of the KV pages that one worker is thought to cache.

    A page is reported if the worker has said that it has it, and predicted if this gateway has sent its
    prompt there. If a worker reports nothing, predictions stay until newer ones have filled `capacity`.
    """

    def __init__(self) -> None:
        self.capacity = _DEFAULT_CAPACITY
        self._reported: set[int] = set()
        self._predicted: OrderedDict[int, None] = OrderedDict()
        self._hit_ends: OrderedDict[int, None] = OrderedDict()
        """The last cached page of each recent prompt that was sent."""

    def __len__(self) -> int:
        return len(self._reported) + len(self._predicted)

    def reported(self, keys: Sequence[int]) -> int:
        """How many leading keys the worker has reported."""
        return _count_leading(keys, self._reported)

    def predicted(self, keys: Sequence[int]) -> int:
        """How many keys after the reported ones are predicted."""
        return _count_leading(keys[self.reported(keys) :], self._predicted)

    def likely(self, keys: Sequence[int]) -> int:
        """How many leading keys are reported or predicted."""
        reported = self.reported(keys)
        return reported + _count_leading(keys[reported:], self._predicted)

    def is_shared(self, keys: Sequence[int]) -> bool:
        """Whether another prompt's hit ended where this one's does, as at the end of a system prompt."""
        return (pages := self.likely(keys)) > 0 and keys[pages - 1] in self._hit_ends

    def report(self, added: bytes, removed: bytes) -> None:
        self._reported.update(unpack_keys(added))
        self._reported.difference_update(unpack_keys(removed))

    def report_union(self, added: bytes, removed: bytes, parts: Sequence["PrefixIndex"]) -> None:
        """For the index of several caches, after one of them reported. A key stays while any has it."""
        self._reported.update(unpack_keys(added))
        gone = set(unpack_keys(removed))
        for part in parts:
            gone -= gone & part._reported
        self._reported -= gone

    def clear_reports(self) -> None:
        self._reported.clear()

    def clear_predictions(self) -> None:
        self._predicted.clear()

    def predict(self, keys: Sequence[int]) -> None:
        if pages := self.likely(keys):
            self._hit_ends[keys[pages - 1]] = None
            self._hit_ends.move_to_end(keys[pages - 1])
            if len(self._hit_ends) > _HIT_ENDS:
                self._hit_ends.popitem(last=False)
        for key in reversed(keys):  # Caches evict a prompt's end first.
            self._predicted[key] = None
            self._predicted.move_to_end(key)
        while len(self._predicted) > self.capacity:
            self._predicted.popitem(last=False)

    def drop_predictions(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._predicted.pop(key, None)


def unpack_keys(short_keys: bytes) -> list[int]:
    return memoryview(short_keys)[: len(short_keys) - len(short_keys) % SHORT_KEY_BYTES].cast("Q").tolist()


def _count_leading(keys: Sequence[int], known: Container[int]) -> int:
    return len([*takewhile(known.__contains__, keys)])
