"""What the agent loop needs of the tool pool."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

BUILT_IN = ""
"""The server name of the built-in tools."""
PYTHON = "python"


class ToolInfo(NamedTuple):
    name: str
    description: str
    input_schema: Mapping[str, Any]
    annotations: Mapping[str, Any] | None = None


class Listing(NamedTuple):
    tools: Sequence[ToolInfo] = ()
    error: str | None = None
    """Why the server offers nothing just now."""


class ToolResult(NamedTuple):
    text: str
    """For the model, also if the call failed."""
    failed: bool = False


class Tools(Protocol):
    @property
    def servers(self) -> Mapping[str, str | None]:
        """The manifest's servers, each with its URL if it has one. `BUILT_IN` is among them if it is on."""

    @property
    def max_calls(self) -> int:
        """For one response."""

    @property
    def loop_seconds(self) -> float: ...

    async def listing(self, server: str) -> Listing:
        """Waits a bounded time for a tool worker, and never raises."""

    async def call(self, server: str, name: str, arguments: str, tenant: str) -> ToolResult:
        """Never raises, and repeats no MCP call that may have run. Cancelling it stops the tool."""
