"""Adapts a normalised conversation to what a model's chat template accepts, and renders it."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tercet_gateway.text.conversation import INSTRUCTING_ROLES, ChatMessage, Messages, ToolCall
from tercet_gateway.text.formats import BUILT_IN, END_THINK, ToolCallFormat, detect_call_format
from tercet_gateway.text.prompt.instructions import with_tools_as_text
from tercet_gateway.text.prompt.template import ChatTemplate, TemplateOptions
from tercet_gateway.text.tools import JsonSchema, ToolDefinition
from tercet_gateway.types.errors import RequestError

TemplateTools = Sequence[Mapping[str, Any]]

_PROBE = f"x{secrets.token_hex(8)}"
_USER, _ASSISTANT = ChatMessage("user", ("Hello",)), ChatMessage("assistant", ("Hello",))
_SYSTEM = ChatMessage("system", ("Hello",))
_CALL = ToolCall("a" * 9, _PROBE, {"a": 1})
_RESULT = ChatMessage("tool", ("1",), call_id=_CALL.id, name=_CALL.name)
_EXCHANGE = [_USER, ChatMessage("assistant", tool_calls=(_CALL,)), _RESULT]
_EMPTY_SCHEMA = JsonSchema({"type": "object", "properties": {}}, "")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class ChatRenderer:
    """A model's chat templates, with their restrictions, which it finds by rendering probe conversations."""

    def __init__(self, template: ChatTemplate, for_tools: ChatTemplate | None = None) -> None:
        """Some models have a second template, `for_tools`."""
        self._plain = template
        self._for_tools = for_tools or template
        self.call_format = _native_format(self._for_tools) or BUILT_IN
        self.has_reasoning = END_THINK in template.source
        self._template_words = frozenset(re.findall(r"\w+", f"{template.source} {self._for_tools.source}"))
        self._has_system = _accepts(template, _SYSTEM, _USER)
        self._loses_system = not _accepts(template, _SYSTEM, _USER, _ASSISTANT) or not (
            self.call_format is BUILT_IN or _accepts(self._for_tools, _SYSTEM, *_EXCHANGE)
        )
        self._user_first = not _accepts(template, _ASSISTANT, _USER)
        self._needs_user = not _accepts(template, _SYSTEM)
        text_with_call = replace(_ASSISTANT, tool_calls=(_CALL,))
        self._calls_stand_alone = not _accepts(self._for_tools, _USER, text_with_call, _RESULT)
        interrupted = [_USER, _USER] if self.call_format is BUILT_IN else [*_EXCHANGE, _USER]
        self._alternates = not _accepts(self._for_tools, *interrupted)

    def unused_variables(self, variables: Mapping[str, object]) -> list[str]:
        """The variables that the template never reads, except one that turns off reasoning that it lacks."""
        unused = [name for name in variables if name not in self._template_words]
        if variables.get("enable_thinking") is False and not self.has_reasoning:
            return [name for name in unused if name != "enable_thinking"]
        return unused

    def render(self, messages: Messages, tools: TemplateTools, options: TemplateOptions) -> str:
        if self._alternates:
            messages = list(_with_results_answered(messages))
        if self.call_format is BUILT_IN:
            messages, tools = with_tools_as_text(messages, tools), ()
        if self.call_format.short_ids:
            messages = list(map(_with_short_ids, messages))
        messages = [part for message in messages for part in self._with_calls_apart(message)]
        messages = self._with_accepted_opening(messages)
        if not tools:
            return self._plain.render(messages, (), options)
        try:
            return self._for_tools.render(messages, tools, options)
        except RequestError:
            return self._for_tools.render(messages, list(map(self._renderable_tool, tools)), options)

    def render_after_calls(
        self, turn: Messages, tools: TemplateTools, options: TemplateOptions, ends: Collection[str]
    ) -> str | None:
        """The text after the model's calls: the end of its turn, the results, and its next turn's start.

        `turn` is the message with the calls, then the results. Returns None if none of `ends` is rendered.
        """
        calls = tuple(call._replace(arguments={_PROBE: 0}) for call in turn[0].tool_calls)
        probe = ChatMessage("assistant", tool_calls=calls)
        _, marked, rest = self.render([_USER, probe, *turn[1:]], tools, options).rpartition(_PROBE)
        start = min((at for end in ends if (at := rest.find(end)) >= 0), default=None)
        # An end token that is far off belongs to a result's turn.
        limit = len(self.call_format.closing) + 40
        return rest[start:] if marked and start is not None and start < limit else None

    def _renderable_tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        """Moves a tool's schema into its description if the template fails on that schema."""
        if _try_render(self._for_tools, [_USER], [tool]) is not None:
            return tool
        function = tool["function"]
        schema = json.dumps(function["parameters"], ensure_ascii=False)
        description = f"{function['description']}\nIts arguments must fit this schema: {schema}"
        return ToolDefinition(function["name"], description, _EMPTY_SCHEMA).for_template()

    def _with_calls_apart(self, message: ChatMessage) -> Iterator[ChatMessage]:
        """Llama's and Mistral's templates show no text beside a call, and Llama's take one call at a time."""
        if message.tool_calls and message.text and self._calls_stand_alone:
            yield replace(message, tool_calls=())
            if self._alternates:
                yield ChatMessage("user")
            message = ChatMessage("assistant", tool_calls=message.tool_calls)
        if self.call_format.between is None and len(message.tool_calls) > 1:
            yield replace(message, tool_calls=message.tool_calls[:1])
            yield from (ChatMessage("assistant", tool_calls=(call,)) for call in message.tool_calls[1:])
        else:
            yield message

    def _with_accepted_opening(self, messages: Messages) -> list[ChatMessage]:
        """Adds an empty first user message, or moves instructions into one, if the template needs it."""
        system = [it for it in messages[:1] if it.role in INSTRUCTING_ROLES]
        rest = list(messages[len(system) :])
        if (self._user_first and rest[0].role != "user") if rest else self._needs_user:
            rest.insert(0, ChatMessage("user"))
        if not system or (self._has_system and not (self._loses_system and rest and rest[-1].role != "user")):
            return system + rest
        # Mistral's templates write instructions into the last user message, but only if nothing follows it.
        user_indices = [at for at, message in enumerate(rest) if message.role == "user"]
        if not user_indices:
            return [replace(system[0], role="user"), *rest]
        at = user_indices[-1 if self._has_system else 0]
        rest[at] = rest[at].with_text("\n\n".join(filter(None, (system[0].text, rest[at].text))))
        return rest


def _native_format(template: ChatTemplate) -> ToolCallFormat | None:
    described = ToolDefinition(_PROBE, f"{_PROBE}_text", _EMPTY_SCHEMA)
    text = _try_render(template, _EXCHANGE, [described.for_template()])
    return detect_call_format(text, _PROBE) if text and described.description in text else None


def _accepts(template: ChatTemplate, *messages: ChatMessage) -> bool:
    return _try_render(template, messages, ()) is not None


def _try_render(template: ChatTemplate, messages: Messages, tools: TemplateTools) -> str | None:
    try:
        return template.render(messages, tools)
    except RequestError:
        return None


def _with_short_ids(message: ChatMessage) -> ChatMessage:
    """Replaces each call id that is not nine letters and digits with a hash that is."""

    def short(name: str) -> str:
        return name if _SHORT_ID.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:9]

    calls = tuple(call._replace(id=short(call.id)) for call in message.tool_calls)
    call_id = None if message.call_id is None else short(message.call_id)
    return replace(message, tool_calls=calls, call_id=call_id)


def _with_results_answered(messages: Messages) -> Iterator[ChatMessage]:
    """Puts an empty reply between a result and a user message, which Mistral's templates require."""
    for at, message in enumerate(messages):
        if at and (messages[at - 1].role, message.role) == ("tool", "user"):
            yield ChatMessage("assistant")
        yield message
