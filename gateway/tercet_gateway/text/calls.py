"""Tools as a model sees them, and the forms in which models write calls.

A grammar holds a model to the exact text of its form. So reading a call takes no guesswork.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_PARALLEL_CALLS = 32
THINK, END_THINK = "<think>", "</think>"
BLANKS = " \t\r\n"


class Schema(NamedTuple):
    body: Mapping[str, Any]
    param: str
    """Where the request has it."""
    strict: bool = False
    """A keyword that cannot be enforced is an error, not a warning."""
    foreign: bool = False
    """An MCP server wrote it, so the client could not mend it. Even a wrong one is only a warning."""


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Schema

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters.body}
        return {"type": "function", "function": function}


class ToolChoice(NamedTuple):
    names: frozenset[str] | None = None
    """The tools that may be called. None: all."""
    required: bool = False
    most: int = MAX_PARALLEL_CALLS
    forced: bool = False
    """The client has named the tool. It is called once, and in a loop the model is free after that."""

    def allows(self, name: str) -> bool:
        return self.names is None or name in self.names


@dataclass(frozen=True, slots=True)
class CallForm:
    """An opening and its lead, a name, `middle`, the arguments, and then `between` or `closing`."""

    openings: Mapping[str, str]
    """What sets calls off from an answer, and what leads from there to the first name."""
    middle: str
    between: str | None
    """None: there is only ever one call."""
    closing: str
    after_text: bool = False
    """Whether the model may say something first."""

    @property
    def literals(self) -> list[str]:
        return [*self.openings, *self.openings.values(), self.middle, self.between or "", self.closing]


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

BUILT_IN = CallForm(
    {"<tool_call>": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]</tool_call>", after_text=True
)
HERMES = CallForm(
    {"<tool_call>": f"\n{_NAME}"},
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
    after_text=True,
)
LLAMA = CallForm({_NAME: "", "<|python_tag|>": _NAME}, '", "parameters": ', None, "}")
MISTRAL = CallForm({"[TOOL_CALLS]": f" [{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_NEMO = CallForm({"[TOOL_CALLS]": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_ARGS = CallForm({"[TOOL_CALLS]": ""}, "[ARGS]", "[TOOL_CALLS]", "")
OWN_FORMS = (HERMES, LLAMA, MISTRAL, MISTRAL_NEMO, MISTRAL_ARGS)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def form_in(text: str, name: str) -> CallForm | None:
    """The form in which a template has written a call of `name`. Spacing counts only to break a tie."""
    for squeeze in (str, lambda it: "".join(it.split())):
        for form in OWN_FORMS:
            calls = (opening + lead + name + form.middle for opening, lead in form.openings.items())
            if any(squeeze(call) in squeeze(text) for call in calls):
                return form
    return None
