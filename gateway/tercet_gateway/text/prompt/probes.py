"""Small conversations with unique words in them. Where a template puts each word shows how it works."""

from collections.abc import Mapping
from typing import Any

from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.tools import JsonSchema, ToolDefinition

QUESTION, NEXT_QUESTION, INSTRUCTIONS = "Zqquestion", "Zqfollowup", "Zqinstructions"
REASONING, TEXT, RESULT, DESCRIPTION = "Zqreasoning", "Zqtext", "Zqresult", "Zqdescription"
NAMES, KEYS, VALUES = ("zqnamea", "zqnameb"), ("zqkeya", "zqkeyb"), ("Zqvaluea", "Zqvalueb")
IDS = ("Zqcallida", "Zqcallidb")
"""Nine characters each, which every template takes."""
ARGUMENTS: Mapping[str, object] = dict(zip(KEYS, VALUES, strict=True))

USER, NEXT_USER = ChatMessage("user", (QUESTION,)), ChatMessage("user", (NEXT_QUESTION,))
SYSTEM = ChatMessage("system", (INSTRUCTIONS,))


def tool(name: str, types: Mapping[str, str]) -> ToolDefinition:
    properties = {key: {"type": kind, "description": "A value"} for key, kind in types.items()}
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": []}
    return ToolDefinition(name, DESCRIPTION, JsonSchema(schema, ""))


TOOLS = [tool(name, dict.fromkeys(KEYS, "string")).for_template() for name in NAMES]


def reply(*arguments: Mapping[str, object], text: str = "", reasoning: str = "") -> ChatMessage:
    """The assistant's message, with a call for each of `arguments`."""
    calls = tuple(ToolCall(IDS[at], NAMES[at], dict(it)) for at, it in enumerate(arguments))
    return ChatMessage("assistant", (text,), reasoning, calls)


def exchange(message: ChatMessage) -> list[ChatMessage]:
    """The question, that reply, and then the results of its calls, or else another question."""
    results = [ChatMessage("tool", (RESULT,), call_id=it.id, name=it.name) for it in message.tool_calls]
    return [USER, message, *(results or [NEXT_USER])]
