"""The state that a request keeps from its arrival to its usage record, across all its turns.

It knows nothing of HTTP, so any caller of `Gateway.generate` can open one.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tercet_core.runtime.metrics.tenants import TenantMetrics
from tercet_core.runtime.tracing import Fields, RequestTrace
from tercet_gateway.tenants.admission import AdmissionController, AdmissionTicket, QueueSize
from tercet_gateway.types.errors import RequestError

log = logging.getLogger("tercet_gateway.usage")

_OUTCOMES = {"ok": "ok", "cancelled": "cancelled", "overloaded": "refused", "concurrency_limit": "refused"}
"""The metrics' label for each outcome. Any other is counted as `failed`."""


@dataclass(slots=True)
class UsageRecord:
    """What one request has used, over all its turns. It becomes one log line and the tenant's metrics."""

    fields: Fields
    """They also go into the request's span, so none may hold a client's text."""
    error: str = ""
    """The code of the error that ended the request."""

    def add(self, **counts: int) -> None:
        for name, count in counts.items():
            self.fields[name] = int(self.fields.get(name, 0)) + count

    def write(self, tenant: str, trace: RequestTrace, arrived: float, metrics: TenantMetrics) -> None:
        fields = self.fields
        fields["outcome"] = outcome = self.error or "ok"
        self.add(prompt_tokens=0, cached_tokens=0, output_tokens=0)
        metrics.count_request(tenant, _OUTCOMES.get(outcome, "failed"))
        if "model" in fields:
            counts = (int(fields[f"{name}_tokens"]) for name in ("prompt", "cached", "output"))
            metrics.count_tokens(tenant, str(fields["model"]), *counts)
        trace.log(log, "usage", arrived, **fields)


@dataclass(slots=True)
class RequestContext:
    """One request's tenant, trace, usage and share of the admission queue."""

    tenant: str
    trace: RequestTrace
    usage: UsageRecord
    arrived: float
    _admission: AdmissionController
    _ticket: AdmissionTicket
    _admitted: bool = False

    def reserve(self, size: QueueSize, *, flex: bool = False) -> None:
        """Counts `size` against the queue. Until `admit`, it raises RequestError if there is no room."""
        if self._admitted:
            self._admission.reserve_unchecked(self._ticket, size)
        else:
            self._admission.reserve(self._ticket, size, time.monotonic(), flex=flex)

    def admit(self, *, flex: bool) -> None:
        """The queue never refuses the request after this. Unless it is flex, its wait for a worker begins."""
        self._admitted = True
        if not flex:
            self._admission.admit(self._ticket, time.monotonic())

    def release(self) -> None:
        """Frees the request's share of the queue. Call it when every choice has its first token."""
        self._admission.release(self._ticket)


@contextmanager
def open_context(
    tenant: str, trace: RequestTrace, fields: Fields, admission: AdmissionController, metrics: TenantMetrics
) -> Iterator[RequestContext]:
    """Enters the admission queue, and writes the usage record at the end, also for a refused request."""
    usage, arrived = UsageRecord(fields), time.monotonic()
    try:
        ticket = admission.enter(tenant, arrived)
        try:
            yield RequestContext(tenant, trace, usage, arrived, admission, ticket)
        finally:
            admission.leave(ticket)
    except RequestError as error:
        usage.error = error.code
        raise
    except (asyncio.CancelledError, ConnectionError):
        usage.error = "cancelled"
        raise
    except Exception:
        usage.error = "internal_error"
        raise
    finally:
        usage.write(tenant, trace, arrived, metrics)
