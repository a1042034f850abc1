"""Reads text that arrives in pieces. Each read is a generator, which yields whenever it needs more text.

A read decides only once no further text could change its result. So results do not depend on the pieces.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeVar

from tercet_gateway.text.call_format import ID, ID_PATTERN
from tercet_gateway.text.formats import WHITESPACE

_T = TypeVar("_T")
Read = Generator[None, None, _T]
Sink = Callable[[str], object]

_ID = re.compile(ID_PATTERN)
_NO_MATCH, _UNDECIDED = -1, -2
_SURE_START = 7
"""A reply that ends with this many characters of a marker was cut short within it. Fewer may be prose."""


class Scanner:
    """The text that has come and has not been read."""

    def __init__(self, held: str = "", last: bool = False) -> None:
        self.held = held
        self.last = last
        """No more will come."""

    def skip(self, text: str) -> None:
        self.held = self.held[len(text) :]

    def is_cut(self, markers: Collection[str], start: int = 0, least: int = _SURE_START) -> bool:
        """Whether the text ends within a marker that begins at `start`."""
        size = len(self.held) - start
        return (
            self.last
            and size >= least
            and any(size < len(it) and it.startswith(self.held[start:]) for it in markers)
        )

    def skip_whitespace(self) -> Read[None]:
        while True:
            self.held = self.held.lstrip(WHITESPACE)
            if self.held or self.last:
                return
            yield

    def peek(self, options: Collection[str], *, after_whitespace: bool = False) -> Read[str | None]:
        """The longest option that comes next. Whitespace before it is dropped only if there is one."""
        while True:
            text = self.held.lstrip(WHITESPACE) if after_whitespace else self.held
            option, length = self._longest(options, text, 0)
            if length != _UNDECIDED:
                self.held = self.held if option is None else text
                return option
            yield

    def take(self, options: Collection[str]) -> Read[str | None]:
        """Reads the longest option that comes next."""
        option = yield from self.peek(options)
        if option is not None:
            self.held = self.held[self._match(option, self.held, 0) :]
        return option

    def take_run(self, characters: re.Pattern[str]) -> Read[str]:
        """Reads as much as fits a pattern of the form `[...]*`."""
        while True:
            match = characters.match(self.held)
            assert match
            if match.end() < len(self.held) or self.last:
                self.skip(match[0])
                return match[0]
            yield

    def until(
        self, markers: Collection[str], sink: Sink, *, trim: bool = False, is_due: bool = False
    ) -> Read[str | None]:
        """Gives `sink` the text before the first marker, which stays unread. None if the text ends first.

        With `trim`, whitespace right before the marker is dropped. At the end of the text, it stays held.
        A marker that was cut short is dropped. If one `is_due`, even its first character is taken for that.
        """
        initials = _any_character(frozenset(marker[0] for marker in markers))
        while True:
            held, marker = self.held, None
            end = len(held)
            for candidate in initials.finditer(held):
                marker, length = self._longest(markers, held, candidate.start())
                if length != _NO_MATCH:
                    end = candidate.start()
                    break
                if self.is_cut(markers, candidate.start(), 1 if is_due else _SURE_START):
                    held = held[: candidate.start()]
                    break
            if text := held[:end].rstrip(WHITESPACE) if trim else held[:end]:
                sink(text)
            self.held = held[len(text) if marker is None else end :]
            if marker is not None or self.last:
                return marker
            yield

    def text_until(self, markers: Collection[str]) -> Read[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker

    def _longest(self, options: Collection[str], text: str, start: int) -> tuple[str | None, int]:
        best, most = None, _NO_MATCH
        for option in options:
            length = self._match(option, text, start)
            if length == _UNDECIDED:
                return None, _UNDECIDED
            if length > most:
                best, most = option, length
        return best, most

    def _match(self, option: str, text: str, start: int) -> int:
        at, short = start, _NO_MATCH if self.last else _UNDECIDED
        for number, part in enumerate(option.split(ID)):
            if number:
                found = _ID.match(text, at)
                if not found:
                    return short if at == len(text) else _NO_MATCH
                at = found.end()
            if not text.startswith(part, at):
                return short if len(text) - at < len(part) and part.startswith(text[at:]) else _NO_MATCH
            at += len(part)
        return at - start


@lru_cache(256)
def _any_character(characters: frozenset[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, characters)) or "(?!)")
