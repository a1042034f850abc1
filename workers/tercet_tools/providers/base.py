"""The interface between the dispatcher and a provider of tools."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from mcp.types import CallToolResult, Tool
from pydantic import Field

from tercet_core.settings.reports import State

BUILT_IN = ""
"""The name of the provider of built-in tools."""


class ToolListing(NamedTuple):
    """A provider's state and tools, or the reason why it has none."""

    state: State
    reason: str = ""
    tools: Sequence[Tool] = ()
    stateful: bool = False
    """The server is reached through a process or a session, which may keep state."""
    full: bool = False
    """The provider is down only for this tenant, because it is at its limit of tenants."""


class McpErrorResult(CallToolResult):
    """The result of a call that a server answered with a JSON-RPC or an HTTP error."""

    jsonrpc_code: int | None = Field(default=None, exclude=True)
    http_status: int | None = Field(default=None, exclude=True)


class ToolProvider(ABC):
    """Runs the calls of one named group of tools: the sandbox's, or one MCP server's."""

    per_tenant = False
    """Each tenant has its own connection, and `listing` is the result of the worker's health check."""
    tenants: Collection[str] = ()
    """The tenants that have called a tool on their own connection, and so may have state there."""
    full = False
    """Whether the provider is at its limit of tenants."""

    def __init__(self, name: str, listing: ToolListing) -> None:
        self.name = name
        self.listing = listing
        self.on_change: Callable[[], None] = lambda: None
        """Called whenever `listing` is replaced, or `tenants` grows."""

    async def keep_connected(self) -> None:  # noqa: B027
        """Runs the provider's background work until cancelled."""

    def admit(self, tenant: str) -> None:  # noqa: B027
        """Reserves room for the tenant. It is called for each call that has no `refusal`."""

    async def listing_for(self, tenant: str) -> ToolListing:
        """The tools that this tenant can use. If there are none, the reason is a whole sentence."""
        return self.listing

    @abstractmethod
    def refusal(self, tool: str, arguments: Mapping[str, Any], tenant: str) -> str | None:
        """Why this call cannot run, if that is known without trying."""

    @abstractmethod
    async def call(self, tool: str, arguments: dict[str, Any], tenant: str) -> CallToolResult:
        """Returns every failure as a result. Cancelling the call stops the tool."""
