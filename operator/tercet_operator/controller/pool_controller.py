"""Decides when a pool is reconciled: on any event that concerns it, after a failure, and at each resync."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.reconciler import PoolReconciler
from tercet_operator.controller.workqueue import WorkQueue
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError, KubeClient
from tercet_operator.kube.kinds import ACCELERATOR, POOL, WATCHED, Kind, Object, ObjectRef
from tercet_operator.kube.scope import PoolScope
from tercet_operator.metrics import OperatorMetrics, PoolState
from tercet_operator.status.pod_reports import new_session
from tercet_operator.status.ready import is_ready
from tercet_operator.status.writer import status_of

log = logging.getLogger(__name__)

_CONCURRENCY = 16


class PoolController:
    """The controller of InferencePools. It owns the cache, the work queue and a reconciler for each pool."""

    def __init__(self, api: KubeClient, config: OperatorConfig, metrics: OperatorMetrics) -> None:
        self.synced = asyncio.Event()
        """Set once every kind has been listed. Until then, a missing object may only be unseen."""
        self._api = api
        self._config = config
        self._metrics = metrics
        self.cache = InformerCache()
        self._session = new_session()
        self._queue = WorkQueue(self._attempt)
        self._reconcilers: dict[ObjectRef, PoolReconciler] = {}
        metrics.queued_pools.set_function(self._queue.__len__)
        metrics.pools.labels("true").set_function(lambda: sum(it.ready for it in self._states()))
        metrics.pools.labels("false").set_function(lambda: sum(not it.ready for it in self._states()))
        metrics.each_pool.source = self._states

    async def run(self) -> None:
        async with self._session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_in_sync())
            await self.synced.wait()
            tasks.create_task(self._queue.run(_CONCURRENCY))

    def observe(self, obj: Object, *, deleted: bool) -> None:
        versions = self.cache.record(obj, deleted=deleted)
        if self._is_echo_of_failure(versions):
            return
        for cached in versions:
            if cached.ref.kind == ACCELERATOR:
                self._queue_all()
            elif cached.pool:
                self._queue.add(cached.pool)

    def is_stuck(self) -> bool:
        return self._queue.longest_run() > self._config.stuck_seconds

    def _is_echo_of_failure(self, versions: list[CachedObject]) -> bool:
        """Whether the event is only the status write of a failed reconcile.

        The error's text may differ on each try, so such an event must not cut the back-off short.
        """
        match versions:
            case [old, new] if new.ref.kind == POOL and old.fingerprint == new.fingerprint:
                return self._queue.is_backing_off(new.ref)
        return False

    async def _keep_in_sync(self) -> None:
        while True:
            try:
                for kind in WATCHED:
                    await self.cache.replace(kind, self._list(kind))
            except KubeApiError as error:
                log.warning("cannot list %s, and will try again: %s", kind.plural, error)
                await asyncio.sleep(self._config.retry_seconds)
            else:
                self.synced.set()
                self._queue_all()
                await asyncio.sleep(self._config.resync_seconds)

    async def _list(self, kind: Kind) -> AsyncIterator[Object]:
        namespaces = self._config.namespaces if kind.namespaced else ()
        for namespace in namespaces or (None,):
            try:
                async for obj in self._api.list(kind, namespace):
                    yield obj
            except KubeApiError as error:
                if error.code != HTTPStatus.NOT_FOUND or not kind.served_since:
                    raise

    def _queue_all(self) -> None:
        for ref in {pool.ref for pool in self.cache.all(POOL)} | self._reconcilers.keys():
            self._queue.add(ref)

    async def _attempt(self, ref: ObjectRef) -> bool:
        """Reconciles one pool. It catches every error, so that the other pools carry on."""
        result = "error"
        try:
            with self._metrics.reconcile_duration.time():
                result = "ok" if await self._reconcile(ref) else "error"
        except KubeApiError as error:
            if error.code == HTTPStatus.CONFLICT:
                result = "outdated"
            else:
                log.warning("%s will be tried again: %s", ref, error)
        except Exception:
            log.exception("%s will be tried again", ref)
        self._metrics.reconciles.labels(result).inc()
        return result == "ok"

    async def _reconcile(self, ref: ObjectRef) -> bool:
        pool = self.cache.get(ref)
        if pool is None or pool.is_deleting:
            self._reconcilers.pop(ref, None)  # Kubernetes removes the children, by their owner references.
            return True
        if ref not in self._reconcilers or self._reconcilers[ref].scope.uid != pool.uid:
            scope = PoolScope(self._api, self.cache, ref, pool.uid)
            self._reconcilers[ref] = PoolReconciler(scope, self._session, self._config)
        result = await self._reconcilers[ref].reconcile(pool)
        if result.requeue_after is not None:
            self._queue.add_after(ref, result.requeue_after)
        if result.succeeded and self.cache.get(ref) is not pool:
            self._queue.add(ref)  # An event during this run may have been dropped as the echo of a failure.
        return result.succeeded

    def _states(self) -> Iterator[PoolState]:
        for pool in self.cache.all(POOL):
            status = status_of(pool)
            ready = is_ready(status, pool.metadata["generation"])
            yield PoolState(pool.metadata["namespace"], pool.metadata["name"], ready, status)
