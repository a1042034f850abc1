"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import copy
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, NoReturn, Self

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Const, Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercet_core.errors import UnsupportedModelError
from tercet_gateway.text.conversation import Messages
from tercet_gateway.text.prompt import probes
from tercet_gateway.text.prompt.message_style import MessageStyle
from tercet_gateway.types.errors import RequestError, invalid, quoted, unsupported

_PROBE = secrets.token_hex(8)
_OWN_VARIABLES = frozenset(
    ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template")
)


class TemplateOptions(NamedTuple):
    """What a request asks of a chat template, apart from its messages and tools."""

    variables: Mapping[str, object] = {}
    continues: bool = False
    """The prompt ends within the last message, which is the assistant's."""
    thinking: bool | None = None
    effort: str | None = None
    """These two reach whichever switches the template has. None leaves it its default."""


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
    """Jinja's own filter escapes HTML. Filters such as `map` give generators."""
    return json.dumps(
        list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options
    )


class _Given(list[Any]):
    """A list that a template gets, and may not change."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also lets a template keep a queue, as Kimi's do."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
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
            self._template, tree = compile_template(source), _ENVIRONMENT.parse(source)
        except ValueError as error:
            raise UnsupportedModelError(f"the chat template of {owner} {error}") from None
        self.source = source
        self.variables = frozenset(it.name for it in tree.find_all(Name) if it.ctx == "load")
        self.strings = frozenset(it.value for it in tree.find_all(Const) if isinstance(it.value, str))
        """The names that it reads, and its string constants."""
        self._special_tokens = special_tokens
        self._reserved = {*_OWN_VARIABLES, *_ENVIRONMENT.globals, *special_tokens, "bos_token", "eos_token"}
        self.style = MessageStyle(knows_developer="developer" in self.strings)

    def styled(self, style: MessageStyle) -> Self:
        other = copy.copy(self)
        other.style = style
        return other

    @property
    def lists_tools(self) -> bool:
        return probes.DESCRIPTION in (self.probe([probes.USER], probes.TOOLS) or "")

    @property
    def shows_calls(self) -> bool:
        return probes.VALUES[0] in (
            self.probe(probes.exchange(probes.reply(probes.ARGUMENTS)), probes.TOOLS) or ""
        )

    def probe(
        self,
        messages: Messages,
        tools: Sequence[object] = (),
        variables: Mapping[str, object] | None = None,
        *,
        prompts: bool = True,
    ) -> str | None:
        """The rendering, whatever it leaves out, or None if the template fails."""
        try:
            return self._render(messages, self._all_variables(variables or {}, tools, prompts))
        except RequestError:
            return None

    def render(
        self, messages: Messages, tools: Sequence[object] = (), options: TemplateOptions = DEFAULT_OPTIONS
    ) -> str:
        """The prompt for the assistant's next reply. Refuses messages that the template would drop."""
        for name in options.variables:
            if name in self._reserved:
                raise invalid(f"chat_template_kwargs cannot set {quoted(name)}", "chat_template_kwargs")
        variables = self._all_variables(options.variables, tools, not options.continues)
        self._refuse_dropped(messages, variables)
        if not options.continues:
            return self._render(messages, variables)
        last = messages[-1].with_text(messages[-1].text + _PROBE)
        return self._render([*messages[:-1], last], variables).rpartition(_PROBE)[0]

    def _render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        try:
            return self._template.render({**variables, "messages": _Given(self.style.mappings(messages))})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise invalid(f"the model's chat template refuses these messages: {error}", "messages") from None

    def _all_variables(
        self, given: Mapping[str, object], tools: Sequence[object], prompts: bool
    ) -> dict[str, object]:
        defaults: dict[str, object] = {}
        if "functions" in self.variables and "tools" not in self.variables:  # As FireFunction's wants them.
            defaults = {"functions": _to_json(tools, indent=2), "datetime": f"{datetime.now():%b %d %Y}"}
        own = {
            "tools": _Given(tools) if tools or self.style.empty_tools else None,
            "documents": None,
            "add_generation_prompt": prompts,
        }
        return {**defaults, **given, **self._special_tokens, **own}

    def _refuse_dropped(self, messages: Messages, variables: Mapping[str, object]) -> None:
        """Templates may trim or rewrite text, so this renders placeholders and looks for those."""
        labels: dict[str, str] = {}

        def placeholder(param: str, what: str) -> str:
            labels[param] = what
            return f"{_PROBE}{param}{_PROBE}"

        marked = []
        for index, message in enumerate(messages):
            text = message.text and placeholder(f"messages[{index}].content", f"this {message.role} message")
            calls = tuple(
                call._replace(name=placeholder(f"messages[{index}].tool_calls", "tool calls"))
                for call in message.tool_calls
            )
            marked.append(replace(message, parts=(text,), tool_calls=calls))
        rendered = set(self._render(marked, variables).split(_PROBE))
        for param, what in labels.items():
            if param not in rendered:
                raise unsupported(f"the model's chat template would leave out {what}", param)
