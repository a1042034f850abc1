"""When a pool is reconciled: on any event that concerns it, after a failure, and at each resync."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.reconciler import PoolReconciler
from tercet_operator.controller.workqueue import WorkQueue
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError, KubeClient
from tercet_operator.kube.kinds import ACCELERATOR, POOL, WATCHED, Kind, ObjectRef
from tercet_operator.metrics import OperatorMetrics, PoolState
from tercet_operator.render import Object
from tercet_operator.status.pod_reports import new_session
from tercet_operator.status.ready import is_ready
from tercet_operator.status.writer import status_of

log = logging.getLogger(__name__)

_CONCURRENCY = 16


class PoolController:
    def __init__(self, api: KubeClient, config: OperatorConfig, metrics: OperatorMetrics) -> None:
        self.synced = asyncio.Event()
        """Set once every kind has been listed. Until then, a missing object may only be unseen."""
        self._api = api
        self._config = config
        self._metrics = metrics
        self._cache = InformerCache()
        self._session = new_session()
        self._queue = WorkQueue(self._attempt)
        self._reconcilers: dict[ObjectRef, PoolReconciler] = {}
        metrics.queued_pools.set_function(self._queue.__len__)
        metrics.pools.labels("true").set_function(lambda: self._readiness().count(True))
        metrics.pools.labels("false").set_function(lambda: self._readiness().count(False))
        metrics.each_pool.source = self._states

    @property
    def cache(self) -> InformerCache:
        return self._cache

    async def run(self) -> None:
        async with self._session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_in_sync())
            await self.synced.wait()
            tasks.create_task(self._queue.run(_CONCURRENCY))

    def observe(self, obj: Object, *, deleted: bool) -> None:
        versions = self._cache.record(obj, deleted=deleted)
        if self._is_echo_of_failure(versions):
            return
        for seen in versions:
            if seen.ref.kind == ACCELERATOR:
                self._queue_all()
            elif seen.pool:
                self._queue.add(seen.pool)

    def is_stuck(self) -> bool:
        return self._queue.longest_run() > self._config.stuck_seconds

    def _is_echo_of_failure(self, versions: list[CachedObject]) -> bool:
        """A refusal may be worded anew each time, so reporting it must not cut the pause before a retry."""
        match versions:
            case [old, new] if new.ref.kind == POOL and old.fingerprint == new.fingerprint:
                return self._queue.is_backing_off(new.ref)
        return False

    async def _keep_in_sync(self) -> None:
        while True:
            try:
                for kind in WATCHED:
                    await self._cache.replace(kind, self._list(kind))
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
            async for obj in self._api.list(kind, namespace):
                yield obj

    def _queue_all(self) -> None:
        for ref in {pool.ref for pool in self._cache.all(POOL)} | self._reconcilers.keys():
            self._queue.add(ref)

    async def _attempt(self, ref: ObjectRef) -> bool:
        """Whatever goes wrong with one pool, the others carry on."""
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
        pool = self._cache.get(ref)
        if pool is None or "deletionTimestamp" in pool.metadata:
            self._reconcilers.pop(ref, None)  # Kubernetes removes the children, by their owner references.
            return True
        if ref not in self._reconcilers or self._reconcilers[ref].uid != pool.metadata["uid"]:
            self._reconcilers[ref] = PoolReconciler(self._api, self._cache, self._session, self._config, pool)
        outcome = await self._reconcilers[ref].reconcile(pool)
        if outcome.again_after is not None:
            self._queue.add_after(ref, outcome.again_after)
        if outcome.succeeded and self._cache.get(ref) is not pool:
            self._queue.add(ref)  # What came meanwhile may have been taken for the echo of a failure.
        return outcome.succeeded

    def _readiness(self) -> list[bool]:
        return [pool.ready for pool in self._states()]

    def _states(self) -> Iterator[PoolState]:
        for pool in self._cache.all(POOL):
            status = status_of(pool)
            ready = is_ready(status, pool.metadata["generation"])
            yield PoolState(pool.metadata["namespace"], pool.metadata["name"], ready, status)
