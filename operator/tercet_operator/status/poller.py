"""A task for each pool whose pods must be asked something again and again, apart from reconcile."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from http import HTTPStatus
from typing import ClassVar

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.resources.pool import PoolSpec
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import POOL

log = logging.getLogger(__name__)


class PoolPoller(ABC):
    """Lives as long as its pool concerns it. What it remembers may be lost."""

    purpose: ClassVar[str]
    """For the log, as a verb whose object is the pool."""

    def __init__(self, cache: InformerCache, pool: CachedObject) -> None:
        self._cache = cache
        self._ref = pool.ref
        self._uid: str = pool.metadata["uid"]
        self._parsed: tuple[int, PoolSpec | None] = (0, None)

    @abstractmethod
    async def turn(self) -> None: ...

    async def run(self, pause: float) -> None:
        """Whatever goes wrong, the next turn starts again from how things are."""
        while True:
            try:
                await self.turn()
            except KubeApiError as error:
                if error.code != HTTPStatus.CONFLICT:
                    log.warning("cannot %s %s, and will try again: %s", self.purpose, self._ref, error)
            except Exception:
                log.exception("cannot %s %s, and will try again", self.purpose, self._ref)
            await asyncio.sleep(pause)

    def _current(self) -> tuple[CachedObject, PoolSpec] | None:
        pool = self._cache.get(self._ref)
        if pool is None or pool.metadata["uid"] != self._uid:
            return None
        if self._parsed[0] != (generation := pool.metadata["generation"]):
            try:
                self._parsed = generation, parse_pool(pool.body | {"status": {}}).spec
            except ManifestError:
                self._parsed = generation, None  # Reconcile says what is wrong with it.
        spec = self._parsed[1]
        return (pool, spec) if spec else None


async def run_pollers(
    cache: InformerCache,
    concerns: Callable[[CachedObject], bool],
    follower: Callable[[CachedObject], PoolPoller],
    pause: float,
) -> None:
    """Until cancelled."""
    running: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            staying = (pool for pool in cache.all(POOL) if "deletionTimestamp" not in pool.metadata)
            pools = {pool.metadata["uid"]: pool for pool in staying if concerns(pool)}
            for uid in running.keys() - pools.keys():
                running.pop(uid).cancel()
            for uid in pools.keys() - running.keys():
                running[uid] = tasks.create_task(follower(pools[uid]).run(pause))
            await asyncio.sleep(pause / 2)
