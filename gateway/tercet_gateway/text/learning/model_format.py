"""Learns a model's format from its chat templates, and trusts it only if it parses fresh renderings back."""

import json
from dataclasses import replace

from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.formats import THINK, ModelFormat, OutputFormat
from tercet_gateway.text.grammar.schema_reader import SchemaReader
from tercet_gateway.text.grammar.value_types import SchemaTypes
from tercet_gateway.text.learning import written
from tercet_gateway.text.learning.calls import with_calls
from tercet_gateway.text.learning.sections import learn_thought, prompted_thoughts, with_answer
from tercet_gateway.text.learning.turns import Turns, UnknownFormatError, Vocabulary, without_empty
from tercet_gateway.text.output.parser import OutputParser
from tercet_gateway.text.prompt import probes
from tercet_gateway.text.prompt.template import ChatTemplate
from tercet_gateway.types.errors import RequestError

_TYPES = {"query": "string", "year": "string", "limit": "integer", "filter": "object", "exact": "boolean"}
_TOOL = probes.tool("look_up", _TYPES)
_LAST_VALUE = "Zqfinal"
_FIRST = {"year": "2024", "limit": 3, "exact": False, "query": 'a\n"é" b'}
_SECOND = {"filter": {"tags": ["x", 1.5]}, "query": _LAST_VALUE}


def learn_format(plain: ChatTemplate, for_tools: ChatTemplate, vocabulary: Vocabulary) -> ModelFormat:
    """Never raises. A part that is unknown is left out, and the result says why."""
    if written.is_harmony(for_tools.source):
        two_calls = for_tools.probe(probes.exchange(probes.reply({}, probes.ARGUMENTS)), probes.TOOLS) or ""
        return written.harmony(vocabulary.added, parallel=probes.VALUES[0] in two_calls)
    chat = Turns(plain, vocabulary, ())
    takes_tools = for_tools.probe([probes.USER], probes.TOOLS) is not None
    turns = Turns(for_tools, vocabulary, probes.TOOLS) if takes_tools else chat
    found = _with_thoughts(turns)
    for each in dict.fromkeys((turns, chat)):
        found = with_answer(found, each)
    found = _with_checked_reasoning(written.with_stated_sections(found, plain.source), turns)
    try:
        found = _with_tool_calls(found, for_tools, turns)
        found = written.with_calls_ending_thoughts(found, vocabulary.added)
    except UnknownFormatError as error:
        found = replace(found, calls_problem=str(error))
    return replace(found, ends=tuple(dict.fromkeys((*turns.new_ends, *chat.new_ends))))


def _with_thoughts(turns: Turns) -> ModelFormat:
    try:
        shown = learn_thought(turns)
    except UnknownFormatError as error:
        return ModelFormat(answers=(), reasoning_problem=str(error))
    prompted = prompted_thoughts(turns)
    if shown:
        is_paired = shown.closing == f"{shown.opening[0]}/{shown.opening[1:]}"
        thoughts = (shown, *(prompted if is_paired else ()))
    else:
        thoughts = tuple(prompted)
    mentioned = THINK.closing in turns.template.source or THINK.closing in turns.vocabulary.added
    return ModelFormat(tuple(dict.fromkeys(thoughts)) or (THINK,), bool(thoughts) or mentioned, answers=())


def _with_checked_reasoning(found: ModelFormat, turns: Turns) -> ModelFormat:
    message = ChatMessage("assistant", ("An answer,\nin two lines.",), "First this.\n\nThen that.")
    text = turns.latest(message) or ""
    if found.reasoning_problem or message.reasoning not in text or message.text not in text:
        return found
    thought, text = found.thoughts[0], text[: text.index(message.text) + len(message.text)]
    parsed = _parse(found, text if thought.opening in text else thought.opening + text)
    if parsed[:2] == (message.reasoning, message.text):
        return found
    problem = "reasoning that the chat template renders does not parse back"
    return replace(found, thoughts=(THINK,), has_reasoning=False, reasoning_problem=problem)


def _with_tool_calls(found: ModelFormat, template: ChatTemplate, turns: Turns) -> ModelFormat:
    if not turns.tools:
        try:
            template.render([probes.USER], probes.TOOLS)
        except RequestError as error:
            raise UnknownFormatError(str(error).replace("these messages", "tools")) from None
    if template.shows_calls:
        found = written.with_unwrapped_calls(with_calls(found, turns))
        _check_calls(found, turns)
        return found
    if not template.lists_tools:
        return written.with_calls_in_text(found)
    prompt = template.probe([probes.USER], probes.TOOLS) or ""
    if stated := written.stated_calls(prompt, turns.vocabulary.added):
        return written.with_calls_in_text(found, stated)
    raise UnknownFormatError("the chat template lists tools, but does not show how the model calls one")


def _check_calls(found: ModelFormat, turns: Turns) -> None:
    assert found.tool_calls
    given = [_FIRST, _SECOND] if found.tool_calls.separators else [_FIRST | _SECOND]
    calls = tuple(ToolCall(f"Zqfresh0{at}", _TOOL.name, it) for at, it in enumerate(given))
    text = turns.written(ChatMessage("assistant", tool_calls=calls), _LAST_VALUE) or ""
    expected = [(it.name, json.dumps(it.arguments, sort_keys=True)) for it in calls]
    if _parse(found, without_empty(found.thoughts[0], text)) != ("", "", expected):
        raise UnknownFormatError("calls that the chat template renders do not parse back")


def _parse(found: ModelFormat, text: str) -> tuple[str, str, list[tuple[str, str]]]:
    tools = {_TOOL.name: SchemaTypes(SchemaReader(_TOOL.parameters.body, check_scalars=False).read())}
    parser = OutputParser(
        OutputFormat(model=found, calls="anywhere", tools=tools if found.tool_calls else {})
    )
    answer = parser.feed(text, last=True)
    reasoning, deltas = parser.take_delta() or ("", [])
    calls = [
        (name.name, json.dumps(ToolCall.from_json("", "", arguments.arguments).arguments, sort_keys=True))
        for name, arguments in zip(deltas[::2], deltas[1::2], strict=False)
    ]
    return reasoning, answer, calls
