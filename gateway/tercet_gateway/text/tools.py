"""Tools as a model sees them, and the forms in which models write calls.

A grammar holds a model to the exact text of its form. So reading a call takes no guesswork.
"""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_PARALLEL_CALLS = 32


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


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
