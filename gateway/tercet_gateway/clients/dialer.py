"""Which transport a link tries next on its worker, and why the worker cannot be reached."""

import asyncio
from collections.abc import AsyncIterator, Callable

from tercet_core.runtime.tls import certificate_fault
from tercet_gateway.clients.heartbeat import ConnectionLog
from tercet_gateway.clients.transports import WorkerTransport, WorkerTransports
from tercet_proto.transport import SECRET_REFUSED

_WAIT_SECONDS = 0.25
_NOT_LISTENING = "it refuses connections"


class Dialer:
    """Tries the gateway's transports in order on one worker. Its link reports how each attempt went."""

    transport: WorkerTransport
    """That of the latest attempt."""

    def __init__(self, name: str, transports: WorkerTransports) -> None:
        self.name = name
        self.error = "it has not answered yet"
        """Why the worker is not connected. Empty while it is."""
        self._transports = transports
        self._failures: dict[WorkerTransport, str] = {}
        """Of the transports that have been tried in this round."""
        self._log = ConnectionLog(name)

    async def attempts(self, wanted: Callable[[], object]) -> AsyncIterator[WorkerTransport]:
        """The transport for each attempt, while `wanted`. Call `failed` before taking the next."""
        while wanted():
            if usable := self._transports.usable:
                self.transport = next((it for it in usable if it not in self._failures), usable[0])
                yield self.transport
            else:
                self._end_round("; ".join(it.error for it in self._transports.listed), listed=True)
                await asyncio.sleep(_WAIT_SECONDS)

    def connected(self) -> None:
        self._log.connected()
        self.error = ""

    def failed(self, reason: str, *, listed: bool, draining: bool = False) -> None:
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
        self._log.failed(reason, listed=listed, draining=draining)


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
