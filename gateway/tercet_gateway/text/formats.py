"""Describes how a model writes its reasoning, its answer and its tool calls. `learning/` finds that out.

One description gives both the grammar (`grammar/reply.py`) and the parser (`output/parser.py`). The grammar
holds the model to the format's exact text, so the parser never has to guess.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tercet_gateway.text.call_format import ToolCallFormat
from tercet_gateway.text.conversation import ChatMessage, Messages
from tercet_gateway.text.tools import ToolChoice, ToolDefinition, ValueTypes

WHITESPACE = " \t\r\n"
_LONGEST_MARKERS = 400

Reasoning = Literal["never", "maybe", "begun"]


class Section(NamedTuple):
    """The markers around reasoning or an answer. Each may be empty."""

    opening: str
    closing: str = ""
    to_calls: tuple[str, ...] = ()
    """Each text that leads from within the section to the first call's name."""


THINK = Section("<think>", "</think>")
BARE = Section("")


class FormatSummary(NamedTuple):
    """A model's formats in a few words, for the pool's status and `tercet validate`."""

    calls: str
    """Such as `json`, `xml` or `harmony`. `built-in` if the template knows no tools, or `unknown`."""
    reasoning: str
    """The marker that opens it, `none` or `unknown`."""
    problem: str = ""
    """Why a format is unknown."""


@dataclass(frozen=True)
class ModelFormat:
    """How one model writes its replies: reasoning, then an answer, then calls."""

    thoughts: tuple[Section, ...] = (THINK,)
    has_reasoning: bool = False
    """Without it, `thoughts` is only a guess, which a reply with a schema or a required call cannot use."""
    answers: tuple[Section, ...] = (BARE,)
    preambles: tuple[Section, ...] = ()
    """Text for the user that is not the answer. Calls or an answer follow it."""
    tool_calls: ToolCallFormat | None = None
    header_end: str = ""
    """If a reply is several messages, the marker after each one's header."""
    resumes_thought: bool = False
    """Calls may interrupt reasoning, which then goes on after their results."""
    lone_closing: bool = False
    """A reply with no reasoning may begin with the marker that closes it."""
    has_gap: bool = False
    """Whitespace may come before a reply's first marker."""
    trims_start: bool = False
    trims_end: bool = False
    """The template puts whitespace of its own before, and after, the answer."""
    ends: tuple[str, ...] = ()
    """Control tokens at which the template ends a turn, and that the model's configs do not list."""
    calls_problem: str = ""
    reasoning_problem: str = ""
    """Why each format is unknown, if it is."""

    @property
    def summary(self) -> FormatSummary:
        reasoning = self.thoughts[0].opening if self.has_reasoning else "none"
        return FormatSummary(
            self.tool_calls.label if self.tool_calls else "unknown",
            "unknown" if self.reasoning_problem else reasoning,
            "; ".join(filter(None, (self.calls_problem, self.reasoning_problem))),
        )

    @cached_property
    def bare(self) -> Section | None:
        """The answer that needs no opening, if there is one."""
        return next((it for it in self.answers if not it.opening), None)

    @cached_property
    def text_markers(self) -> tuple[str, ...]:
        sections = (*self.thoughts, *self.answers, *self.preambles)
        return *(text for it in sections for text in (it.opening, it.closing)), self.header_end

    @cached_property
    def all_markers(self) -> tuple[str, ...]:
        leads = (lead for it in (*self.thoughts, *self.answers) for lead in it.to_calls)
        return *self.text_markers, *leads, *(self.tool_calls.literals if self.tool_calls else ())

    def reply_start(self, prompt: str, messages: Messages) -> "ReplyStart":
        """Where the prompt that these messages gave leaves the model."""
        if self.resumes_thought and messages[-1].role == "tool":
            calls = next((it for it in reversed(messages) if it.tool_calls), None)
            if calls and calls.reasoning and not calls.text:  # They interrupted reasoning, which goes on.
                return ReplyStart(self.thoughts[0])
        end = prompt[-_LONGEST_MARKERS:].rstrip()
        for section in (*self.thoughts, *self.answers):
            if section.opening and end.endswith(section.opening.rstrip()):
                return ReplyStart(section)
        for section in self.thoughts:
            # Where a reply is several messages, the user's message ends as reasoning does.
            before = end.removesuffix(section.closing)
            if before != end and (self.bare or before.rstrip().endswith(section.opening)):
                return ReplyStart(closed=True)
        return ReplyStart()

    def continued_start(self, message: ChatMessage) -> "ReplyStart":
        """Where a reply is that continues this message."""
        text = message.text.lstrip()
        for section in self.thoughts:
            if text.startswith(section.opening) and section.closing not in text:
                return ReplyStart(section)
        return ReplyStart(self.bare or self.answers[0])

    def output_format(
        self,
        tools: Sequence[ToolDefinition],
        choice: ToolChoice,
        *,
        has_schema: bool,
        start: "ReplyStart",
        continues: bool,
    ) -> "OutputFormat":
        """What the reply to one request may contain. The caller adds its tools, once they are compiled."""
        # Where text is free anyway, a model may reason although its files do not say so.
        unexpected = (has_schema or choice.required) and not self.has_reasoning
        over = continues or start.within or unexpected or (start.closed and (tools or has_schema))
        reasoning: Reasoning = "begun" if start.within in self.thoughts else "never" if over else "maybe"
        calls: Calls = "only" if choice.required else "first" if has_schema else "anywhere"
        if not any(choice.allows(tool.name) for tool in tools):
            calls = "banned" if tools else "none"
        return OutputFormat(reasoning, self, start, calls, has_schema=has_schema, continues=continues)


class ReplyStart(NamedTuple):
    """Where in a reply its prompt ends."""

    within: Section | None = None
    """The section that the prompt has opened."""
    closed: bool = False
    """The prompt has closed the reasoning, which turns it off."""


Calls = Literal["none", "banned", "anywhere", "first", "only"]
"""There are no tools, none may be called, or calls may follow text, replace it, or must."""


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What one reply may contain. The reply's grammar and its parser are both made from this."""

    reasoning: Reasoning = "maybe"
    model: ModelFormat = ModelFormat()
    start: ReplyStart = ReplyStart()  # noqa: RUF009
    calls: Calls = "none"
    tools: Mapping[str, ValueTypes] = field(default_factory=dict)
    """The tools that may be called, with the types of their arguments."""
    has_schema: bool = False
    continues: bool = False
    """The reply continues text that the client gave, so it keeps a leading space."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.model.all_markers if self.tools else self.model.text_markers

    @property
    def openings(self) -> tuple[str, ...]:
        """The texts that lead to the first call's name if no answer has begun."""
        if self.calls == "none" or not self.model.tool_calls:
            return ()
        openings = self.model.tool_calls.openings
        if self.has_schema and self.calls != "only":  # An answer in JSON could begin like Llama's calls.
            return tuple(it for it in openings if not it.startswith("{"))
        return openings
