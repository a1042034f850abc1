"""Learns the text around a model's tool calls, and how a reply gets to them from reasoning or text."""

import json
import re
from dataclasses import replace

from tercet_gateway.text.call_format import ID, NAME, TAG, Notation, ToolCallFormat
from tercet_gateway.text.formats import ModelFormat, Section
from tercet_gateway.text.learning.arguments import learn_tags
from tercet_gateway.text.learning.turns import Turns, UnknownFormatError, gap, without_empty
from tercet_gateway.text.prompt.probes import ARGUMENTS, IDS, KEYS, NAMES, REASONING, TEXT, VALUES, reply

_SECOND = {KEYS[0]: VALUES[0], KEYS[1]: "Zqlastvalue"}
_NUMBER = re.compile(rf"({TAG.pattern})|\b\d+\b")
_ID_MEMBER = re.compile(f', "\\w+": "{ID}"')
_TAGGED_ID = re.compile(f"(?:{TAG.pattern}){ID}(?={TAG.pattern})")
_PYTHON_TAG = "<|python_tag|>"


def with_calls(found: ModelFormat, turns: Turns) -> ModelFormat:
    """Raises UnknownFormatError."""
    thought = found.thoughts[0]
    two = turns.written(reply(ARGUMENTS, _SECOND), _SECOND[KEYS[1]])
    start, named, call = (turns.written(reply(ARGUMENTS), VALUES[1]) or "").partition(NAMES[0])
    if not named or VALUES[0] not in call:
        raise UnknownFormatError("the chat template does not show a call's name and then its arguments")
    if turns.has_end(start + call):
        raise UnknownFormatError("the chat template puts a token that stops the model within a call")
    start = without_empty(thought, start)
    opening = _with_slots(start).lstrip()
    if found.bare and opening[:1] in ("", ID):
        raise UnknownFormatError("the chat template does not mark the start of a call")
    calls = [call]
    if two and not turns.has_end(two) and (first := gap(two, NAMES[0], NAMES[1])) is not None:
        calls += [first, two.partition(NAMES[1])[2].replace(_SECOND[KEYS[1]], VALUES[1])]
    calls = list(map(_with_slots, calls))
    if parts := _around_json(calls[0]):
        ends = [(_around_json(it) or parts)[2] for it in calls]
        escapes = parts[1] == "json" and "\\u00e9" in (turns.earlier(reply({KEYS[0]: "é"})) or "")
        call_format = ToolCallFormat(
            "json", (), (parts[0],), (), (), notation="ascii" if escapes else parts[1]
        )
    else:
        call_format, ends = learn_tags(turns, calls, _with_slots)
    separators, closings = ends[1:2], [it.rstrip() for it in (*ends[2:], ends[0])]
    if any(NAME in it for it in ends):
        raise UnknownFormatError("the chat template repeats a call's name after its arguments")
    # Templates show the ids that clients gave, and models often write none.
    call_format = replace(
        call_format,
        openings=(opening, *_with_python_tag(turns, opening)),
        heads=_unique([*call_format.heads, *(_TAGGED_ID.sub("", it) for it in call_format.heads)]),
        separators=_unique([*(_ID_MEMBER.sub("", it) for it in separators), *separators]),
        closings=_unique(
            [*(_ID_MEMBER.sub("", it) for it in closings), *closings, *(it for it in ends[:1] if it.strip())]
        ),
    )
    found = replace(found, tool_calls=call_format, has_gap=found.has_gap or start[:1].isspace())
    found = _with_calls_from_text(found, call_format, turns, start.removesuffix(start.lstrip()))
    return _with_calls_from_reasoning(found, turns)


def _with_slots(text: str) -> str:
    text = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))
    return _NUMBER.sub(lambda it: it[1] or ID, text)


def _around_json(call: str) -> tuple[str, Notation, str] | None:
    """The text before the arguments, their spacing and the text after them, if they are a JSON object."""
    start = call.rfind("{", 0, call.find(KEYS[0]))
    try:
        value, end = json.JSONDecoder().raw_decode(call, max(start, 0))
    except ValueError:
        return None
    text = call[start:end]
    notation: Notation = "flexible" if "\n" in text else "json" if " " in text else "compact"
    return (call[:start], notation, call[end:]) if value == ARGUMENTS else None


def _with_python_tag(turns: Turns, opening: str) -> list[str]:
    """Llama's calls are bare JSON in its template, but it often writes this token first."""
    return (
        [_PYTHON_TAG + opening] if opening.startswith("{") and _PYTHON_TAG in turns.vocabulary.added else []
    )


def _with_calls_from_text(found: ModelFormat, calls: ToolCallFormat, turns: Turns, blank: str) -> ModelFormat:
    """`blank` is the whitespace that the template has before the calls' opening."""
    thought, answer, opening = found.thoughts[0], found.answers[0], calls.openings[0]
    turn = turns.written(reply(ARGUMENTS, text=TEXT), VALUES[1]) or ""
    start, lead = gap(turn, "", TEXT), _with_slots(gap(turn, TEXT, NAMES[0]) or "").lstrip()
    if gap(turn, VALUES[1], TEXT) is not None:
        found = replace(found, tool_calls=replace(calls, text_after=True))
    start = without_empty(thought, start or "").lstrip() if (start or "").strip() != thought.opening else None
    if lead and start and start != answer.opening and lead.endswith(opening):
        return replace(found, preambles=(Section(start, lead.removesuffix(opening).strip()),))
    shown = [lead] if lead.partition(ID)[0] and start == answer.opening else []

    def leads(section: Section) -> tuple[str, ...]:
        """Models write text before a call even where their templates do not show it."""
        if not section.opening:
            is_marked = not opening.startswith(("{", "[")) or TAG.match(opening)
            return _unique([*(shown if section == answer else ()), *([opening] if is_marked else ())])
        if shown and section == answer:
            return tuple(shown)
        joint = thought.closing if thought.closing.startswith(section.closing) else section.closing
        return (joint + blank + opening,)

    return replace(found, answers=tuple(it._replace(to_calls=leads(it)) for it in found.answers))


def _with_calls_from_reasoning(found: ModelFormat, turns: Turns) -> ModelFormat:
    """Some templates show calls in the middle of reasoning, which goes on after their results."""
    thought, *others = found.thoughts
    lead = gap(turns.earlier(reply(ARGUMENTS, reasoning=REASONING)), REASONING, NAMES[0])
    if lead and TAG.match(lead.lstrip()) and thought.closing not in lead:
        thought = thought._replace(to_calls=(_with_slots(lead).lstrip(),))
        return replace(found, thoughts=(thought, *others), resumes_thought=True)
    return found


def _unique(texts: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
