"""One client's request from its arrival to its usage record, whatever its API and however many turns."""

import logging
import time
from dataclasses import dataclass, field

from tercet_core.runtime.metrics.tenants import TenantMetrics
from tercet_core.runtime.tracing import Fields, RequestTrace
from tercet_gateway.tenants.admission import AdmissionController, AdmissionTicket, QueueSize

usage_log = logging.getLogger("tercet_gateway.usage")

_BYTES_PER_TOKEN = 16
"""A body takes memory even if little of it is prompt. Real prompts have fewer bytes to a token."""


@dataclass(slots=True)
class RequestContext:
    tenant: str
    trace: RequestTrace
    admission: AdmissionController
    fields: Fields
    """For the usage record and the request's span. None is a client's own text."""
    arrived: float = field(default_factory=time.monotonic)
    error: str = ""
    """The code of the error that it ended with."""
    _ticket: AdmissionTicket = field(init=False)
    _admitted: bool = False

    def enter(self) -> None:
        """Raises RequestError, as `received` and `asks` do."""
        self._ticket = self.admission.enter(self.tenant, self.arrived)

    def leave(self) -> None:
        self.admission.leave(self._ticket)

    def received(self, body_bytes: int) -> None:
        self.asks(QueueSize(1, body_bytes // _BYTES_PER_TOKEN))

    def asks(self, size: QueueSize, *, flex: bool = False) -> None:
        if self._admitted:
            self.admission.hold(self._ticket, size)
        else:
            self.admission.grow(self._ticket, size, time.monotonic(), flex=flex)

    def queued(self, *, flex: bool) -> None:
        """From here on it is never refused."""
        self._admitted = True
        if not flex:
            self.admission.queued(self._ticket, time.monotonic())

    def served(self) -> None:
        self.admission.served(self._ticket)

    def add(self, **counts: int) -> None:
        for name, count in counts.items():
            self.fields[name] = int(self.fields.get(name, 0)) + count

    def record(self, metrics: TenantMetrics) -> None:
        fields, error = self.fields, self.error
        fields["outcome"] = error or "ok"
        self.add(prompt_tokens=0, cached_tokens=0, output_tokens=0)
        refused = error in ("overloaded", "concurrency_limit")
        kind = "refused" if refused else "failed" if error not in ("", "cancelled") else error or "ok"
        metrics.count_request(self.tenant, kind)
        if "model" in fields:
            counts = (int(fields[f"{name}_tokens"]) for name in ("prompt", "cached", "output"))
            metrics.count_tokens(self.tenant, str(fields["model"]), *counts)
        self.trace.log(usage_log, "usage", self.arrived, **fields)
