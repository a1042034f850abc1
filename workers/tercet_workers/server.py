"""A worker process's life: load the models, serve, drain on SIGTERM, save its pages, exit."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import grpc
import uvloop
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from tercet_core.errors import TercetError
from tercet_core.metrics import serving_metrics
from tercet_core.metrics.worker import WorkerMetrics
from tercet_core.settings import FLUSH_SECONDS, WorkerSettings
from tercet_proto.transport import SERVER_OPTIONS, join_address
from tercet_workers.bulk import Listener
from tercet_workers.engine import Engine
from tercet_workers.heap import keep_freed_buffers
from tercet_workers.holdings import Holdings
from tercet_workers.model import Model, load_models
from tercet_workers.service import HealthService, WorkerService, serving_status
from tercet_workers.sharing import Sharing
from tercet_workers.tiers.store import Store
from tercet_workers.worker import Worker

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_CLOSING_SECONDS = 1.0
_DRAIN_POLL_SECONDS = 0.05


def run(settings: WorkerSettings) -> None:
    for number in _STOP_SIGNALS:
        # Nothing needs saving yet, and an orderly exit would wait for the threads of a download.
        signal.signal(number, lambda *_: os._exit(0))
    metrics = WorkerMetrics(settings.role)
    with serving_metrics(
        metrics.registry, settings.host, settings.metrics_port, pool=settings.pool, role=settings.role
    ):
        models = load_models(settings, lambda fault: metrics.weights.faults[fault].inc())
        keep_freed_buffers()
        uvloop.run(_serve_until_signalled(settings, models, metrics))


async def _serve_until_signalled(
    settings: WorkerSettings, models: Sequence[Model], metrics: WorkerMetrics
) -> None:
    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve(settings, models, metrics, stop)


async def serve(
    settings: WorkerSettings, models: Sequence[Model], metrics: WorkerMetrics, stop: asyncio.Event
) -> None:
    """Serve until `stop` is set, then drain. An error in an engine's loop ends the process."""
    compute = ThreadPoolExecutor(1, thread_name_prefix="compute")
    holdings = Holdings()
    store = Store(settings, metrics.cache, holdings.changed)
    await store.refresh()
    sharing = Sharing(models, settings.weight_bytes, metrics.weights)
    shares = sharing.shares if len(models) > 1 else [None]
    engines = [
        Engine(model, compute, store, metrics.model(model.info.name), settings, share)
        for model, share in zip(models, shares, strict=True)
    ]
    worker = Worker(settings.role, engines, sharing, holdings, metrics)
    listener = Listener(settings.host)
    service, health = WorkerService(worker, listener), HealthService(worker)
    server = _bind(join_address(settings.host, settings.port), service, health)
    async with asyncio.TaskGroup() as group:
        loops = [group.create_task(engine.run()) for engine in engines]
        loops.append(group.create_task(worker.peers.close_idle()))
        loops.append(group.create_task(sharing.switch_weights()))
        loops.append(group.create_task(store.keep_fresh()))
        try:
            await server.start()
            log.info("serving on port %d", settings.port)
            await stop.wait()
            await health.set("", serving_status(False))
            await _drain(worker, service, settings.drain_seconds)
        finally:
            await server.stop(_CLOSING_SECONDS)
            listener.close()
        for loop in loops:
            loop.cancel()
    compute.shutdown(wait=False)
    await store.flush(chain.from_iterable(engine.cache.hot_pages() for engine in engines), FLUSH_SECONDS)
    store.close()


def _bind(address: str, service: WorkerService, health: HealthService) -> grpc.aio.Server:
    server = grpc.aio.server(handlers=[service.handler()], options=SERVER_OPTIONS)
    add_HealthServicer_to_server(health, server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise TercetError(f"cannot listen on {address}; is the port in use?") from None
    return server


async def _drain(worker: Worker, service: WorkerService, seconds: float) -> None:
    """Take nothing new and let sequences finish. Those that do not are handed back to their gateways."""
    worker.draining = True
    for session in service.sessions:
        session.send_update()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not all(engine.idle for engine in worker.engines):  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
    for session in service.sessions:
        session.end()
