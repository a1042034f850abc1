"""Tools for a template that knows none: listed in the system prompt, with calls and results as plain text."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tercet_gateway.text.template import Message

_INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>

To call tools, reply in exactly this form:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When you have what you need, or no tool helps, answer in plain words."""
_AFTER_RESULTS = "If that is enough, reply to me in plain words."
"""Without it SmolLM2-1.7B calls again. It echoes a result that is between tags."""


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], *, has_system: bool
) -> list[Message]:
    """Without `has_system`, the list goes into the user's first message."""
    plain: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"Tool result: {message['content'].rstrip()}" for message in group)
            plain.append({"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])})
        else:
            plain += map(_with_calls_as_text, group)
    if not tools:
        return plain
    listing, first = _INSTRUCTIONS.format(tools=_dumps(list(tools))), plain[0]
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{listing}"}, *plain[1:]]
    if first["role"] == "user" and not has_system:
        return [{**first, "content": f"{listing}\n\n{first['content']}"}, *plain[1:]]
    return [{"role": "system", "content": listing}, *plain]


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    markup = f"<tool_call>{_dumps([call['function'] for call in calls])}</tool_call>"
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, (message["content"], markup)))}


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
