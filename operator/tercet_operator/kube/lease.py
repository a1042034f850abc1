"""Leader election with a Lease, so that of several operators only one writes.

A standby takes the Lease once it has seen it unchanged for its whole duration. The leader may write only for
two thirds of that after it sent its last renewal. Each measures on its own clock, so clocks need not agree.

The client library's election does not serve: it cannot give a Lease up, and its leader works on while a
renewal hangs.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from tercet_core.errors import TercetError
from tercet_operator.kube.client import KubeApiError, KubeClient
from tercet_operator.kube.kinds import LEASE, Object, ObjectRef

log = logging.getLogger(__name__)

_RELEASE_TRIES = 2
"""A renewal that was cancelled may still arrive, and make the first try conflict."""


@dataclass(frozen=True)
class LeaseConfig:
    """The Lease that operators compete for, and this one's name in it."""

    namespace: str
    name: str
    identity: str
    """The pod's name. A pod runs one operator at a time, so after a restart it need not wait for itself."""
    seconds: int = 15

    @property
    def write_seconds(self) -> float:
        """The rest of the duration is for writes that are on their way."""
        return self.seconds * 2 / 3

    @property
    def poll_seconds(self) -> float:
        return self.seconds / 15

    @property
    def request_seconds(self) -> float:
        """Short enough that one request which hangs does not interrupt the leader."""
        return self.seconds / 3


class LeaderElection:
    """One operator's part in the election."""

    def __init__(self, api: KubeClient, config: LeaseConfig) -> None:
        self.has_stood_by = False
        """Whether it has ever found the Lease held by another operator."""
        self._api = api
        self._config = config
        self._ref = ObjectRef(LEASE, config.namespace, config.name)
        self._writes_until = -math.inf

    def is_leader(self) -> bool:
        """Ask before each write. It reads the clock, so it is right even after the process was frozen."""
        return time.monotonic() < self._writes_until

    @asynccontextmanager
    async def leading(self) -> AsyncIterator[None]:
        """Waits for the Lease, renews it while the body runs, and then gives it up.

        While the API server is away, `is_leader` is false and the body runs on. If another operator has taken
        the Lease by then, the body is cancelled with a TercetError.
        """
        try:
            await self._acquire()
            log.info("leading, as the holder of %s", self._ref)
            async with asyncio.TaskGroup() as tasks:
                renewing = tasks.create_task(self._keep_renewing())
                yield
                renewing.cancel()
        except* TercetError as errors:
            raise errors.exceptions[0] from None
        finally:
            self._writes_until = -math.inf
            await self._release()

    async def _acquire(self) -> None:
        seen: Object | None = None
        expiry = -math.inf
        while True:
            try:
                lease = await self._api.get(self._ref)
                if lease and _holder(lease) in ("", self._config.identity):
                    expiry = -math.inf
                elif lease and lease != seen:  # If it is deleted, its last holder still has until the expiry.
                    if _holder(lease) != _holder(seen):
                        log.info("standing by, while %s holds %s", _holder(lease), self._ref)
                    seconds = lease["spec"].get("leaseDurationSeconds", self._config.seconds)
                    seen, expiry, self.has_stood_by = lease, time.monotonic() + seconds, True
                if time.monotonic() >= expiry:
                    await self._hold(lease)
                    return
            except KubeApiError as error:
                if error.code != HTTPStatus.CONFLICT:
                    log.warning("cannot get %s, and will try again: %s", self._ref, error)
            await asyncio.sleep(self._config.poll_seconds)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(2 * self._config.poll_seconds)
            try:
                lease = await self._api.get(self._ref)
                if lease and _holder(lease) != self._config.identity:
                    self._writes_until = -math.inf
                    raise TercetError(f"{_holder(lease) or 'another operator'} has taken {self._ref}")
                await self._hold(lease)
            except KubeApiError as error:
                log.warning("cannot renew %s, and will try again: %s", self._ref, error)

    async def _hold(self, lease: Object | None) -> None:
        sent, now = time.monotonic(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._config.identity, "leaseDurationSeconds": self._config.seconds}
        await self._replace(lease, spec | {"renewTime": now})
        self._writes_until = sent + self._config.write_seconds

    async def _release(self) -> None:
        for _ in range(_RELEASE_TRIES):
            try:
                if _holder(lease := await self._api.get(self._ref)) == self._config.identity:
                    await self._replace(lease, {"holderIdentity": ""})
                return
            except KubeApiError as error:
                if error.code != HTTPStatus.CONFLICT:
                    log.warning("cannot give up %s, so it will expire: %s", self._ref, error)
                    return

    async def _replace(self, lease: Object | None, spec: Object) -> None:
        """Conflicts unless the Lease is still as it was read. No stored object has version 1."""
        version = lease["metadata"]["resourceVersion"] if lease else "1"
        metadata = {"namespace": self._ref.namespace, "name": self._ref.name, "resourceVersion": version}
        await self._api.apply(
            {"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": metadata, "spec": spec}
        )


def _holder(lease: Object | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity") or "")
