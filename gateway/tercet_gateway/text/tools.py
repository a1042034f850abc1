"""Tools as a model sees them, and the forms in which models write calls.

A grammar holds a model to the exact text of its form. So reading a call takes no guesswork.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_PARALLEL_CALLS = 32
THINK, END_THINK = "<think>", "</think>"
WHITESPACE = " \t\r\n"


class JsonSchema(NamedTuple):
    body: Mapping[str, Any]
    param: str
    """Where the request has it."""
    strict: bool = False
    """A keyword that cannot be enforced is an error, not a warning."""
    from_server: bool = False
    """An MCP server wrote it, so the client could not mend it. Even a wrong one is only a warning."""


class ToolDefinition(NamedTuple):
    name: str
    description: str
    parameters: JsonSchema

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters.body}
        return {"type": "function", "function": function}


class ToolChoice(NamedTuple):
    names: frozenset[str] | None = None
    """The tools that may be called. None: all."""
    required: bool = False
    max_calls: int = MAX_PARALLEL_CALLS
    forced: bool = False
    """The client has named the tool. It is called once, and in a loop the model is free after that."""

    def allows(self, name: str) -> bool:
        return self.names is None or name in self.names


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """An opening and its lead, a name, `middle`, the arguments, and then `between` or `closing`."""

    openings: Mapping[str, str]
    """What sets calls off from an answer, and what leads from there to the first name."""
    after_name: str
    between: str | None
    """None: there is only ever one call."""
    closing: str
    allows_text_before: bool = False
    """Whether the model may say something first."""

    @property
    def literals(self) -> list[str]:
        return [*self.openings, *self.openings.values(), self.after_name, self.between or "", self.closing]


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

BUILT_IN = ToolCallFormat(
    {"<tool_call>": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]</tool_call>", allows_text_before=True
)
HERMES = ToolCallFormat(
    {"<tool_call>": f"\n{_NAME}"},
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
    allows_text_before=True,
)
LLAMA = ToolCallFormat({_NAME: "", "<|python_tag|>": _NAME}, '", "parameters": ', None, "}")
MISTRAL = ToolCallFormat({"[TOOL_CALLS]": f" [{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_NEMO = ToolCallFormat({"[TOOL_CALLS]": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_ARGS = ToolCallFormat({"[TOOL_CALLS]": ""}, "[ARGS]", "[TOOL_CALLS]", "")
NATIVE_FORMATS = (HERMES, LLAMA, MISTRAL, MISTRAL_NEMO, MISTRAL_ARGS)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def detect_call_format(text: str, name: str) -> ToolCallFormat | None:
    """The form in which a template has written a call of `name`. Spacing counts only to break a tie."""
    for squeeze in (str, lambda it: "".join(it.split())):
        for call_format in NATIVE_FORMATS:
            calls = (
                opening + lead + name + call_format.after_name
                for opening, lead in call_format.openings.items()
            )
            if any(squeeze(call) in squeeze(text) for call in calls):
                return call_format
    return None
