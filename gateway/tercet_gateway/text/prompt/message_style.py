"""Turns messages into the mappings that a chat template reads, in the shape that it wants."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tercet_gateway.text.conversation import ChatMessage, Messages, ToolCall

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")

ReasoningPlace = Literal["fields", "required field", "part", "block"]
IdStyle = Literal["given", "short", "counted"]


class MessageStyle(NamedTuple):
    """The shape in which one template takes messages. The defaults suit most."""

    typed_parts: bool = False
    """Content must be a list of parts, even if it is only text."""
    reasoning: ReasoningPlace = "fields"
    string_arguments: bool = False
    null_content: bool = False
    """A message with calls and no text has null content."""
    ids: IdStyle = "given"
    """Mistral's templates want nine letters and digits, and Kimi's `functions.NAME:NUMBER`."""
    empty_tools: bool = False
    """The template loops over the tools even if there are none."""
    knows_developer: bool = False

    def mappings(self, messages: Messages) -> list[dict[str, Any]]:
        return [self._mapping(it) for it in (messages if self.ids == "given" else self._with_ids(messages))]

    def _mapping(self, message: ChatMessage) -> dict[str, Any]:
        role = "system" if message.role == "developer" and not self.knows_developer else message.role
        calls = [
            {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": self._arguments(it)}}
            for it in message.tool_calls
        ]
        optional = {"name": message.name, "tool_call_id": message.call_id, "tool_calls": calls}
        if self.reasoning in ("fields", "required field"):
            optional |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
        mapping = {"role": role, "content": self._content(message)}
        if role == "assistant" and self.reasoning == "required field":
            mapping[_REASONING_KEYS[0]] = ""
        return mapping | {key: it for key, it in optional.items() if it}

    def _arguments(self, call: ToolCall) -> object:
        if self.string_arguments and not isinstance(call.arguments, str):
            return json.dumps(call.arguments, ensure_ascii=False)
        return call.arguments

    def _content(self, message: ChatMessage) -> object:
        content, text, reasoning = message.content, message.text, message.reasoning
        if message.role == "assistant" and self.reasoning == "block":
            blocks = (("thoughts", reasoning), ("response", text))
            return {"blocks": [{"type": kind, "text": it} for kind, it in blocks if it]}
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if reasoning and self.reasoning == "part":
            return [{"type": "thinking", "thinking": reasoning}, *(parts if text else ())]
        if self.null_content and message.tool_calls and not text:
            return None
        return parts if self.typed_parts else content

    def _with_ids(self, messages: Messages) -> Iterator[ChatMessage]:
        count, ids = 0, dict[str, list[str]]()
        for message in messages:
            calls = []
            for call in message.tool_calls:
                new = f"functions.{call.name}:{count}" if self.ids == "counted" else _short_id(call.id)
                ids.setdefault(call.id, []).append(new)
                calls.append(call._replace(id=new))
                count += 1
            call_id = message.call_id
            if call_id is not None:
                call_id = waiting.pop(0) if (waiting := ids.get(call_id)) else _short_id(call_id)
            yield replace(message, tool_calls=tuple(calls), call_id=call_id)


def _short_id(name: str) -> str:
    return name if _SHORT_ID.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:9]
