"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import pydantic_core
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercet_core.errors import UnsupportedModelError
from tercet_gateway.errors import invalid, unsupported

Message = Mapping[str, Any]
"""As templates expect it: `role`, and `content` as a string.

It may have `name`, `reasoning_content`, `tool_call_id`, and `tool_calls` whose arguments are parsed.
"""

_PROBE = secrets.token_hex(8)


def call_message(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    """An entry of `tool_calls`. Arguments that were cut short stay a string."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False)
    except ValueError:
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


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
    """Raises a ValueError whose message goes on from the template's name."""
    try:
        return _ENVIRONMENT.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"has a mistake on line {error.lineno}: {error.message}") from None
    except (SyntaxError, RecursionError) as error:  # Jinja leaves some faults to Python's compiler.
        raise ValueError(f"cannot be compiled: {error.args[0]}") from None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], owner: str) -> None:
        try:
            self._template = compile_template(source)
        except ValueError as error:
            raise UnsupportedModelError(f"the chat template of {owner} {error}") from None
        self.source = source
        self._special_tokens = special_tokens
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(
        self, messages: Sequence[Message], tools: Sequence[object] = (), thinking: bool | None = None
    ) -> str:
        """The prompt for the assistant's next turn. What the template would leave out is refused."""
        if not self._knows_developer:
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        options = {"tools": tools or None} | ({} if thinking is None else {"enable_thinking": thinking})
        self._refuse_dropped(messages, options)
        return self._render(messages, options)

    def _render(self, messages: Sequence[Message], options: Mapping[str, object]) -> str:
        try:
            return self._template.render(
                messages=messages,
                documents=None,
                add_generation_prompt=True,
                **options,
                **self._special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise invalid(f"the model's chat template refuses these messages: {error}", "messages") from None

    def _refuse_dropped(self, messages: Sequence[Message], options: Mapping[str, object]) -> None:
        """Templates may trim or rewrite text, so this renders stand-ins and looks for those."""
        labels: dict[str, str] = {}

        def stand_in(param: str, what: str) -> str:
            labels[param] = what
            return f"{_PROBE}{param}{_PROBE}"

        probes = []
        for index, message in enumerate(messages):
            probe = dict(message)
            if message["content"]:
                probe["content"] = stand_in(f"messages[{index}].content", f"this {message['role']} message")
            if calls := message.get("tool_calls"):
                name = stand_in(f"messages[{index}].tool_calls", "tool calls")
                probe["tool_calls"] = [
                    {**call, "function": {**call["function"], "name": name}} for call in calls
                ]
            probes.append(probe)
        rendered = set(self._render(probes, options).split(_PROBE))
        for param, what in labels.items():
            if param not in rendered:
                raise unsupported(f"the model's chat template would leave out {what}", param)
