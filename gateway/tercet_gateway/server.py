"""Runs a gateway process: listen, load the tokenizers, serve, drain on SIGTERM and exit."""

import asyncio
import logging
import signal
from pathlib import Path

import uvloop
from aiohttp import web

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.metrics.registry import count_tasks
from tercet_core.runtime.metrics.server import serving_metrics
from tercet_core.runtime.open_files import raise_open_file_limit
from tercet_core.settings.process import GatewaySettings
from tercet_gateway.http import connections
from tercet_gateway.http.app import make_app
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.reload import SettingsReloader, keys_for

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
_IDLE_SECONDS = 630.0
"""Longer than load balancers keep an idle connection, so that none is closed as they reuse it."""


def run(settings: GatewaySettings, settings_file: Path | None) -> None:
    raise_open_file_limit()
    logging.getLogger("aiohttp.server").addFilter(connections.redact_malformed_request)
    metrics, host = GatewayMetrics(), settings.metrics_host or settings.host

    async def serve_until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve(settings, settings_file, metrics, stop)

    with serving_metrics(
        metrics.registry, host, settings.metrics_port, metrics.pages, pool=settings.pool, role="gateway"
    ):
        uvloop.run(serve_until_signalled())


async def serve(
    settings: GatewaySettings, settings_file: Path | None, metrics: GatewayMetrics, stop: asyncio.Event
) -> None:
    """Serve until `stop` is set, then drain. A model that cannot be loaded at the start is an error."""
    gateway, drainer = Gateway(settings, keys_for(settings), metrics), connections.ConnectionDrainer()
    timeouts = connections.ClientTimeouts(metrics.dropped_clients.inc)
    count_tasks(metrics.tasks)
    # Cancelling a handler when its client leaves is what stops the work on it, at any stage.
    runner = web.AppRunner(
        make_app(gateway, drainer, timeouts),
        keepalive_timeout=_IDLE_SECONDS,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,  # It would go on inflating the rest of a body that has been refused.
        shutdown_timeout=_FLUSH_SECONDS,
    )
    await runner.setup()
    reloading = asyncio.create_task(SettingsReloader(gateway, settings_file).run())
    reloading.add_done_callback(lambda _: stop.set())
    assert runner.server is not None
    loops = (timeouts.watch(runner.server), gateway.credentials.watch(), gateway.transports.follow())
    background = [asyncio.create_task(it) for it in (*loops, gateway.load_meter.run())]
    try:
        await connections.listen(runner, settings.host, settings.port, ipv6=settings.ipv6)
        log.info("serving on port %d", settings.port)
        await stop.wait()
        if reloading.done():
            reloading.result()
        await _drain(gateway, drainer, runner.server)
    finally:
        for task in (reloading, *background):
            task.cancel()
        await runner.cleanup()
        await gateway.close()


async def _drain(gateway: Gateway, drainer: connections.ConnectionDrainer, server: web.Server) -> None:
    """Lets running requests finish. Each has `drain_seconds`, and then ends with an error."""
    gateway.draining = True
    settings = gateway.settings

    def abort_overdue(passed: float) -> None:
        if passed >= settings.drain_seconds:
            gateway.abort_requests(older_than=settings.drain_seconds)

    await drainer.drain(server, settings.stop_seconds, abort_overdue)
    gateway.abort_requests(older_than=0)
