"""One connection to an MCP server. A background task connects, lists the tools repeatedly, and reconnects.

Listing is also the health check: every version of the protocol has it, and it finds new tools too.
"""

import asyncio
import logging
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import httpx2
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult, TextContent, ToolListChangedNotification

from tercet_core.settings.process import McpServerSettings
from tercet_tools.providers.base import McpErrorResult, ToolListing, ToolProvider
from tercet_tools.providers.mcp.commands import CommandStarter
from tercet_tools.providers.mcp.credentials import McpCredentials, restore_keys
from tercet_tools.providers.mcp.diagnostics import ConnectionDiagnostics, http_errors, root_cause
from tercet_tools.providers.mcp.tool_list import RenamedKeys, fetch_tools
from tercet_tools.providers.mcp.transports import http_transport, stdio_transport
from tercet_tools.providers.results import bounded, failure

log = logging.getLogger(__name__)

TENANT_ID_HEADER = "X-Tercet-Tenant-Id"
CHECK_SECONDS = 10.0
"""Between health checks, unless the server's list is valid for longer. Checks also keep a session alive."""
ANSWER_SECONDS = 15.0
COMMAND_START_SECONDS = 120.0
"""A command such as `uvx` first downloads the server."""
KEEP_SESSION_SECONDS = 120.0
"""How long a session that may hold state is retried while its server is unreachable."""
_RETRY_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_STEADY_SECONDS = 10.0
"""A connection that has lasted this long resets the pause between retries."""
_CLOSING_SECONDS = {"url": 1.0, "command": 10.0}
"""The SDK gives a command a few seconds to end before it kills it."""
_REASON_CHARACTERS = 300
_JITTER = 0.2
_RELIST_SECONDS = 0.25


class McpConnection(ToolProvider):
    """Provides an MCP server's tools through one session or process."""

    def __init__(
        self,
        settings: McpServerSettings,
        credentials: McpCredentials,
        starter: CommandStarter,
        tenant_id: str | None = None,
    ) -> None:
        """`tenant_id` is None for a shared server, which has one connection for all tenants."""
        super().__init__(settings.name, ToolListing("starting"))
        self._settings = settings
        self._credentials = credentials
        self._starter = starter
        self._tenant_id = tenant_id
        self._list_seconds = 0.0
        self._renamed: RenamedKeys = {}
        self._client: Client | None = None
        self._running = 0
        self._failures = 0
        self._negotiate_version = True
        self._check_now = asyncio.Event()
        self._checked = asyncio.Event()
        self._diagnostics = ConnectionDiagnostics(self._check_now.set)

    async def wait_started(self) -> None:
        """Waits until the server is known to be up or down."""
        while self.listing.state == "starting":
            await self._checked.wait()

    async def listing_for(self, tenant: str) -> ToolListing:
        if self.listing.state == "starting":
            return ToolListing("starting", f"the server {self.name} is still starting")
        return ToolListing("down", self._down_message()) if self.listing.state == "down" else self.listing

    def refusal(self, tool: str, arguments: Mapping[str, Any], tenant: str) -> str | None:
        return self._down_message() if self.listing.state == "down" else None

    async def call(self, tool: str, arguments: dict[str, Any], tenant: str) -> CallToolResult:
        seconds = self._settings.timeout_seconds
        statuses: list[int] = []
        http_errors.set(statuses)
        try:
            async with asyncio.timeout(seconds):
                result = await self._call(tool, arguments)
            return bounded(self._credentials.hide_in_result(result))
        except TimeoutError:
            self._check_now.set()
            return failure(f"the server {self.name} did not answer in {seconds:g} s; the call may have run")
        except Exception as error:  # Whatever a server does, it fails only its own call.
            if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
                text = f"the server {self.name} answered with an error: {self._describe_failure(error)}"
                return McpErrorResult(
                    content=[TextContent(text=text)],
                    is_error=True,
                    jsonrpc_code=error.code,
                    http_status=statuses[-1] if statuses else None,
                )
            self._check_now.set()
            unsent = isinstance(error.__cause__, httpx2.ConnectError)
            what = "cannot be reached" if unsent else "failed, and the call may have run"
            return failure(f"the server {self.name} {what}: {self._describe_failure(error)}")

    async def keep_connected(self) -> None:
        while True:
            # In a task of its own, because the SDK cancels its caller when one of its tasks fails.
            async with asyncio.TaskGroup() as group:
                group.create_task(self._run_connection())
            await asyncio.sleep(_retry_pause(self._failures))
            self._failures += 1

    async def _call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        retried = False
        while True:
            await self.wait_started()
            if (client := self._client) is None:
                return failure(self._down_message())
            self._running += 1
            self._diagnostics.called = True
            http_errors.get().clear()
            try:
                renamed = self._renamed.get(tool)
                restored = restore_keys(arguments, renamed) if renamed else arguments
                return await client.call_tool(tool, restored)
            except SessionNotFoundError:
                # If a check fails too, the server has restarted and never ran the call, so a retry is safe.
                if self._client is client:
                    self._check_now.set()
                    await self._checked.wait()
                if retried or self._client is client:
                    raise
                retried = True
            finally:
                self._running -= 1

    async def _run_connection(self) -> None:
        """Connects and checks the server. Returns after a failure, whose reason is then in `listing`."""
        self._diagnostics = ConnectionDiagnostics(self._check_now.set)
        seconds = ANSWER_SECONDS if self._settings.url else COMMAND_START_SECONDS
        closing = _CLOSING_SECONDS["url" if self._settings.url else "command"]
        mode = "auto" if self._negotiate_version else "legacy"
        connect = partial(Client, cache=None, validate_tool_results=False, message_handler=self._on_message)
        explained = False
        try:
            async with asyncio.timeout(seconds) as limit, connect(self._transport(), mode=mode) as client:
                limit.reschedule(None)
                try:
                    await self._keep_checking(client)
                except Exception as error:
                    self._on_failure(error)  # Report it now, since closing takes a while.
                    explained = True
                finally:
                    limit.reschedule(asyncio.get_running_loop().time() + closing)
        except Exception as error:
            if not explained:
                self._on_failure(error)
                # A command built on an early SDK exits on any request that comes before the handshake.
                self._negotiate_version = bool(self._settings.url) or not self._negotiate_version

    async def _on_message(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            # Delayed, since a server may announce a change each time that it is listed.
            asyncio.get_running_loop().call_later(_RELIST_SECONDS, self._check_now.set)

    def _transport(self) -> Any:
        settings = self._settings
        if settings.url is None:
            parameters = self._starter.parameters(settings, self._tenant_id, self._credentials)
            return stdio_transport(self.name, parameters, self._diagnostics)
        headers = self._credentials.resolve(settings.headers)
        if self._tenant_id:
            headers = {name: it for name, it in headers.items() if name.lower() != TENANT_ID_HEADER.lower()}
            headers[TENANT_ID_HEADER] = self._tenant_id
        return http_transport(settings.url, headers, self._diagnostics)

    async def _keep_checking(self, client: Client) -> None:
        began = time.monotonic()
        while True:
            self._check_now.clear()
            await self._check_keeping_session(client)
            pause = _jittered(max(CHECK_SECONDS, self._list_seconds))
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._check_now.wait()
            finally:
                if time.monotonic() - began >= _STEADY_SECONDS:
                    self._failures = 0

    async def _check_keeping_session(self, client: Client) -> None:
        """Retries after a network or proxy fault, since a new session would only lose the server's state."""
        deadline, failures = time.monotonic() + KEEP_SESSION_SECONDS, 0
        statuses: list[int] = []
        http_errors.set(statuses)
        while True:
            statuses.clear()
            try:
                return await self._check(client)
            except (MCPError, TimeoutError) as error:
                has_state = self._diagnostics.has_session and self._diagnostics.called
                if not (has_state and _is_transient(error, statuses) and time.monotonic() < deadline):
                    raise
                self._on_failure(error)
            await asyncio.sleep(_retry_pause(failures))
            failures += 1

    async def _check(self, client: Client) -> None:
        # A server that handles one request at a time answers only after the running call.
        timeout = ANSWER_SECONDS + (self._settings.timeout_seconds if self._running else 0)
        try:
            async with asyncio.timeout(timeout):
                tools, self._renamed, self._list_seconds = await fetch_tools(client, self._credentials)
        except MCPError as error:
            # A server that is draining or shedding load may still finish its running calls.
            if self._running and self._client is client and not isinstance(error, SessionNotFoundError):
                return
            raise
        if self._client is not client:
            log.info("the MCP server %s is up, with %d tools", self.name, len(tools))
        stateful = self._diagnostics.has_session or not self._settings.url
        self._publish(client, ToolListing("up", tools=tools, stateful=stateful))

    def _on_failure(self, error: Exception) -> None:
        """After a healthy server's first failure, calls wait for one reconnect, as it may be restarting."""
        reason = self._describe_failure(error, with_stderr=True)
        retry = self.listing.state == "up" and not self._failures and not isinstance(error, TimeoutError)
        if reason != self.listing.reason:
            log.warning("the MCP server %s %s: %s", self.name, "is gone" if retry else "is down", reason)
        self._publish(None, ToolListing("starting") if retry else ToolListing("down", reason))

    def _publish(self, client: Client | None, listing: ToolListing) -> None:
        if client is not self._client or listing != self.listing:
            self._client, self.listing = client, listing
            self.on_change()
        self._checked.set()
        self._checked = asyncio.Event()

    def _down_message(self) -> str:
        return f"the server {self.name} is down: {self.listing.reason}"

    def _describe_failure(self, error: BaseException, *, with_stderr: bool = False) -> str:
        """A command's standard error may concern another tenant's call, so it stays out of results."""
        shown = self._settings.url or (with_stderr and self.listing.state != "up")
        details = (root_cause(error), self._diagnostics.last_output if shown else "")
        text = self._diagnostics.start_error or "; ".join(filter(None, details))
        return " ".join(self._credentials.hide(text).split())[:_REASON_CHARACTERS]


def _is_transient(error: Exception, statuses: list[int]) -> bool:
    """Whether a retry may succeed. `statuses` are the request's `http_errors`."""
    unreachable = isinstance(error, TimeoutError) or isinstance(error.__cause__, httpx2.RequestError)
    return unreachable or any(it in (408, 429) or it >= 500 for it in statuses)


def _retry_pause(failures: int) -> float:
    return _jittered(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])


def _jittered(seconds: float) -> float:
    """Shortens a delay at random, so that workers and tenants do not all ask at once."""
    return seconds * random.uniform(1 - _JITTER, 1)
