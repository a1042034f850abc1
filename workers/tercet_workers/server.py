"""Runs a prefill or decode worker: load the models, serve, drain on SIGTERM, save the KV pages, exit."""

import asyncio
import ctypes
import logging
import os
import platform
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import uvloop

from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.grpc_server import GrpcServer
from tercet_core.runtime.metrics.registry import count_tasks
from tercet_core.runtime.metrics.server import serving_metrics
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import FLUSH_SECONDS, HANDOVER_SECONDS, WorkerSettings
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_transfer.bulk import BulkListener
from tercet_workers.models.loading import LoadedModel, load_models
from tercet_workers.models.switcher import ModelSwitcher
from tercet_workers.service.cache_feed import CacheFeed
from tercet_workers.service.grpc_services import WorkerHealthService, WorkerService, serving_status
from tercet_workers.service.worker import ModelWorker

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DRAIN_POLL_SECONDS = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 32 << 20


def run(settings: WorkerSettings) -> None:
    for number in _STOP_SIGNALS:
        # Nothing needs saving yet, and an orderly exit would wait for the threads of a download.
        signal.signal(number, lambda *_: os._exit(0))
    metrics = WorkerMetrics(settings.role)
    credentials = PoolCredentials.for_server(settings.trust, settings.host)

    async def serve_until_signalled(models: Sequence[LoadedModel]) -> None:
        stop = asyncio.Event()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve(settings, models, metrics, stop, credentials)

    with serving_metrics(
        metrics.registry, settings.host, settings.metrics_port, pool=settings.pool, role=settings.role
    ):
        models = load_models(settings, lambda fault: metrics.weights.faults[fault].inc())
        _keep_freed_buffers()
        uvloop.run(serve_until_signalled(models))


def _keep_freed_buffers() -> None:
    """By default glibc returns a handoff's buffers after every page, and page faults then outlast the wire.

    Call this before gRPC starts its threads, or each gets an arena that keeps as much again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


async def serve(
    settings: WorkerSettings,
    models: Sequence[LoadedModel],
    metrics: WorkerMetrics,
    stop: asyncio.Event,
    credentials: PoolCredentials | None = None,
) -> None:
    """Serve until `stop` is set, then drain. An error in an engine's loop ends the process."""
    credentials = credentials or PoolCredentials(settings.trust)
    count_tasks(metrics.tasks)
    compute = ThreadPoolExecutor(1, thread_name_prefix="compute")
    cache_feed = CacheFeed()
    store = OffloadStore(settings, metrics.cache, cache_feed.changed)
    await store.refresh()
    switcher = ModelSwitcher(models, settings.weight_bytes, metrics.weights)
    leases = switcher.leases if len(models) > 1 else [None]
    engines = [
        Engine(model, compute, store, metrics.model(model.info.name), settings, lease)
        for model, lease in zip(models, leases, strict=True)
    ]
    worker = ModelWorker(settings.role, engines, switcher, cache_feed, metrics, credentials)
    listener = BulkListener(settings.host, encrypts=credentials.tls is not None)
    service, health = WorkerService(worker, listener), WorkerHealthService(worker)
    grpc_server = GrpcServer(
        settings, credentials, lambda it: it.add_generic_rpc_handlers([service.handler()]), health
    )
    background = worker.peers.close_idle(), switcher.run_swaps(), store.run_refreshing(), credentials.watch()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(it) for it in (*(engine.run() for engine in engines), *background)]
        async with grpc_server:
            await stop.wait()
            await health.set("", serving_status(False))
            await _drain(worker, service, settings.drain_seconds)
        for task in tasks:
            task.cancel()
    listener.close()
    compute.shutdown(wait=False)
    await store.flush(chain.from_iterable(engine.cache.hot.read_all() for engine in engines), FLUSH_SECONDS)
    store.close()


async def _drain(worker: ModelWorker, service: WorkerService, seconds: float) -> None:
    """Refuse new work and let sequences finish. Hand the rest back, and wait until their KV is fetched."""
    worker.draining = True
    for session in service.sessions:
        session.send_update()
    await _wait_for(lambda: all(engine.idle for engine in worker.engines), seconds)
    for session in service.sessions:
        session.hand_back()
    await _wait_for(lambda: not any(session.handed_back for session in service.sessions), HANDOVER_SECONDS)
    if unfetched := sum(len(session.handed_back) for session in service.sessions):
        log.warning("other workers did not fetch the pages of %d sequences in time", unfetched)
    for session in service.sessions:
        session.end()


async def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
