"""Collects a call's output, without I/O."""

import codecs

STDOUT, STDERR = 0, 1


class OutputBuffer:
    """Standard output and standard error, up to one limit for both."""

    def __init__(self, maximum: int) -> None:
        self._room = maximum
        self._kept = (bytearray(), bytearray())
        self.overflowed = False

    def add(self, stream: int, data: bytes) -> None:
        self._kept[stream].extend(data[: self._room])
        self.overflowed |= len(data) > self._room
        self._room = max(0, self._room - len(data))

    def text(self, stream: int) -> str:
        """A character that the limit cut in two is left out."""
        return codecs.utf_8_decode(self._kept[stream], "replace", not self.overflowed)[0]

    def ends_in_memory_error(self) -> bool:
        """Whether the code died of a MemoryError, as it does when one allocation is over the limit."""
        last_line = self._kept[STDERR].rstrip().rpartition(b"\n")[2]
        return last_line.partition(b":")[0].endswith(b"MemoryError")
