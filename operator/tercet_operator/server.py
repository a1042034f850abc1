"""The operator's process. Once it leads, kopf watches and handles signals, and the controller does the rest.

Only kopf's `on.event` handlers are used. Its other kinds put finalizers and annotations on objects.
"""

import asyncio
import gc
import itertools
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any, cast

import kopf
import uvloop
from aiohttp import web

from tercet_core.runtime.metrics.server import serving_metrics
from tercet_core.runtime.sockets import listening_socket
from tercet_operator.autoscale.loop import PoolAutoscaler
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.pool_controller import PoolController
from tercet_operator.kube.client import KubeClient, connect
from tercet_operator.kube.kinds import WATCHED, Object
from tercet_operator.kube.lease import LeaderElection
from tercet_operator.metrics import OperatorMetrics
from tercet_operator.status.poller import run_pollers
from tercet_operator.status.tool_sources import ToolSourcePoller

log = logging.getLogger(__name__)


def run() -> None:
    gc.freeze()  # Otherwise each full collection walks the imported modules.
    uvloop.run(serve(OperatorConfig.from_environment(os.environ)))


async def serve(config: OperatorConfig) -> None:
    """Runs until SIGTERM. It raises if a watch fails for good or the Lease is taken, and is restarted."""
    for number in (signal.SIGTERM, signal.SIGINT):  # kopf replaces these. A standby has nothing to finish.
        asyncio.get_running_loop().add_signal_handler(number, os._exit, 0)
    metrics = OperatorMetrics()
    async with AsyncExitStack() as stack:
        stack.enter_context(
            serving_metrics(metrics.registry, config.host, config.metrics_port, role="operator")
        )
        election = None
        if lease := config.lease:
            # On its own connections, so that a renewal never waits behind the pools' requests.
            lease_api = await stack.enter_async_context(connect(None, lease.request_seconds))
            election = LeaderElection(lease_api, lease)
        is_leader = election.is_leader if election else lambda: True
        metrics.leader.set_function(is_leader)
        metrics.each_pool.is_current = is_leader
        api = await stack.enter_async_context(connect(metrics, config.request_seconds, is_leader))
        controller = PoolController(api, config, metrics)
        await stack.enter_async_context(_serving_probe(config, controller, election))
        # A standby lists and watches nothing, so a new leader starts from the current state.
        async with election.leading() if election else nullcontext():
            await _operate(api, config, controller)


async def _operate(api: KubeClient, config: OperatorConfig, controller: PoolController) -> None:
    async with asyncio.TaskGroup() as tasks:
        controlling = tasks.create_task(_control(api, controller))
        await kopf.operator(
            registry=_handlers(controller, controlling),
            settings=_settings(config),
            standalone=True,
            identity=cast(Any, "tercet"),  # The default is the user's name, and a pod's uid has none.
            clusterwide=not config.namespaces,
            namespaces=config.namespaces,
        )
        controlling.cancel()


async def _control(api: KubeClient, controller: PoolController) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(controller.run())
        await controller.synced.wait()
        for poller in (PoolAutoscaler, ToolSourcePoller):
            tasks.create_task(run_pollers(poller, api, controller.cache))


@asynccontextmanager
async def _serving_probe(
    config: OperatorConfig, controller: PoolController, election: LeaderElection | None
) -> AsyncIterator[None]:
    """`/healthz` passes once the operator stands by or has listed all that it watches, unless it is stuck."""

    async def check(_: web.BaseRequest) -> web.Response:
        if not (controller.synced.is_set() or (election and election.has_stood_by)):
            return web.Response(status=503, text="starting")
        return (
            web.Response(status=500, text="a reconcile is stuck") if controller.is_stuck() else web.Response()
        )

    runner = web.ServerRunner(web.Server(check, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listening_socket(config.host, config.health_port)).start()
        yield
    finally:
        await runner.cleanup()


def _handlers(controller: PoolController, controlling: asyncio.Task[None]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.startup(registry=registry)
    async def wait_for_kinds(**_: Any) -> None:
        # kopf looks for kinds once, and Helm may start the operator before the CRDs are served.
        await controller.synced.wait()
        log.info("watching pools")

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        controlling.cancel()

    async def observe(event: kopf.RawEvent, **_: Any) -> None:
        controller.observe(cast(Object, event["object"]), deleted=event["type"] == "DELETED")

    for kind in WATCHED:
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)(observe)
    return registry


class _NoHistory(kopf.DiffBaseStorage):
    """A diff base that stores nothing. kopf's default copies each object for handlers we do not use."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _settings(config: OperatorConfig) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # It would need the right to watch all CRDs and namespaces.
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoHistory()
    settings.networking.request_timeout = config.request_seconds
    # By default kopf exits a minute into an outage, and the restarts' back-off would outlast the outage.
    settings.networking.error_backoffs = itertools.repeat(config.retry_seconds)
    settings.watching.server_timeout = config.watch_seconds
    settings.watching.inactivity_timeout = config.watch_seconds * 1.25
    settings.watching.chunk_size = 250
    for kind in WATCHED:
        if kind.label_selector:
            settings.watching.label_selectors[kind.api_version, kind.plural] = kind.label_selector
    return settings
