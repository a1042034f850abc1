"""Starts a tool worker, serves until SIGTERM, drains, and exits."""

import asyncio
import logging
import os
import signal
import socket
from contextlib import ExitStack, closing, suppress
from functools import partial

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tercet_core.errors import TercetError
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.grpc_server import GrpcServer
from tercet_core.runtime.metrics.registry import count_tasks
from tercet_core.runtime.metrics.server import serving_metrics
from tercet_core.runtime.metrics.tools import ToolMetrics
from tercet_core.runtime.sockets import listening_socket
from tercet_core.settings.process import LIVENESS_SERVICE, ToolSettings
from tercet_core.settings.reports import TOOLS_PATH
from tercet_proto.transport import join_address
from tercet_proto.v1.tools_pb2_grpc import add_ToolsServicer_to_server
from tercet_tools.dispatcher import ToolDispatcher
from tercet_tools.providers.base import ToolProvider
from tercet_tools.providers.mcp.commands import CommandStarter
from tercet_tools.providers.mcp.connection import McpConnection
from tercet_tools.providers.mcp.credentials import McpCredentials
from tercet_tools.providers.mcp.per_tenant import PerTenantServer
from tercet_tools.providers.python import PythonProvider
from tercet_tools.sandbox.python.client import Sandbox
from tercet_tools.sandbox.types import SandboxLimits
from tercet_tools.service.grpc_service import ToolsService
from tercet_tools.service.mcp_endpoint import serving_mcp
from tercet_tools.service.report import ToolLoadReporter

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DRAIN_POLL_SECONDS = 0.1


def run(settings: ToolSettings) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    metrics, credentials = ToolMetrics(), PoolCredentials.for_server(settings.trust, settings.host)
    metrics.pages[TOOLS_PATH] = lambda: None
    mcp_credentials = McpCredentials(settings.servers, os.environ)
    for handler in logging.getLogger().handlers:
        handler.addFilter(mcp_credentials.hide_from_log)
    with ExitStack() as stack:
        providers: list[ToolProvider] = []
        if "python" in settings.builtin:
            limits = SandboxLimits(**dict(settings.sandbox))
            sandbox = stack.enter_context(closing(Sandbox(limits, settings.scratch_dir)))
            providers.append(PythonProvider(sandbox, metrics.limits))
        starter = CommandStarter(settings)
        for server in settings.servers:
            if server.shared:
                providers.append(McpConnection(server, mcp_credentials, starter))
            else:
                providers.append(PerTenantServer(server, settings, mcp_credentials, starter))
        address = (settings.host, settings.metrics_port)
        # Not uvloop: it starts commands with fork, which can hang beside gRPC's threads. asyncio uses vfork.
        with serving_metrics(metrics.registry, *address, metrics.pages, pool=settings.pool, role="tools"):
            asyncio.run(_serve(settings, providers, metrics, credentials))


async def _serve(
    settings: ToolSettings, providers: list[ToolProvider], metrics: ToolMetrics, credentials: PoolCredentials
) -> None:
    """Serves until a stop signal, then drains. The worker is ready even while its providers are down."""
    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    count_tasks(metrics.tasks)
    dispatcher = ToolDispatcher(providers, settings.concurrency, metrics)
    reporter = ToolLoadReporter(settings.pool, dispatcher)
    metrics.pages[TOOLS_PATH] = reporter.page
    service, probes = ToolsService(dispatcher, settings.mcp_port), health.aio.HealthServicer()
    await probes.set(LIVENESS_SERVICE, HealthCheckResponse.SERVING)
    with _listen(settings.host, settings.mcp_port) as listener:
        server = GrpcServer(settings, credentials, partial(add_ToolsServicer_to_server, service), probes)
        async with asyncio.TaskGroup() as group:
            loops = [group.create_task(it.keep_connected()) for it in providers]
            loops += [group.create_task(it) for it in (reporter.run(), credentials.watch())]
            async with serving_mcp(dispatcher, listener, credentials), server:
                await stop.wait()
                await probes.set("", HealthCheckResponse.NOT_SERVING)
                await _drain(service, dispatcher, settings.drain_seconds)
                service.end_watches()
            for loop in loops:
                loop.cancel()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = listening_socket(host, port)
    except OSError:
        raise TercetError(f"cannot listen on {join_address(host, port)}; is the port in use?") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _drain(service: ToolsService, dispatcher: ToolDispatcher, seconds: float) -> None:
    """Waits for running calls to end.

    The first sleep admits a request for `/mcp` that is already on its way and could go to no other worker.
    """
    service.drain()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            while not dispatcher.idle:  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
