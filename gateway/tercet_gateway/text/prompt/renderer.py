"""Adapts a normalised conversation to what a model's chat template accepts, and renders it."""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from tercet_gateway.text.call_format import BUILT_IN, ID, TAG
from tercet_gateway.text.conversation import INSTRUCTING_ROLES, ChatMessage, Messages
from tercet_gateway.text.formats import ModelFormat
from tercet_gateway.text.prompt import instructions
from tercet_gateway.text.prompt.effort import EffortSwitches
from tercet_gateway.text.prompt.probes import (
    ARGUMENTS,
    RESULT,
    SYSTEM,
    TEXT,
    TOOLS,
    USER,
    VALUES,
    exchange,
    reply,
)
from tercet_gateway.text.prompt.template import ChatTemplate, TemplateOptions
from tercet_gateway.text.prompt.text_mover import TextMover
from tercet_gateway.text.prompt.tool_schemas import renderable, shows_definitions, with_definitions_described
from tercet_gateway.types.errors import RequestError, unsupported

TemplateTools = Sequence[Mapping[str, Any]]

_PROBE = f"x{secrets.token_hex(8)}"
_BARRED = re.compile("<?[|\uff5c].+[|\uff5c]>?")


class ChatRenderer:
    """A model's chat templates, with their restrictions, which it finds by rendering probe conversations."""

    def __init__(self, template: ChatTemplate, for_tools: ChatTemplate, model_format: ModelFormat) -> None:
        """Some models have a second template for tools. Others give the same one twice."""
        self._plain, self._for_tools, self._format = template, for_tools, model_format
        self._switches = {it: EffortSwitches.learn(it) for it in {template, for_tools}}
        self._lists_tools, self._shows_calls = for_tools.lists_tools, for_tools.shows_calls
        self._shows_definitions = shows_definitions(for_tools)
        answer, called = reply(text=TEXT), exchange(reply(ARGUMENTS))
        self._plain_chat = template.probe(exchange(answer)) or ""
        self._has_system = _accepts(template, SYSTEM, USER)
        self._loses_system = not _accepts(template, SYSTEM, USER, answer) or (
            self._shows_calls and not _accepts(for_tools, SYSTEM, *called, tools=TOOLS)
        )
        self._user_first = not _accepts(template, answer, USER)
        self._refuses_empty_reply = not _accepts(template, USER, ChatMessage("assistant"), USER)
        self._needs_user = not _accepts(template, SYSTEM)
        self._shows_results = self._lists_tools and _accepts(for_tools, USER, answer, called[-1], tools=TOOLS)
        with_text, with_reasoning = (
            for_tools.probe(exchange(it), TOOLS) or ""
            for it in (reply(ARGUMENTS, text=TEXT), reply(ARGUMENTS, reasoning=TEXT))
        )
        turn = with_text.partition(RESULT)[0]
        self._calls_stand_alone = TEXT not in turn or VALUES[0] not in turn
        opening = model_format.tool_calls.openings[0] if model_format.tool_calls else ""
        self._text_mover = TextMover(opening) if TextMover.is_needed(opening, with_text) else None
        twice = [*called, *exchange(reply(ARGUMENTS, text=TEXT))[1:]]
        self._later_calls_stand_alone = TEXT not in (for_tools.probe(twice, TOOLS) or "")
        self._text_is_reasoning = with_text == with_reasoning and not self._calls_stand_alone
        cut_short = replace(called[1], tool_calls=(called[1].tool_calls[0]._replace(arguments=f"{{{TEXT}"),))
        self._needs_objects = TEXT not in (for_tools.probe([USER, cut_short, called[2]], TOOLS) or "")
        interrupted = [*called, USER] if self._shows_calls else [USER, USER]
        self._alternates = not _accepts(for_tools, *interrupted, tools=TOOLS if self._shows_calls else ())

    def is_control(self, token: str) -> bool:
        """Whether an added token structures conversations. DeepSeek's are not marked as special."""
        if any(token in it for it in self._format.text_markers):
            return False  # A client may begin a reply with `<think>`.
        if _BARRED.fullmatch(token) and token in self._for_tools.source:
            return True
        return bool(TAG.fullmatch(token)) and token in self._plain_chat

    def unused_variables(self, options: TemplateOptions) -> list[str]:
        """What the template never reads, except a switch that turns off reasoning that the model lacks."""
        switches, read = self._switches[self._for_tools], self._plain.variables | self._for_tools.variables
        unused = [name for name in options.variables if name not in read and name != "enable_thinking"]
        if options.effort and not (switches.has_levels or switches.can_switch):
            return [*unused, "reasoning_effort"]
        if options.thinking is not None and not switches.can_switch and not switches.has_levels:
            return unused + ["enable_thinking"] * (options.thinking != self._format.has_reasoning)
        return unused

    def render(self, messages: Messages, tools: TemplateTools, options: TemplateOptions) -> str:
        if options.thinking and (problem := self._format.reasoning_problem):
            raise unsupported(f"this model's format for reasoning is unknown: {problem}", "reasoning_effort")
        if self._alternates:
            messages = list(_with_results_answered(messages))
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            messages = self._with_calls(messages, tools)
        if self._refuses_empty_reply:
            messages = [it.with_text(" ") if _is_empty_reply(it) else it for it in messages]
        template = self._for_tools if tools else self._plain
        tools, switches = tools if self._lists_tools else (), self._switches[template]
        if not self._shows_definitions:
            tools = list(map(with_definitions_described, tools))
        if options.thinking is False and switches.off_instruction:
            messages = instructions.with_instructions(messages, switches.off_instruction)
        variables = {**switches.variables(options.thinking, options.effort), **options.variables}
        messages, options = self._with_accepted_opening(messages), options._replace(variables=variables)
        try:
            prompt = template.render(messages, tools, options)
        except RequestError:
            if not tools:
                raise
            prompt = template.render(messages, [renderable(template, it) for it in tools], options)
        return self._text_mover.placed(prompt) if self._text_mover else prompt

    def render_after_calls(
        self, turn: Messages, tools: TemplateTools, options: TemplateOptions, ends: Collection[str]
    ) -> str | None:
        """The text after the model's calls: the end of its turn, the results, and its next turn's start.

        `turn` is the message with the calls, then the results. Returns None if none of `ends` is rendered,
        or if the model writes ids of its own, which the results would not have.
        """
        call_format = self._format.tool_calls
        if not call_format or any(ID in it for it in call_format.literals):
            return None
        if len(turn[0].tool_calls) > 1 and not call_format.separators:
            return None
        calls = tuple(call._replace(arguments={"last": _PROBE}) for call in turn[0].tool_calls)
        probe = ChatMessage("assistant", tool_calls=calls)
        _, marked, rest = self.render([USER, probe, *turn[1:]], tools, options).rpartition(_PROBE)
        start = min((at for end in ends if (at := rest.find(end)) >= 0), default=None)
        # An end token that is far off belongs to a result's turn.
        after_value = call_format.tags.forms[0].after_value if call_format.tags else ""
        limit = len(after_value) + max(map(len, call_format.closings)) + 16
        return rest[start:] if marked and start is not None and start < limit else None

    def _with_calls(self, messages: Messages, tools: TemplateTools) -> Messages:
        """Writes as text whatever the template does not show of tools, calls and results."""
        if not (call_format := self._format.tool_calls):
            reason = f"this model's format for tool calls is unknown: {self._format.calls_problem}"
            raise unsupported(reason, "tools" if tools else "messages")
        if call_format.label == BUILT_IN.label:
            return instructions.with_tools_as_text(messages, tools)
        if not self._shows_calls:
            messages = [instructions.with_calls_as_text(it, call_format) for it in messages]
            return messages if self._shows_results else instructions.with_results_as_text(messages)
        if self._needs_objects:
            messages = list(map(_with_object_arguments, messages))
        messages = list(self._with_text_apart(messages))
        if not call_format.separators:
            messages = list(_with_one_call_a_turn(messages))
        if tools and not self._lists_tools:
            return instructions.with_tools_listed(messages, tools, call_format)
        return messages

    def _with_text_apart(self, messages: Messages) -> Iterator[ChatMessage]:
        """Llama's and Mistral's templates show no text beside a call, and gpt-oss's shows it as reasoning."""
        stand_alone = self._calls_stand_alone
        for message in messages:
            if message.tool_calls and message.text and self._text_is_reasoning:
                reasoning = "\n\n".join(filter(None, (message.reasoning, message.text)))
                yield replace(message, parts=(), reasoning=reasoning)
            elif message.tool_calls and message.text and self._text_mover:
                yield self._text_mover.marked(message)
            elif message.tool_calls and message.text and stand_alone:
                yield replace(message, tool_calls=(), reasoning="")
                if self._alternates:
                    yield ChatMessage("user")
                yield replace(message, parts=())
            else:
                yield message
            stand_alone |= bool(message.tool_calls) and self._later_calls_stand_alone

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


def _accepts(template: ChatTemplate, *messages: ChatMessage, tools: TemplateTools = ()) -> bool:
    try:
        template.render(messages, tools)
    except RequestError:
        return False
    return True


def _is_empty_reply(message: ChatMessage) -> bool:
    return message.role == "assistant" and not (message.text or message.tool_calls or message.reasoning)


def _with_object_arguments(message: ChatMessage) -> ChatMessage:
    """Arguments that were cut short are a string. Refusing them would fail every later turn too."""
    calls = (
        it if isinstance(it.arguments, dict) else it._replace(arguments={"arguments": it.arguments})
        for it in message.tool_calls
    )
    return replace(message, tool_calls=tuple(calls))


def _with_one_call_a_turn(messages: Messages) -> Iterator[ChatMessage]:
    """Gives each further call a turn of its own, before its result. Results come in the calls' order."""
    waiting: Iterator[ChatMessage] = iter(())
    for at, message in enumerate(messages):
        if message.role != "tool":
            yield from waiting
            waiting = iter([ChatMessage("assistant", tool_calls=(it,)) for it in message.tool_calls[1:]])
        elif at and messages[at - 1].role == "tool":
            yield from islice(waiting, 1)
        yield replace(message, tool_calls=message.tool_calls[:1])
    yield from waiting


def _with_results_answered(messages: Messages) -> Iterator[ChatMessage]:
    """Puts an empty reply between a result and a user message, which Mistral's templates require."""
    for at, message in enumerate(messages):
        if at and (messages[at - 1].role, message.role) == ("tool", "user"):
            yield ChatMessage("assistant")
        yield message
