"""Gives each tenant its own process or session of an MCP server.

A tenant's connection is opened on demand. After its first call it stays open as long as the worker runs,
since it may hold the tenant's state. A connection that has only listed tools holds none, and is closed when
another tenant's call needs the room. One more connection checks the server's health, and runs no tool.
"""

import asyncio
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from mcp.types import CallToolResult

from tercet_core.settings.process import McpServerSettings, ToolSettings
from tercet_tools.providers.base import ToolListing, ToolProvider
from tercet_tools.providers.mcp.commands import CommandStarter
from tercet_tools.providers.mcp.connection import McpConnection
from tercet_tools.providers.mcp.credentials import McpCredentials

CHECK_ID = "0" * 32
"""The tenant id of the health check's connection."""
_LISTING_SECONDS = 20.0
_RECHECK_SECONDS = 10.0


def tenant_id(worker: ToolSettings, tenant: str) -> str:
    """Servers store data under this id, so it must never change. That is why it depends on no secret."""
    return hashlib.sha256(json.dumps([worker.namespace, worker.pool, tenant]).encode()).hexdigest()[:32]


class PerTenantServer(ToolProvider):
    """Provides an MCP server's tools, passing each call to its tenant's own connection."""

    per_tenant = True

    def __init__(
        self,
        settings: McpServerSettings,
        worker: ToolSettings,
        credentials: McpCredentials,
        starter: CommandStarter,
    ) -> None:
        super().__init__(settings.name, ToolListing("starting", stateful=not settings.url))
        self.tenants: set[str] = set()
        self._settings = settings
        self._id_of = partial(tenant_id, worker)
        self._starter = starter
        self._new_connection = partial(McpConnection, settings, credentials, starter)
        self._connections: dict[str, McpConnection] = {}
        self._tasks: dict[McpConnection, asyncio.Task[None]] = {}
        self._needs_check = asyncio.Event()

    async def listing_for(self, tenant: str) -> ToolListing:
        """A refused tenant's listing still names the tools, so that calling one can give the reason."""
        if tenant not in self._connections:
            if refusal := self.refusal("", {}, tenant):
                return ToolListing("down", refusal, self.listing.tools, full=self.listing.state != "down")
            # A command that starts in an empty folder is the same for everyone.
            fresh = not (self._settings.url or self._starter.folder(self.name, self._id_of(tenant)).exists())
            if fresh or len(self._connections) >= self._settings.tenant_cap:
                return self.listing
        connection = self._connect(tenant)
        with suppress(TimeoutError):
            await asyncio.wait_for(connection.wait_started(), _LISTING_SECONDS)
        return await connection.listing_for(tenant)

    def refusal(self, tool: str, arguments: Mapping[str, Any], tenant: str) -> str | None:
        if connection := self._connections.get(tenant):
            return connection.refusal(tool, arguments, tenant)
        if self.listing.state == "down":
            return f"the server {self.name} is down: {self.listing.reason}"
        if self.full:
            return (
                f"the server {self.name} has no room for a further tenant: it is at its limit of "
                f"{self._settings.tenant_cap}; raise its maxTenants in spec.tools.mcpServers"
            )
        return None

    def admit(self, tenant: str) -> None:
        if tenant in self.tenants:
            return
        if tenant not in self._connections and len(self._connections) >= self._settings.tenant_cap:
            list_only = (it for it in self._connections if it not in self.tenants)
            # Prefer a connection whose tenant is not still waiting for its list.
            evicted = min(list_only, key=lambda it: self._connections[it].listing.state == "starting")
            self._tasks[self._connections.pop(evicted)].cancel()
        self._connect(tenant)
        self.tenants.add(tenant)
        self.full = len(self.tenants) >= self._settings.tenant_cap
        self.on_change()

    async def call(self, tool: str, arguments: dict[str, Any], tenant: str) -> CallToolResult:
        connection = self._connections[tenant]
        await connection.wait_started()  # Outside the call's timeout: a command such as npx first downloads.
        return await connection.call(tool, arguments, tenant)

    async def keep_connected(self) -> None:
        try:
            while True:
                await self._check()
                await asyncio.sleep(_RECHECK_SECONDS)
                await self._needs_check.wait()
                self._needs_check.clear()
        finally:
            for task in self._tasks.values():
                if not task.cancelling():  # Cancelling again would interrupt its process's shutdown.
                    task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _check(self) -> None:
        """Checks a URL until the worker stops. A command is stopped once it has listed its tools."""
        check = self._new_connection(CHECK_ID)

        def report() -> None:
            if check.listing.state == "up" and not self._settings.url:
                task.cancel()
            self.listing = check.listing._replace(stateful=self.listing.stateful or check.listing.stateful)
            self.on_change()

        check.on_change = report
        async with asyncio.TaskGroup() as group:
            task = group.create_task(check.keep_connected())

    def _connect(self, tenant: str) -> McpConnection:
        if (connection := self._connections.get(tenant)) is None:
            self._connections[tenant] = connection = self._new_connection(self._id_of(tenant))
            connection.on_change = partial(self._on_connection_change, connection)
            # In an empty context, or its log records would carry the id of the request that started it.
            self._tasks[connection] = asyncio.create_task(connection.keep_connected(), context=Context())
            self._tasks[connection].add_done_callback(lambda _: self._tasks.pop(connection))
        return connection

    def _on_connection_change(self, connection: McpConnection) -> None:
        """One tenant's failure does not mark the server as down, but it triggers a health check."""
        if connection.listing.state == "down":
            self._needs_check.set()
