"""Keeps a pool's processes running until a signal stops them.

If a child ends before the pool has first been ready, the pool stops: the cause is nearly always in the
manifest or the machine, and would recur. After that, a child is restarted at the same address.
"""

import asyncio
import signal
import sys
import time
from asyncio.subprocess import Process
from collections.abc import Callable, Sequence
from contextlib import suppress

from tercet.common.signals import stop_signals
from tercet.local.child import ChildProcess
from tercet.local.processes import LOOPBACK, ProcessPlan, connect_address
from tercet_core.errors import TercetError
from tercet_core.settings.process import FLUSH_SECONDS, WorkerSettings

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 30.0
STABLE_SECONDS = 60.0
_EXIT_SECONDS = 2.0
_SLOW_EXIT_SECONDS = 15.0
"""Third-party servers and tool workers have processes of their own to stop, and files to remove."""
_SAVE_SECONDS = FLUSH_SECONDS + 2 * _EXIT_SECONDS
"""A worker closes its server before the flush, whose last write may start just before the time is up."""
_POLL_SECONDS = 0.05
_DUPLICATE_SIGNAL_SECONDS = 1.0
"""make forwards a signal that its process group also got. A second signal this soon is that duplicate."""


def restart_delay(last_delay: float, lived_seconds: float) -> float:
    """The delay doubles while a child keeps ending within `STABLE_SECONDS`."""
    if lived_seconds >= STABLE_SECONDS:
        return FIRST_DELAY_SECONDS
    return min(max(2 * last_delay, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)


class ProcessSupervisor:
    """Starts, restarts and stops the processes of a `ProcessPlan`."""

    def __init__(
        self,
        plan: ProcessPlan,
        on_ready: Callable[[Sequence[ChildProcess]], None],
        gateway: Process | None = None,
    ) -> None:
        self._gateway = ChildProcess(plan.gateway, gateway)
        self._workers = [ChildProcess(spec) for spec in plan.workers]
        self._children = [self._gateway, *self._workers]
        self._stop_seconds = plan.gateway.settings.stop_seconds
        self._on_ready = on_ready
        self._was_ready = False
        self._stopping = asyncio.Event()
        self._stopping_since = 0.0
        self._killed = False
        self._failure: TercetError | None = None

    async def run(self) -> None:
        """Returns once every child has ended. Raises the cause if the pool could not start."""
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        async with asyncio.TaskGroup() as group:
            for child in self._children:
                group.create_task(self._keep_running(child))
            announcement = group.create_task(self._announce_when_ready())
            await self._stopping.wait()
            announcement.cancel()
            # The gateway goes first: its requests need the workers to finish.
            await self._gateway.stop(_EXIT_SECONDS + (self._stop_seconds if self._was_ready else 0))
            await self._stop_workers()
        if self._failure:
            raise self._failure

    async def _stop_workers(self) -> None:
        saving = [worker for worker in self._workers if self._was_ready and _has_cold_tier(worker)]
        if saving and not self._killed:
            _notify(f"saving KV pages to disk, for up to {FLUSH_SECONDS:g} s; Ctrl-C again skips that")
        await asyncio.gather(
            *(it.stop(_SAVE_SECONDS if it in saving else _exit_seconds(it)) for it in self._workers)
        )

    def _on_signal(self) -> None:
        if not self._stopping.is_set():
            _notify("stopping")
            self._stop()
        elif time.monotonic() - self._stopping_since > _DUPLICATE_SIGNAL_SECONDS:
            self._killed = True
            for child in self._children:
                child.send(signal.SIGKILL)

    def _stop(self, failure: TercetError | None = None) -> None:
        self._failure, self._stopping_since = failure, time.monotonic()
        self._stopping.set()

    async def _keep_running(self, child: ChildProcess) -> None:
        delay = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            end = await self._run_once(child)
            if self._stopping.is_set():
                return
            if not self._was_ready:
                self._stop(end)
                return
            delay = restart_delay(delay, time.monotonic() - started)
            _notify(f"{end}; starting it again in {delay:g} s")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)

    async def _run_once(self, child: ChildProcess) -> TercetError:
        try:
            await child.start()
        except TercetError as error:
            return error
        if self._stopping.is_set():  # The others were stopped while this one had no process yet.
            child.send(signal.SIGKILL)
        return await child.run()

    async def _announce_when_ready(self) -> None:
        settings = self._gateway.spec.settings
        while not await _is_ready(connect_address(settings.host), settings.port):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._was_ready = True
        self._on_ready(self._children)


def _has_cold_tier(worker: ChildProcess) -> bool:
    settings = worker.spec.settings
    return isinstance(settings, WorkerSettings) and bool(settings.cold_bytes)


def _exit_seconds(worker: ChildProcess) -> float:
    return _SLOW_EXIT_SECONDS if worker.spec.program or worker.spec.role == "tools" else _EXIT_SECONDS


async def _is_ready(host: str, port: int) -> bool:
    """The gateway is ready once it has reached every worker. A bare socket ignores any proxy settings."""
    try:
        async with asyncio.timeout(_EXIT_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            try:
                writer.write(f"GET /readyz HTTP/1.0\r\nHost: {LOOPBACK}:{port}\r\n\r\n".encode())
                return (await reader.read()).split()[1:2] == [b"200"]
            finally:
                writer.close()
    except OSError:
        return False


def _notify(message: str) -> None:
    with suppress(OSError):
        print(f"tercet: {message}", file=sys.stderr, flush=True)
