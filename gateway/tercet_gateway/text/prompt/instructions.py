"""What the gateway adds to a prompt: tools for a template that knows none, and the answer's schema."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tercet_gateway.text.call_format import BUILT_IN, ID, KEY, NAME, ToolCallFormat
from tercet_gateway.text.conversation import INSTRUCTING_ROLES, ChatMessage, Messages, ToolCall

_INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>

To call tools, reply in exactly this form:
{example}
When you have what you need, or no tool helps, answer in plain words."""
_EXAMPLE = ToolCall("0", "tool_name", {"argument": "value"})
_AFTER_RESULTS = "If that is enough, reply to me in plain words."
"""Without this, SmolLM2-1.7B calls the tool again. Results have no tags, because it would echo those."""


def with_instructions(messages: Messages, text: str) -> list[ChatMessage]:
    """Appends text to the client's own instructions, so that their KV stays cached."""
    first = messages[0]
    if first.role in INSTRUCTING_ROLES:
        return [first.with_text(f"{first.text}\n\n{text}"), *messages[1:]]
    return [ChatMessage("system", (text,)), *messages]


def schema_instructions(schema: Mapping[str, Any], description: str) -> str:
    """A grammar alone gives the right shape, but tells the model nothing of what each field is for."""
    if schema == {"type": "object"}:
        request = "Give your answer as a JSON object."
    else:
        request = f"Give your answer as JSON that fits this schema:\n{_dumps(schema)}"
    return f"{request}\n{description}" if description else request


def with_tools_as_text(messages: Messages, tools: Sequence[Mapping[str, Any]]) -> list[ChatMessage]:
    """For the built-in format: lists the tools in the system prompt, and writes calls and results as text."""
    plain = with_results_as_text([with_calls_as_text(it, BUILT_IN) for it in messages])
    return with_tools_listed(plain, tools, BUILT_IN) if tools else plain


def with_tools_listed(
    messages: Messages, tools: Sequence[Mapping[str, Any]], call_format: ToolCallFormat
) -> list[ChatMessage]:
    example = _calls_text([_EXAMPLE], call_format)
    return with_instructions(messages, _INSTRUCTIONS.format(tools=_dumps(list(tools)), example=example))


def with_results_as_text(messages: Messages) -> list[ChatMessage]:
    plain: list[ChatMessage] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"Tool result: {message.text.rstrip()}" for message in group)
            plain.append(ChatMessage("user", (*results, _AFTER_RESULTS)))
        else:
            plain += group
    return plain


def with_calls_as_text(message: ChatMessage, call_format: ToolCallFormat) -> ChatMessage:
    if not message.tool_calls:
        return message
    parts = [message.text, _calls_text(message.tool_calls, call_format)]
    return replace(
        message, parts=tuple(filter(None, parts[:: -1 if call_format.text_after else 1])), tool_calls=()
    )


def _calls_text(calls: Sequence[ToolCall], call_format: ToolCallFormat) -> str:
    """The calls as the model writes them."""
    head = call_format.heads[0].replace(ID, "0")
    each = (
        call_format.before_name + it.name + head.replace(NAME, it.name) + _arguments_text(it, call_format)
        for it in calls
    )
    opening, separator = call_format.openings[0], "".join(call_format.separators[:1])
    return opening.replace(ID, "0") + separator.join(each) + call_format.closings[0]


def _arguments_text(call: ToolCall, call_format: ToolCallFormat) -> str:
    if not (tags := call_format.tags) or not isinstance(call.arguments, dict):
        return _dumps(call.arguments)
    members = []
    for key, value in call.arguments.items():
        form = tags.forms[0 if isinstance(value, str) else -1]
        as_python = call_format.notation == "python" and not isinstance(value, str)
        text = str(value) if form.is_raw or as_python else _dumps(value)
        members.append(key + form.after_key + text + form.after_value.replace(KEY, key))
    return tags.first + tags.between.join(members) if members else tags.empty


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
