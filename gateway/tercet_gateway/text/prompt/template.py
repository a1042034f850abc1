"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercet_core.errors import UnsupportedModelError
from tercet_gateway.text.conversation import ChatMessage, Messages
from tercet_gateway.types.errors import invalid, quoted, unsupported

_PROBE = secrets.token_hex(8)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in where they look for a message's reasoning."""
_OWN_VARIABLES = frozenset(
    ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template")
)


class TemplateOptions(NamedTuple):
    """What a request asks of a chat template, apart from its messages and tools."""

    variables: Mapping[str, object] = {}
    continues: bool = False
    """The prompt ends within the last message, which is the assistant's."""


DEFAULT_OPTIONS = TemplateOptions()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def compile_template(source: str) -> jinja2.Template:
    """Raises a ValueError whose message reads as a sentence after the template's name."""
    try:
        return _ENVIRONMENT.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"has a mistake on line {error.lineno}: {error.message}") from None
    except (SyntaxError, RecursionError) as error:  # Jinja leaves some faults to Python's compiler.
        raise ValueError(f"cannot be compiled: {error.args[0]}") from None


class ChatTemplate:
    """One compiled Jinja chat template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], owner: str) -> None:
        try:
            self._template = compile_template(source)
        except ValueError as error:
            raise UnsupportedModelError(f"the chat template of {owner} {error}") from None
        self.source = source
        self._special_tokens = special_tokens
        self._reserved = {*_OWN_VARIABLES, *_ENVIRONMENT.globals, *special_tokens, "bos_token", "eos_token"}
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(
        self, messages: Messages, tools: Sequence[object] = (), options: TemplateOptions = DEFAULT_OPTIONS
    ) -> str:
        """The prompt for the assistant's next reply. Refuses messages that the template would drop."""
        for name in options.variables:
            if name in self._reserved:
                raise invalid(f"chat_template_kwargs cannot set {quoted(name)}", "chat_template_kwargs")
        variables = {
            **options.variables,
            **self._special_tokens,
            "tools": tools or None,
            "documents": None,
            "add_generation_prompt": not options.continues,
        }
        self._refuse_dropped(messages, variables)
        if not options.continues:
            return self._render(messages, variables)
        last = messages[-1].with_text(messages[-1].text + _PROBE)
        return self._render([*messages[:-1], last], variables).rpartition(_PROBE)[0]

    def _render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        try:
            return self._template.render({**variables, "messages": list(map(self._as_mapping, messages))})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise invalid(f"the model's chat template refuses these messages: {error}", "messages") from None

    def _as_mapping(self, message: ChatMessage) -> dict[str, object]:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        optional = {"name": message.name, "tool_call_id": message.call_id, "tool_calls": calls}
        optional |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
        return {"role": role, "content": message.content} | {key: it for key, it in optional.items() if it}

    def _refuse_dropped(self, messages: Messages, variables: Mapping[str, object]) -> None:
        """Templates may trim or rewrite text, so this renders placeholders and looks for those."""
        labels: dict[str, str] = {}

        def placeholder(param: str, what: str) -> str:
            labels[param] = what
            return f"{_PROBE}{param}{_PROBE}"

        probes = []
        for index, message in enumerate(messages):
            text = message.text and placeholder(f"messages[{index}].content", f"this {message.role} message")
            calls = tuple(
                call._replace(name=placeholder(f"messages[{index}].tool_calls", "tool calls"))
                for call in message.tool_calls
            )
            probes.append(replace(message, parts=(text,), tool_calls=calls))
        rendered = set(self._render(probes, variables).split(_PROBE))
        for param, what in labels.items():
            if param not in rendered:
                raise unsupported(f"the model's chat template would leave out {what}", param)
