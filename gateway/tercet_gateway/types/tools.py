"""The tools that the pool runs itself, and the results of their calls."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

BUILT_IN = ""
"""The server name of the built-in tools."""
PYTHON = "python"


class ToolInfo(NamedTuple):
    """A tool as its server describes it."""

    name: str
    description: str
    input_schema: Mapping[str, Any]
    annotations: Mapping[str, Any] | None = None


class ToolListResult(NamedTuple):
    """The tools that a server offers to one tenant."""

    tools: Sequence[ToolInfo] = ()
    error: str | None = None
    """Why the server offers nothing at present."""
    full: bool = False
    """The server has as many tenants as it may, and this is not one of them."""


class ToolServerError(NamedTuple):
    """An MCP server's refusal of a call: a JSON-RPC error with its code, or an HTTP error with its status."""

    kind: Literal["jsonrpc", "http"]
    code: int


class ToolResult(NamedTuple):
    """The outcome of one tool call."""

    text: str
    """What the model is shown, also if the call failed."""
    failed: bool = False
    error: ToolServerError | None = None
    """None for any other failure: the tool's own, a timeout, or a server that is down."""
