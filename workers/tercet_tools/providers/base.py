"""Where tools come from: the sandbox, or one MCP server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from mcp.types import CallToolResult, Tool
from pydantic import Field

from tercet_core.settings.tool_report import State

BUILT_IN = ""


class ToolListing(NamedTuple):
    state: State
    reason: str = ""
    tools: Sequence[Tool] = ()
    stateful: bool = False
    """The server is reached through a process or a session, which may keep state."""
    full: bool = False
    """It is down for one tenant only, for which it has no room."""


class McpErrorResult(CallToolResult):
    """The result of a call that a server answered with a JSON-RPC or an HTTP error."""

    jsonrpc_code: int | None = Field(default=None, exclude=True)
    http_status: int | None = Field(default=None, exclude=True)


class ToolProvider(ABC):
    per_tenant = False
    """Each tenant has a connection of its own, and `offer` is what the worker's own check has found."""

    def __init__(self, name: str, listing: ToolListing) -> None:
        self.name = name
        self.listing = listing
        self.on_change: Callable[[], None] = lambda: None
        """Called whenever `offer` is replaced, or `tenants` grows."""

    @property
    def tenants(self) -> Collection[str]:
        """Those that have called it through a connection of their own, and so may have state in it."""
        return ()

    @property
    def full(self) -> bool:
        """It can take no further tenant."""
        return False

    async def keep_connected(self) -> None:  # noqa: B027
        """Does what the source needs in the background, until cancelled."""

    def admit(self, tenant: str) -> None:  # noqa: B027
        """Gives the tenant its place, for a call that has no `refusal`."""

    async def listing_for(self, tenant: str) -> ToolListing:
        """What this tenant can use. If it is nothing, the reason is a whole sentence."""
        return self.listing

    @abstractmethod
    def refusal(self, tool: str, arguments: Mapping[str, Any], tenant: str) -> str | None:
        """Why this call cannot run, if that is known without trying."""

    @abstractmethod
    async def call(self, tool: str, arguments: dict[str, Any], tenant: str) -> CallToolResult:
        """Every failure is a result. Cancelling it stops the tool."""
