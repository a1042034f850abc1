"""Splits a chat reply into reasoning, answer and tool calls, which it gives in that order, as it streams.

Text that may begin a marker is held back, as is the whitespace around one. So the result does not depend on
how the text is split into pieces, and no markup reaches the client.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tercet_gateway.text.call_format import ID, NAME, ToolCallFormat, trigger, with_name
from tercet_gateway.text.formats import BARE, OutputFormat, Section
from tercet_gateway.text.output.arguments import TaggedReader, read_json_object
from tercet_gateway.text.output.scanner import Read, Scanner

_JOINT = "\n\n"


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
    """Parses one reply. The `_read_*` methods follow the format from start to end, and wait for its text."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.passthrough = False
        """All further text is answer, so the caller may skip `feed`."""
        self.in_reasoning = output_format.reasoning == "begun"
        self.calls_started = False
        self.calls = 0
        self.in_call = False
        self.non_answer_characters = 0
        self._format, self._model = output_format, output_format.model
        self._scanner = Scanner()
        self._answer = self._reasoning = ""
        self._answer_joint = self._reasoning_joint = ""
        """Comes before any further text, once a section with some has closed."""
        self._has_answer = self._has_reasoning = False
        self._call_deltas: list[ToolCallDelta] = []
        self._holds_calls = bool(self._model.tool_calls and self._model.tool_calls.text_after)
        self._reply = self._read_reply()

    def feed(self, piece: str, last: bool = False) -> str:
        """Returns the text that is now known to be part of the answer."""
        if self.passthrough:
            return piece
        scanner = self._scanner
        scanner.held += piece
        scanner.last, before = last, len(scanner.held)
        next(self._reply, None)
        answer, self._answer = self._answer, ""
        self.non_answer_characters += before - len(scanner.held) - len(answer)
        return answer

    def take_delta(self) -> ParsedDelta | None:
        calls = [] if self._holds_calls and not self._scanner.last else self._call_deltas
        if not (self._reasoning or calls):
            return None
        parsed = ParsedDelta(self._reasoning, calls[:])
        self._reasoning = ""
        calls.clear()
        return parsed

    def _read_reply(self) -> Read[None]:
        form, model, scanner = self._format, self._model, self._scanner
        section, thoughts = form.start.within, model.thoughts if form.reasoning == "maybe" else ()
        if self.in_reasoning and not section:
            section = model.thoughts[0]
        trim = form.start.closed or (model.trims_start and not form.continues)
        closings = [it.closing for it in thoughts if model.lone_closing]
        if closings and (closing := (yield from scanner.peek(closings, after_whitespace=True))):
            scanner.skip(closing)
            thoughts, trim = (), True
        while True:
            if trim:
                yield from scanner.skip_whitespace()
            leads: Collection[str] = form.openings
            if section := section or (yield from self._read_opening(thoughts)):
                is_thought = section in model.thoughts
                closed = yield from (self._read_thought if is_thought else self._read_answer)(section)
                if closed is None:
                    return
                if closed:
                    thoughts = thoughts if model.header_end else ()
                    section, trim = None, True
                    self._answer_joint = _JOINT * self._has_answer
                    self._reasoning_joint = _JOINT * self._has_reasoning
                    continue
                leads = section.to_calls
            assert model.tool_calls
            return (yield from self._read_calls(model.tool_calls, leads))

    def _read_opening(self, thoughts: tuple[Section, ...]) -> Read[Section | None]:
        """The section that comes next, or None for calls."""
        form, model, scanner = self._format, self._model, self._scanner
        sections = {it.opening: it for it in (*model.preambles, *model.answers, *thoughts) if it.opening}
        triggers = [trigger(lead, sections) for lead in form.openings if form.tools]
        found = yield from scanner.peek([*sections, *triggers], after_whitespace=True)
        if found in sections:
            scanner.skip(found)
            return sections[found]
        if form.tools and (found is not None or form.calls == "only"):
            return None
        if scanner.is_cut(sections, len(scanner.held) - len(scanner.held.lstrip())):
            scanner.skip(scanner.held)
        if model.header_end and (yield from scanner.peek(["<", "to="], after_whitespace=True)):
            # A message for a recipient that does not exist is not for the user either.
            yield from scanner.text_until([model.header_end])
            scanner.skip(model.header_end)
            return model.thoughts[0]
        return model.bare or BARE

    def _read_thought(self, section: Section) -> Read[bool | None]:
        """True at its closing, False where calls begin, and None at the reply's end. So is `_read_answer`."""
        self.in_reasoning = True
        yield from self._scanner.skip_whitespace()
        leads = section.to_calls if self._format.tools else ()
        exits = [section.closing, *(it.partition(ID)[0] for it in leads)]
        marker = yield from self._scanner.until(exits, self._add_reasoning, trim=True)
        self.in_reasoning = marker is None
        return self._leave(section, marker)

    def _read_answer(self, section: Section) -> Read[bool | None]:
        scanner, form = self._scanner, self._format
        if form.calls == "only" and form.tools:
            return False
        exits = self._exits(section, may_call=True)
        if form.calls == "first" and exits and not (yield from scanner.peek(exits, after_whitespace=True)):
            exits = self._exits(section, may_call=False)
        if not exits and not self._model.trims_end:
            self._answer, scanner.held, self.passthrough = self._answer + scanner.held, "", True
            return None
        if form.has_schema and exits:
            return self._leave(section, (yield from self._read_json(exits)))
        marker = yield from scanner.until(exits, self._add_answer, trim=True)
        if marker is None and not self._model.trims_end:
            self._answer, scanner.held = self._answer + scanner.held, ""
        return self._leave(section, marker)

    def _read_json(self, exits: Collection[str]) -> Read[str | None]:
        """Reads up to a marker that is not within a string."""
        in_string = False
        while True:
            markers = ('"', '\\"', "\\\\") if in_string else ('"', "\n", *exits)
            marker = yield from self._scanner.until(markers, self._add_answer)
            if marker is None or marker in exits:
                return marker
            self._scanner.skip(marker)
            self._add_answer(marker.strip())  # The JSON is on one line, so a newline is the template's.
            in_string ^= marker == '"'

    def _exits(self, section: Section, *, may_call: bool) -> list[str]:
        closings = [section.closing] if section.closing else []
        leads = section.to_calls if may_call and self._format.tools else ()
        return [*closings, *(trigger(lead, closings) for lead in leads)]

    def _leave(self, section: Section, marker: str | None) -> bool | None:
        if marker == section.closing:
            self._scanner.skip(marker)
        return None if marker is None else marker == section.closing

    def _read_calls(self, calls: ToolCallFormat, leads: Collection[str]) -> Read[None]:
        scanner, followers = self._scanner, [*calls.separators, *calls.closings]
        self.calls_started = True
        yield from scanner.skip_whitespace()
        found = yield from scanner.take(leads)
        heads = {
            calls.before_name + name + head: name
            for name in self._format.tools
            for head in with_name(calls.heads, name)
        }
        while found is not None and (yield from self._read_call(calls, heads, followers)):
            self.in_call = False
            self._call_deltas[-1] = self._call_deltas[-1]._replace(complete=True)
            found = yield from scanner.take(followers)
            if found in calls.closings:
                if calls.text_after:
                    yield from scanner.skip_whitespace()
                    yield from scanner.until((), self._add_answer, trim=True)
                return

    def _read_call(self, calls: ToolCallFormat, heads: Mapping[str, str], followers: list[str]) -> Read[bool]:
        """Whether a whole call came. `heads` maps the text before the arguments to the tool's name."""
        scanner, tools = self._scanner, self._format.tools
        if calls.name_last and (yield from scanner.take(calls.name_last[:1])):
            self.in_call, parts = True, list[str]()
            tails = {calls.name_last[1].replace(NAME, name): name for name in tools}
            tail = (yield from read_json_object(scanner, parts.append)) and (yield from scanner.take(tails))
            if tail:
                self._start_call(tails[tail])
                self._add_arguments("".join(parts))
            return bool(tail)
        if not (head := (yield from scanner.take(heads))):
            return False
        self._start_call(heads[head])
        if not calls.tags:
            return (yield from read_json_object(scanner, self._add_arguments))
        reader = TaggedReader(scanner, calls.tags, calls.notation, self._add_arguments)
        return (yield from reader.read(tools[heads[head]], followers))

    def _start_call(self, name: str) -> None:
        self._call_deltas.append(ToolCallDelta(self.calls, name))
        self.calls += 1
        self.in_call = True

    def _add_reasoning(self, text: str) -> None:
        self._reasoning += self._reasoning_joint + text
        self._reasoning_joint, self._has_reasoning = "", True

    def _add_answer(self, text: str) -> None:
        self._answer += self._answer_joint + text
        self._answer_joint, self._has_answer = "", True

    def _add_arguments(self, text: str) -> None:
        deltas = self._call_deltas
        if deltas and not deltas[-1].name:
            text = deltas.pop().arguments + text
        if text:
            deltas.append(ToolCallDelta(self.calls - 1, "", text))
