"""How each model family writes its reasoning and its tool calls. A new family's format goes here.

One description gives both the grammar (`grammar/reply.py`) and the parser (`output/parser.py`). The grammar
holds the model to the format's exact text, so the parser never has to guess.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from tercet_gateway.text.tools import ToolChoice, ToolDefinition

THINK, END_THINK = "<think>", "</think>"
"""The markers around a model's reasoning."""
Reasoning = Literal["never", "maybe", "begun"]


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The fixed text around a model's tool calls.

    In order: an opening and its lead, a name, `after_name`, the arguments, and then `between` or `closing`.
    """

    openings: Mapping[str, str]
    """Each marker that can start the calls, with its lead: the text from there to the first name."""
    after_name: str
    between: str | None
    """From one call's arguments to the next call's name. None if a reply has at most one call."""
    closing: str
    allows_text_before: bool = False
    short_ids: bool = False
    """The chat template refuses a call's id unless it is nine letters and digits."""

    @property
    def literals(self) -> list[str]:
        return [*self.openings, *self.openings.values(), self.after_name, self.between or "", self.closing]


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

BUILT_IN = ToolCallFormat(
    {"<tool_call>": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]</tool_call>", allows_text_before=True
)
"""For chat templates that know no tools. `prompt/instructions.py` teaches it to the model."""
HERMES = ToolCallFormat(
    {"<tool_call>": f"\n{_NAME}"},
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
    allows_text_before=True,
)
LLAMA = ToolCallFormat({_NAME: "", "<|python_tag|>": _NAME}, '", "parameters": ', None, "}")
MISTRAL = ToolCallFormat({"[TOOL_CALLS]": f" [{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]", short_ids=True)
MISTRAL_NEMO = ToolCallFormat({"[TOOL_CALLS]": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]", short_ids=True)
MISTRAL_ARGS = ToolCallFormat({"[TOOL_CALLS]": ""}, "[ARGS]", "[TOOL_CALLS]", "", short_ids=True)
NATIVE_FORMATS = (HERMES, LLAMA, MISTRAL, MISTRAL_NEMO, MISTRAL_ARGS)
"""The formats that are recognised in a chat template."""


def detect_call_format(text: str, name: str) -> ToolCallFormat | None:
    """The format in which a template has rendered a call of `name`. Whitespace only breaks a tie."""
    for squeeze in (str, lambda it: "".join(it.split())):
        for candidate in NATIVE_FORMATS:
            for opening, lead in candidate.openings.items():
                if squeeze(opening + lead + name + candidate.after_name) in squeeze(text):
                    return candidate
    return None


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What one reply may contain. The reply's grammar and its parser are both made from this."""

    reasoning: Reasoning = "maybe"
    """It has `begun` if the prompt ends with the opening marker."""
    call_format: ToolCallFormat | None = None
    openings: Mapping[str, str] = field(default_factory=dict)
    """The openings of `call_format` that this reply may use. With none, it has no calls."""
    calls: Literal["anywhere", "first", "only"] = "first"
    """Whether calls may follow text, may come instead of text, or are required."""
    continues: bool = False
    """The reply continues text that the client gave, so it keeps a leading space."""

    @property
    def markers(self) -> tuple[str, ...]:
        return THINK, END_THINK, *(self.call_format.literals if self.call_format and self.openings else ())


class FormatSummary(NamedTuple):
    """A model's formats in a few words, for the pool's status and `tercet validate`."""

    calls: str
    """Such as `json`, `xml` or `harmony`. `built-in` if the template knows no tools, or `unknown`."""
    reasoning: str
    """The marker that opens it, `none` or `unknown`."""
    problem: str = ""
    """Why a format is unknown."""


@dataclass(frozen=True, slots=True)
class ModelFormat:
    """How one model writes its replies, as found from its chat template and tokenizer."""

    tool_calls: ToolCallFormat
    has_reasoning: bool

    @property
    def summary(self) -> FormatSummary:
        calls = "built-in" if self.tool_calls is BUILT_IN else "json"
        return FormatSummary(calls, THINK if self.has_reasoning else "none")

    def output_format(
        self,
        tools: Sequence[ToolDefinition],
        choice: ToolChoice,
        *,
        has_schema: bool,
        in_reasoning: bool,
        continues: bool,
    ) -> OutputFormat:
        """What the reply to one request may contain. With `in_reasoning`, its prompt ends within that."""
        no_reasoning = continues or ((tools or has_schema) and not self.has_reasoning)
        reasoning: Reasoning = "begun" if in_reasoning else "never" if no_reasoning else "maybe"
        make = partial(OutputFormat, reasoning, continues=continues)
        calls = self.tool_calls
        if not tools:
            return make()
        if not any(choice.allows(tool.name) for tool in tools):
            return make(calls)
        if choice.required:
            return make(calls, calls.openings, "only")
        if has_schema:  # An answer in JSON could begin like one of Llama's calls.
            return make(calls, {key: lead for key, lead in calls.openings.items() if key[0] != "{"})
        return make(calls, calls.openings, "anywhere" if calls.allows_text_before else "first")
