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
from tercet_gateway.http.app import make_app
from tercet_gateway.http.connections import (
    ClientTimeouts,
    ConnectionDrainer,
    listen,
    redact_malformed_request,
)
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.reload import SettingsReloader, keys_for

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
_IDLE_SECONDS = 630.0
"""Longer than load balancers keep an idle connection, so that none is closed as they reuse it."""


def run(settings: GatewaySettings, settings_file: Path | None) -> None:
    raise_open_file_limit()
    logging.getLogger("aiohttp.server").addFilter(redact_malformed_request)
    metrics = GatewayMetrics()
    with serving_metrics(
        metrics.registry,
        settings.metrics_host or settings.host,
        settings.metrics_port,
        metrics.pages,
        pool=settings.pool,
        role="gateway",
    ):
        uvloop.run(_serve_until_signalled(settings, settings_file, metrics))


async def _serve_until_signalled(
    settings: GatewaySettings, settings_file: Path | None, metrics: GatewayMetrics
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve(settings, settings_file, metrics, stop)


async def serve(
    settings: GatewaySettings, settings_file: Path | None, metrics: GatewayMetrics, stop: asyncio.Event
) -> None:
    """Serve until `stop` is set, then drain. A model that cannot be loaded at the start is an error."""
    gateway, drainer = Gateway(settings, keys_for(settings), metrics), ConnectionDrainer()
    timeouts = ClientTimeouts(metrics.dropped_clients.inc)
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
    reloading = asyncio.create_task(_load_and_reload(gateway, settings_file))
    reloading.add_done_callback(lambda _: stop.set())
    assert runner.server is not None
    loops = (timeouts.watch(runner.server), gateway.credentials.watch(), gateway.transports.follow())
    background = [asyncio.create_task(it) for it in loops]
    try:
        await listen(runner, settings.host, settings.port)
        log.info("serving on port %d", settings.port)
        await stop.wait()
        if reloading.done():
            reloading.result()
        await _drain(gateway, drainer, runner)
    finally:
        for task in (reloading, *background):
            task.cancel()
        await runner.cleanup()
        await gateway.close()


async def _load_and_reload(gateway: Gateway, settings_file: Path | None) -> None:
    await gateway.models.first_load()
    await SettingsReloader(gateway, settings_file).run()


async def _drain(gateway: Gateway, drainer: ConnectionDrainer, runner: web.AppRunner) -> None:
    """Lets running requests finish. Each has `drain_seconds`, and then ends with an error."""
    gateway.draining = True
    settings = gateway.settings

    def abort_overdue(passed: float) -> None:
        if passed >= settings.drain_seconds:
            gateway.abort_requests(older_than=settings.drain_seconds)

    assert runner.server is not None
    await drainer.drain(runner.server, settings.stop_seconds, abort_overdue)
    gateway.abort_requests(older_than=0)
