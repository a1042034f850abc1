"""Where tools come from: the sandbox, or one MCP server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mcp.types import CallToolResult, Tool

from tercet_core.tool_report import State

BUILT_IN = ""


class Offer(NamedTuple):
    state: State
    reason: str = ""
    tools: Sequence[Tool] = ()


class Source(ABC):
    def __init__(self, name: str, offer: Offer) -> None:
        self.name = name
        self.offer = offer
        self.changed: Callable[[], None] = lambda: None
        """Called whenever `offer` is replaced."""

    @abstractmethod
    def refusal(self, tool: str, arguments: Mapping[str, Any]) -> str | None:
        """Why this call cannot run, if that is known without trying."""

    @abstractmethod
    async def call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        """Every failure is a result. Cancelling it stops the tool."""
