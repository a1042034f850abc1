"""Chooses the transport for each attempt to connect to a worker, and records why attempts fail."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable

from tercet_core.runtime.tls import certificate_fault
from tercet_gateway.clients.transports import WorkerTransport, WorkerTransports
from tercet_proto.transport import SECRET_REFUSED

log = logging.getLogger(__name__)

STARTING_SECONDS = 20.0
"""A worker that has just been listed may still be loading, so its failures are not logged for this long."""
_WAIT_SECONDS = 0.25
_NOT_LISTENING = "it refuses connections"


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
        self._log = ConnectionLog(name)

    async def attempts(self, wanted: Callable[[], object]) -> AsyncIterator[WorkerTransport]:
        """Yields a transport for each attempt, while `wanted`. Call `on_failed` before taking the next."""
        while wanted():
            if usable := self._transports.usable:
                self.transport = next((it for it in usable if it not in self._failures), usable[0])
                yield self.transport
            else:
                self._end_round("; ".join(it.error for it in self._transports.listed), listed=True)
                await asyncio.sleep(_WAIT_SECONDS)

    def on_connected(self) -> None:
        self._log.on_connected()
        self.error = ""

    def on_failed(self, reason: str, *, listed: bool, draining: bool = False) -> None:
        """An attempt has failed, or its connection has ended."""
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
        self.error, self._failures = reason, {}
        self._log.on_failed(reason, listed=listed, draining=draining)


class ConnectionLog:
    """Logs when a worker connects or is lost, and each new reason why it cannot be reached."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._connected = False
        self._last_reason = ""
        self._quiet_until = time.monotonic() + STARTING_SECONDS

    def on_connected(self) -> None:
        log.info("connected to %s", self._name)
        self._connected, self._quiet_until = True, 0.0

    def on_failed(self, reason: str, *, listed: bool, draining: bool = False) -> None:
        if self._connected:
            level = logging.WARNING if listed and not draining else logging.INFO
            log.log(level, "%s is gone: %s", self._name, reason)
        elif time.monotonic() < self._quiet_until:
            log.debug("waiting for %s: %s", self._name, reason)
            return
        elif listed and reason != self._last_reason:
            log.info("waiting for %s: %s", self._name, reason)
        self._connected, self._last_reason = False, reason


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
