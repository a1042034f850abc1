"""The tools that a request offers to the model, independent of the HTTP API that they came from."""

import secrets
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

MAX_PARALLEL_CALLS = 32


class JsonSchema(NamedTuple):
    """The JSON schema of a tool's arguments or of an answer."""

    body: Mapping[str, Any]
    param: str
    """Its path in the request, for messages."""
    strict: bool = False
    """A keyword that cannot be enforced is an error, not a warning."""
    from_server: bool = False
    """An MCP server wrote it, so the client cannot fix it. Even an invalid one gives only a warning."""


class ToolDefinition(NamedTuple):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: JsonSchema

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters.body}
        return {"type": "function", "function": function}


class ValueTypes(Protocol):
    """The JSON types that a schema allows at one place. Without quotes, they tell `2024` from `"2024"`."""

    @property
    def types(self) -> frozenset[str]: ...

    @property
    def named_keys(self) -> Collection[str]: ...

    @property
    def listed_strings(self) -> Collection[str]:
        """Those of any `enum`."""

    def of_member(self, key: str) -> "ValueTypes": ...

    def of_item(self, index: int) -> "ValueTypes": ...


class ToolChoice(NamedTuple):
    """Which tools the model may or must call in one turn."""

    names: frozenset[str] | None = None
    """The tools that may be called. None: all."""
    required: bool = False
    max_calls: int = MAX_PARALLEL_CALLS
    forced: bool = False
    """The client named one tool. It is called once, and later turns of an agent loop are unconstrained."""

    def allows(self, name: str) -> bool:
        return self.names is None or name in self.names


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
