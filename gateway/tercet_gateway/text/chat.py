"""A model's way of chatting: its templates, and how they take tools. Rendering a sample call shows that."""

import hashlib
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tercet_gateway.errors import RequestError
from tercet_gateway.text.calls import BUILT_IN, END_THINK, CallForm, Schema, Tool, form_in
from tercet_gateway.text.template import ChatTemplate, Message
from tercet_gateway.text.tool_prompt import with_tools_as_text

Tools = Sequence[Mapping[str, Any]]

_MARK = f"x{secrets.token_hex(8)}"
_ASK: Message = {"role": "user", "content": "Hello"}
_SYSTEM: Message = {"role": "system", "content": "Hello"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}
_EXCHANGE: list[Message] = [
    _ASK,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "1", "tool_call_id": _CALL["id"]},
]
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class Chat:
    def __init__(self, template: ChatTemplate, for_tools: ChatTemplate | None = None) -> None:
        """Some models have a second template, `for_tools`."""
        self._plain = template
        self._for_tools = for_tools or template
        self.form = _own_form(self._for_tools) or BUILT_IN
        self.thinks = END_THINK in template.source
        self._has_system = _renders(template, [_SYSTEM, _ASK], ()) is not None
        self._loses_system = self._has_system and not _renders(self._for_tools, [_SYSTEM, *_EXCHANGE], ())
        interrupted = [_ASK, _ASK] if self.form is BUILT_IN else [*_EXCHANGE, _ASK]
        self._alternates = _renders(self._for_tools, interrupted, ()) is None

    def render(self, messages: Sequence[Message], tools: Tools = (), thinking: bool | None = None) -> str:
        if not (tools or any(it["role"] == "tool" or it.get("tool_calls") for it in messages)):
            return self._plain.render(messages, (), thinking)
        if self._alternates:
            messages = list(_with_results_answered(messages))
        if self.form is BUILT_IN:
            plain = with_tools_as_text(messages, tools, has_system=self._has_system)
            return self._plain.render(plain, (), thinking)
        if "[TOOL_CALLS]" in self.form.openings:
            messages = list(map(_with_short_ids, messages))
        if self._loses_system and messages[-1]["role"] == "tool":
            messages = _system_in_last_question(messages)
        if self.form.between is None:
            messages = [part for message in messages for part in _one_call_each(message)]
        return (self._for_tools if tools else self._plain).render(messages, tools, thinking)

    def render_after_calls(
        self, turn: Sequence[Message], tools: Tools, thinking: bool | None, ends: Collection[str]
    ) -> str | None:
        """What follows the model's calls: the end of its turn, the results, and the start of its next.

        `turn` is the message with the calls, and the results. None: the template shows none of the `ends`.
        """
        calls = [
            {**call, "function": {**call["function"], "arguments": {_MARK: 0}}}
            for call in turn[0]["tool_calls"]
        ]
        stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        _, marked, rest = self.render([_ASK, stand_in, *turn[1:]], tools, thinking).rpartition(_MARK)
        start = min((at for end in ends if (at := rest.find(end)) >= 0), default=None)
        # An end that is far off belongs to a result's turn.
        return rest[start:] if marked and start is not None and start < len(self.form.closing) + 40 else None


def _own_form(template: ChatTemplate) -> CallForm | None:
    described = Tool(_MARK, f"{_MARK}_text", Schema({"type": "object", "properties": {}}, ""))
    text = _renders(template, _EXCHANGE, [described.for_template()])
    return form_in(text, _MARK) if text and described.description in text else None


def _renders(template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> str | None:
    try:
        return template.render(messages, tools)
    except RequestError:
        return None


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but nine letters and digits."""

    def short(name: str) -> str:
        return name if _SHORT_ID.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:9]

    changed = dict(message)
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [{**call, "id": short(call["id"])} for call in calls]
    if "tool_call_id" in message:
        changed["tool_call_id"] = short(message["tool_call_id"])
    return changed


def _with_results_answered(messages: Sequence[Message]) -> Iterator[Message]:
    """Coding agents add notes after results, where Mistral's templates refuse a message from the user."""
    for at, message in enumerate(messages):
        if at and (messages[at - 1]["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": ""}
        yield message


def _system_in_last_question(messages: Sequence[Message]) -> Sequence[Message]:
    """Mistral's templates write it there themselves, but only while that is the last message."""
    system, *rest = messages
    asked = [at for at, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] not in ("system", "developer") or not asked:
        return messages
    question = rest[asked[-1]]
    rest[asked[-1]] = {**question, "content": f"{system['content']}\n\n{question['content']}"}
    return rest


def _one_call_each(message: Message) -> Iterator[Message]:
    """Llama's templates take one call in a message, and nothing beside it."""
    calls = message.get("tool_calls", ())
    if message["content"] or not calls:
        yield {key: value for key, value in message.items() if key != "tool_calls"}
    for call in calls:
        yield {"role": message["role"], "content": "", "tool_calls": [call]}
