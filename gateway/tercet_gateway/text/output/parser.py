"""Splits a chat reply into reasoning, answer and tool calls, which come in that order, as it streams.

Text that may begin a marker is held back, as is the whitespace around one. So the result does not depend on
how the text is split into pieces, and no markup reaches the client.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tercet_gateway.text.formats import END_THINK, THINK, OutputFormat

_WHITESPACE = " \t\r\n"
_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class ToolCallDelta(NamedTuple):
    """The next part of one tool call."""

    number: int
    name: str = ""
    """Set only in a call's first delta."""
    arguments: str = ""
    complete: bool = False


class ParsedDelta(NamedTuple):
    """New output other than answer text."""

    reasoning: str
    calls: list[ToolCallDelta]


class OutputParser:
    """A state machine over one reply. Each `_read_*` method is a state, and returns True if it moved on."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.passthrough = False
        """All further text is answer, so the caller may skip `feed`."""
        self.in_reasoning = output_format.reasoning == "begun"
        self.calls_started = False
        self.calls = 0
        self.in_call = False
        self.non_answer_characters = 0
        self._format = output_format
        self._openings = output_format.openings
        states = {"never": self._read_answer, "maybe": self._read_start, "begun": self._read_reasoning}
        self._state: Callable[[bool], bool] = states[output_format.reasoning]
        self._trim = self.in_reasoning
        self._held = self._answer = self._reasoning = self._lead = ""
        self._call_deltas: list[ToolCallDelta] = []
        self._depth = 0
        self._in_string = False

    def feed(self, piece: str, last: bool = False) -> str:
        """Returns the text that is now known to be part of the answer."""
        self._held += piece
        before = len(self._held)
        while self._state(last):
            pass
        answer, self._answer = self._answer, ""
        self.non_answer_characters += before - len(self._held) - len(answer)
        return answer

    def take_delta(self) -> ParsedDelta | None:
        if not (self._reasoning or self._call_deltas):
            return None
        parsed = ParsedDelta(self._reasoning, self._call_deltas)
        self._reasoning, self._call_deltas = "", []
        return parsed

    def _read_start(self, last: bool) -> bool:
        text = self._held.lstrip(_WHITESPACE)
        if text.startswith(THINK):
            self._held, self._state = text[len(THINK) :], self._read_reasoning
            self.in_reasoning = self._trim = True
        elif THINK.startswith(text) and not last:
            return False
        else:
            self._state = self._read_answer
        return True

    def _read_reasoning(self, last: bool) -> bool:
        self._trim_start()
        text, marker = self._take_until([END_THINK], last)
        self._reasoning += text.rstrip(_WHITESPACE) if last else text
        if marker:
            self.in_reasoning, self._trim, self._state = False, True, self._read_answer
        return bool(marker)

    def _read_answer(self, last: bool) -> bool:
        self._trim_start()
        marker = None
        if not self._openings:
            self._answer, self._held, self.passthrough = self._answer + self._held, "", not self._trim
        elif self._format.calls == "anywhere":
            text, marker = self._take_until(self._openings, last)
            self._answer += text
        else:
            text = self._held.lstrip(_WHITESPACE)
            if marker := next((it for it in self._openings if text.startswith(it)), None):
                self._held = text[len(marker) :]
            elif self._format.calls == "first" and (last or not _may_begin(text, self._openings)):
                self._openings = {}
                return True
        if marker:
            self.calls_started, self._lead, self._state = True, self._openings[marker], self._read_name
        return bool(marker)

    def _read_name(self, last: bool) -> bool:
        """After the last call no name comes, so the closing text stays held and is never sent."""
        call_format, start = self._format.call_format, len(self._lead)
        assert call_format
        end = self._held.find(call_format.after_name, start)
        if end < 0 or not self._held.startswith(self._lead):
            return False
        self._call_deltas.append(ToolCallDelta(self.calls, self._held[start:end]))
        self._held, self._lead = self._held[end + len(call_format.after_name) :], call_format.between or ""
        self.calls += 1
        self.in_call, self._state = True, self._read_arguments
        return True

    def _read_arguments(self, last: bool) -> bool:
        end = len(self._held)
        for match in _JSON_STRUCTURE.finditer(self._held):
            if match[0] == "\\":  # The escaped character has not come yet.
                end = end if last else match.start()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif match[0] in "{}" and not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    end, self.in_call, self._state = match.end(), False, self._read_name
                    break
        text, self._held = self._held[:end], self._held[end:]
        if text:
            self._call_deltas.append(ToolCallDelta(self.calls - 1, "", text, not self.in_call))
        return not self.in_call

    def _trim_start(self) -> None:
        if self._trim:
            self._held = self._held.lstrip(_WHITESPACE)
            self._trim = not self._held

    def _take_until(self, markers: Iterable[str], last: bool) -> tuple[str, str | None]:
        """Takes the text that is certain to come before any marker, and the marker if one has come."""
        held = self._held
        if found := [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at].rstrip(_WHITESPACE), marker
        tails = range(max(0, len(held) - max(map(len, markers))), len(held) + 1)
        safe = next(at for at in tails if _may_begin(held[at:], markers))
        text = held if last else held[:safe].rstrip(_WHITESPACE)
        self._held = held[len(text) :]
        return text, None


def _may_begin(text: str, markers: Iterable[str]) -> bool:
    return any(marker.startswith(text) for marker in markers)
