"""Splits a chat reply, as it arrives in pieces, into its reasoning, its answer and its tool calls.

They come in that order. Text that may begin a marker is held back, as are the blanks around one. So the
result does not depend on the pieces, and no markup gets out.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tercet_gateway.text.formats import END_THINK, THINK, OutputFormat

_WHITESPACE = " \t\r\n"
_JSON_SIGNS = re.compile(r'\\.?|["{}]', re.DOTALL)


class ToolCallDelta(NamedTuple):
    number: int
    name: str = ""
    """In a call's first part only."""
    arguments: str = ""
    complete: bool = False


class ParsedDelta(NamedTuple):
    reasoning: str
    calls: list[ToolCallDelta]


class OutputParser:
    def __init__(self, output_format: OutputFormat) -> None:
        self.passive = False
        """From here on, all is answer."""
        self.thinking = output_format.reasoning == "begun"
        self.calling = False
        self.calls = 0
        self.within_call = False
        self.diverted = 0
        """How many characters have turned out not to be answer."""
        self._format = output_format
        self._openings = output_format.openings
        states = {"never": self._answer, "maybe": self._start, "begun": self._thought}
        self._state: Callable[[bool], bool] = states[output_format.reasoning]
        self._trim = self.thinking
        self._held = self._said = self._reasoning = self._lead = ""
        self._parts: list[ToolCallDelta] = []
        self._depth = 0
        self._quoted = False

    def feed(self, piece: str, last: bool = False) -> str:
        """The text that is now known to be answer."""
        self._held += piece
        before = len(self._held)
        while self._state(last):  # Each state says whether it has handed on to another.
            pass
        said, self._said = self._said, ""
        self.diverted += before - len(self._held) - len(said)
        return said

    def take_delta(self) -> ParsedDelta | None:
        if not (self._reasoning or self._parts):
            return None
        parsed = ParsedDelta(self._reasoning, self._parts)
        self._reasoning, self._parts = "", []
        return parsed

    def _start(self, last: bool) -> bool:
        text = self._held.lstrip(_WHITESPACE)
        if text.startswith(THINK):
            self._held, self._state = text[len(THINK) :], self._thought
            self.thinking = self._trim = True
        elif THINK.startswith(text) and not last:
            return False
        else:
            self._state = self._answer
        return True

    def _thought(self, last: bool) -> bool:
        self._trim_start()
        text, marker = self._take_until([END_THINK], last)
        self._reasoning += text.rstrip(_WHITESPACE) if last else text
        if marker:
            self.thinking, self._trim, self._state = False, True, self._answer
        return bool(marker)

    def _answer(self, last: bool) -> bool:
        self._trim_start()
        marker = None
        if not self._openings:
            self._said, self._held, self.passive = self._said + self._held, "", not self._trim
        elif self._format.calls == "anywhere":
            text, marker = self._take_until(self._openings, last)
            self._said += text
        else:
            text = self._held.lstrip(_WHITESPACE)
            if marker := next((it for it in self._openings if text.startswith(it)), None):
                self._held = text[len(marker) :]
            elif self._format.calls == "first" and (last or not _may_begin(text, self._openings)):
                self._openings = {}
                return True
        if marker:
            self.calling, self._lead, self._state = True, self._openings[marker], self._name
        return bool(marker)

    def _name(self, last: bool) -> bool:
        """After the last call it never finds one, and so swallows the closing."""
        call_format, start = self._format.call_format, len(self._lead)
        assert call_format
        if (
            not self._held.startswith(self._lead)
            or (end := self._held.find(call_format.after_name, start)) < 0
        ):
            return False
        self._parts.append(ToolCallDelta(self.calls, self._held[start:end]))
        self._held, self._lead = self._held[end + len(call_format.after_name) :], call_format.between or ""
        self.calls += 1
        self.within_call, self._state = True, self._arguments
        return True

    def _arguments(self, last: bool) -> bool:
        end = len(self._held)
        for sign in _JSON_SIGNS.finditer(self._held):
            if sign[0] == "\\":  # What it escapes has yet to come.
                end = end if last else sign.start()
            elif sign[0] == '"':
                self._quoted = not self._quoted
            elif sign[0] in "{}" and not self._quoted:
                self._depth += 1 if sign[0] == "{" else -1
                if not self._depth:
                    end, self.within_call, self._state = sign.end(), False, self._name
                    break
        text, self._held = self._held[:end], self._held[end:]
        if text:
            self._parts.append(ToolCallDelta(self.calls - 1, "", text, not self.within_call))
        return not self.within_call

    def _trim_start(self) -> None:
        if self._trim:
            self._held = self._held.lstrip(_WHITESPACE)
            self._trim = not self._held

    def _take_until(self, markers: Iterable[str], last: bool) -> tuple[str, str | None]:
        """The text that surely comes before any of the markers, and the marker if one has come."""
        held = self._held
        if found := [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at].rstrip(_WHITESPACE), marker
        tails = range(max(0, len(held) - max(map(len, markers))), len(held) + 1)
        text = (
            held
            if last
            else held[: next(at for at in tails if _may_begin(held[at:], markers))].rstrip(_WHITESPACE)
        )
        self._held = held[len(text) :]
        return text, None


def _may_begin(text: str, markers: Iterable[str]) -> bool:
    return any(marker.startswith(text) for marker in markers)
