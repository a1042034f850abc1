"""The operator's process. kopf watches, handles signals and serves the probe; the controller does the rest.

Only kopf's `on.event` handlers are used. Its other kinds put finalizers and annotations on objects.
"""

import asyncio
import gc
import itertools
import logging
import os
from typing import Any, cast

import kopf
import uvloop

from tercet_core.runtime.metrics.server import serving_metrics
from tercet_operator.autoscale.loop import PoolAutoscaler
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.pool_controller import PoolController
from tercet_operator.kube.client import KubeClient, connect
from tercet_operator.kube.kinds import WATCHED, Object
from tercet_operator.metrics import OperatorMetrics
from tercet_operator.status.poller import run_pollers
from tercet_operator.status.tool_sources import ToolSourcePoller

log = logging.getLogger(__name__)


def run() -> None:
    gc.freeze()  # Otherwise each full collection walks the imported modules.
    uvloop.run(serve(OperatorConfig.from_environment(os.environ)))


async def serve(config: OperatorConfig) -> None:
    """Runs until SIGTERM. If a watch fails for good it raises, so that the pod is restarted."""
    metrics = OperatorMetrics()
    with serving_metrics(metrics.registry, config.host, config.metrics_port, role="operator"):
        async with connect(metrics, config.request_seconds) as api, asyncio.TaskGroup() as tasks:
            controller = PoolController(api, config, metrics)
            controlling = tasks.create_task(_control(api, controller))
            await kopf.operator(
                registry=_handlers(controller, controlling),
                settings=_settings(config),
                standalone=True,
                identity=cast(Any, "tercet"),  # The default is the user's name, and a pod's uid has none.
                clusterwide=not config.namespaces,
                namespaces=config.namespaces,
                liveness_endpoint=f"http://{config.host}:{config.health_port}/healthz",
            )
            controlling.cancel()


async def _control(api: KubeClient, controller: PoolController) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(controller.run())
        await controller.synced.wait()
        for poller in (PoolAutoscaler, ToolSourcePoller):
            tasks.create_task(run_pollers(poller, api, controller.cache))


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

    @kopf.on.probe(registry=registry)
    async def reconciling(**_: Any) -> None:
        if controller.is_stuck():
            raise kopf.PermanentError("a reconcile is stuck")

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
