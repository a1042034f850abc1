"""What the gateway adds to a prompt: tools for a template that knows none, and the answer's schema."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tercet_gateway.text.conversation import INSTRUCTING_ROLES, ChatMessage, Messages

_INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>

To call tools, reply in exactly this form:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When you have what you need, or no tool helps, answer in plain words."""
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
    plain: list[ChatMessage] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"Tool result: {message.text.rstrip()}" for message in group)
            plain.append(ChatMessage("user", (*results, _AFTER_RESULTS)))
        else:
            plain += map(_with_calls_as_text, group)
    return with_instructions(plain, _INSTRUCTIONS.format(tools=_dumps(list(tools)))) if tools else plain


def _with_calls_as_text(message: ChatMessage) -> ChatMessage:
    if not message.tool_calls:
        return message
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    parts = filter(None, (message.text, f"<tool_call>{_dumps(calls)}</tool_call>"))
    return replace(message, parts=tuple(parts), tool_calls=())


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
