"""Runs a polling task for each pool, beside reconcile. Autoscaling and `status.toolSources` use one each."""

import asyncio
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from http import HTTPStatus
from typing import ClassVar

import aiohttp

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.resources.pool import PoolSpec
from tercet_core.settings.reports import POLL_SECONDS
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError, KubeClient
from tercet_operator.kube.kinds import POOL
from tercet_operator.kube.scope import PoolScope
from tercet_operator.status.pod_reports import new_session

log = logging.getLogger(__name__)


@dataclass
class PoolPoller(ABC):
    """A task that polls one pool's pods at an interval. All its state may be lost safely."""

    purpose: ClassVar[str]
    """For the log: a verb whose object is the pool."""

    _scope: PoolScope
    _session: aiohttp.ClientSession
    _parsed: tuple[int, PoolSpec | None] = (0, None)
    """The last generation that was parsed, and its spec."""

    @staticmethod
    @abstractmethod
    def applies_to(pool: CachedObject) -> bool:
        """Whether the pool needs this poller now."""

    @abstractmethod
    async def poll(self) -> None: ...

    async def run(self) -> None:
        """Polls until cancelled. An error is logged, and the next poll starts from the current state."""
        while True:
            try:
                await self.poll()
            except KubeApiError as error:
                if error.code != HTTPStatus.CONFLICT:
                    log.warning("cannot %s %s, and will try again: %s", self.purpose, self._scope.ref, error)
            except Exception:
                log.exception("cannot %s %s, and will try again", self.purpose, self._scope.ref)
            await asyncio.sleep(POLL_SECONDS)

    def _current(self) -> tuple[CachedObject, PoolSpec] | None:
        """The pool and its spec. None if it is gone or invalid."""
        pool = self._scope.cache.get(self._scope.ref)
        if pool is None or pool.uid != self._scope.uid:
            return None
        if self._parsed[0] != (generation := pool.metadata["generation"]):
            try:
                self._parsed = generation, parse_pool(pool.body | {"status": {}}).spec
            except ManifestError:
                self._parsed = generation, None  # Reconcile reports what is wrong with it.
        spec = self._parsed[1]
        return (pool, spec) if spec else None


async def run_pollers(poller: type[PoolPoller], client: KubeClient, cache: InformerCache) -> None:
    """Keeps one poller running for each pool that needs it, until cancelled."""
    running: dict[str, asyncio.Task[None]] = {}
    async with new_session() as session, asyncio.TaskGroup() as tasks:
        while True:
            pools = {it.uid: it.ref for it in cache.all(POOL) if not it.is_deleting and poller.applies_to(it)}
            for uid in running.keys() - pools.keys():
                running.pop(uid).cancel()
            for uid in pools.keys() - running.keys():
                scope = PoolScope(client, cache, pools[uid], uid)
                running[uid] = tasks.create_task(poller(scope, session).run())
            await asyncio.sleep(POLL_SECONDS / 2)
