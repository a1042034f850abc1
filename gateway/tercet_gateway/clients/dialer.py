"""Chooses the transport for each attempt on a worker, logs each new failure, and detects a silent stream."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import grpc

from tercet_core.runtime.tls import certificate_fault
from tercet_gateway.clients.transports import WorkerTransport, WorkerTransports
from tercet_proto.transport import SECRET_REFUSED, SILENCE_SECONDS, describe_rpc_error

log = logging.getLogger(__name__)

STARTING_SECONDS = 20.0
"""A worker that has just been listed may still be loading, so its failures are not logged for this long."""
_WAIT_SECONDS = 0.25
_TICK_SECONDS = 0.5
_NOT_LISTENING = "it refuses connections"
_Update = TypeVar("_Update")


class Dialer:
    """Tries the gateway's transports in order on one worker. The client reports how each attempt went."""

    transport: WorkerTransport
    """The transport of the latest attempt."""

    def __init__(self, name: str, transports: WorkerTransports) -> None:
        self.name = name
        self.error = "it has not answered yet"
        """Why the worker is not connected. Empty while it is."""
        self._transports = transports
        self._failures: dict[WorkerTransport, str] = {}
        """Why each transport that was tried in this round failed."""
        self._logged_reason = ""
        self._quiet_until = time.monotonic() + STARTING_SECONDS

    async def attempts(self, wanted: Callable[[], object]) -> AsyncIterator[WorkerTransport]:
        """Yields a transport for each attempt, while `wanted`. Call `on_failed` before taking the next."""
        while wanted():
            if usable := self._transports.usable:
                self.transport = next((it for it in usable if it not in self._failures), usable[0])
                yield self.transport
            else:
                self._end_round("; ".join(it.error for it in self._transports.listed), listed=True)
                await asyncio.sleep(_WAIT_SECONDS)

    async def read(
        self,
        stream: "grpc.aio.UnaryStreamCall[Any, _Update] | grpc.aio.StreamStreamCall[Any, _Update]",
        on_update: Callable[[_Update], str | None],
        wanted: Callable[[], object],
        on_tick: Callable[[], None] = lambda: None,
    ) -> str:
        """Reads a stream while it is `wanted`, and returns why it ended. `on_update` may return a reason too.

        Silence is counted in ticks, so that a pause of this process is not blamed on the worker.
        """
        silent_ticks = 0

        async def read_updates() -> str:
            nonlocal silent_ticks
            try:
                async for update in stream:
                    silent_ticks = 0
                    if reason := on_update(update):
                        return reason
            except grpc.aio.AioRpcError as error:  # A task that kept it would keep the channel connecting.
                return describe_rpc_error(error, connected=not self.error)
            return "it ended the session"

        reader = asyncio.create_task(read_updates())
        try:
            while self.transport.listed and wanted():
                await asyncio.wait([reader], timeout=_TICK_SECONDS)
                if reader.done():
                    return reader.result()
                on_tick()
                silent_ticks += 1
                if silent_ticks * _TICK_SECONDS >= SILENCE_SECONDS:
                    return f"it did not answer for {SILENCE_SECONDS:g} s"
            return "it or its transport is no longer listed"
        finally:
            reader.cancel()
            stream.cancel()

    def on_connected(self) -> None:
        log.info("connected to %s", self.name)
        self.error, self._quiet_until = "", 0.0

    def on_failed(self, reason: str, *, listed: bool, draining: bool = False) -> None:
        """An attempt has failed, or its connection has ended."""
        reason = reason or "it gave no reason"  # An empty `error` would mean connected.
        if not self.error:
            self._end_round(reason, listed=listed, draining=draining)
        elif (reason := _in_plain_words(reason)) in (_NOT_LISTENING, SECRET_REFUSED):
            self._end_round(reason, listed=listed)  # Another transport would do no better.
        else:
            self._failures[self.transport] = reason
            if all(it in self._failures for it in self._transports.usable):
                self._end_round(self._summary(), listed=listed)

    def _summary(self) -> str:
        reasons = self._failures | {it: it.error for it in self._transports.listed if not it.usable}
        if len(set(reasons.values())) == 1:
            return next(iter(reasons.values()))
        return "; ".join(f"with {it.settings.name}, {reason}" for it, reason in reasons.items())

    def _end_round(self, reason: str, *, listed: bool, draining: bool = False) -> None:
        was_connected, self.error, self._failures = not self.error, reason, {}
        if was_connected:
            level = logging.WARNING if listed and not draining else logging.INFO
            log.log(level, "%s is gone: %s", self.name, reason)
        elif time.monotonic() < self._quiet_until:
            log.debug("waiting for %s: %s", self.name, reason)
            return
        elif listed and reason != self._logged_reason:
            log.info("waiting for %s: %s", self.name, reason)
        self._logged_reason = reason


def _in_plain_words(reason: str) -> str:
    """gRPC and OpenSSL give the cause of a failed connection only as text."""
    if fault := certificate_fault(reason):
        return f"its certificate {fault}"
    if "WRONG_VERSION_NUMBER" in reason or "RECORD_LAYER_FAILURE" in reason:
        return "it does not speak TLS"
    if "Connection refused" in reason:
        return _NOT_LISTENING
    if any(part in reason for part in ("Socket closed", "Connection reset", "ServerDisconnected", "ALERT")):
        return "it closed the connection, as a worker does that wants another certificate"
    return reason
