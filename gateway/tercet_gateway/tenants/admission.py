"""Admission control: which requests are accepted, and which get 429. There is no I/O here and no clock.

A request counts against the queue from its arrival until its first token, wherever it waits: in the upload,
in the tokenizer, in the dispatcher or on a worker. An accepted request is never pushed out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_core.settings.process import QueueSettings
from tercet_gateway.types.errors import RequestError, quoted, too_many

_OPEN_SHARE = 0.75
"""Any tenant may fill this share. The rest is for tenants that have less waiting than is still free."""
_OWNER_SHARE = 0.875
"""The same for all the tenants under one key, who need room to share among themselves."""
_FLEX_SHARE = 0.5
_ALWAYS_ALLOWED = 32
"""This many of a tenant's requests may always wait, however slowly they are served."""
_SAMPLE_SHARE = 1 / 6
"""A wait is estimated only once the oldest request has waited this share of the limit."""
_MAX_RETRY_SECONDS = 30


class QueueSize(NamedTuple):
    """An amount of the queue, in the two units that limit it."""

    requests: int = 0
    tokens: int = 0

    def plus(self, other: "QueueSize", sign: int = 1) -> "QueueSize":
        return QueueSize(self.requests + sign * other.requests, self.tokens + sign * other.tokens)


@dataclass(eq=False, slots=True)
class AdmissionTicket:
    """One request's share of the queue."""

    tenant: str
    size: QueueSize = QueueSize()  # noqa: RUF009


@dataclass(slots=True)
class _TenantAccount:
    """The open and waiting requests of one tenant, or of all the tenants under one key."""

    open: int = 0
    waiting: QueueSize = QueueSize()  # noqa: RUF009
    served: int = 0
    queue: dict[AdmissionTicket, tuple[float, int]] = field(default_factory=dict)
    """Its waiting interactive requests, oldest first, each with the time and `served` when it was queued."""


class AdmissionController:
    """Enforces the queue's limits and the tenants' concurrency caps."""

    def __init__(self) -> None:
        self.bounds = QueueSettings()
        self.caps: Mapping[str, int] = {}
        self.estimates_wait = True
        """False while there is no decode worker, and so no service rate to estimate from."""
        self.waiting = QueueSize()
        self._accounts: dict[str, _TenantAccount] = {}

    def enter(self, tenant: str, now: float) -> AdmissionTicket:
        """Call it before the body is read, so that most refusals cost nothing. Raises RequestError."""
        for name in _account_names(tenant):
            if (cap := self.caps.get(name)) and self._account(name).open >= cap:
                message = f"the tenant {quoted(name)} may have {cap} requests open at once"
                raise too_many("concurrency_limit", message, 1)
        ticket = AdmissionTicket(tenant)
        self._require_room(ticket, QueueSize(1), flex=False, now=now)
        account = self._account(tenant)
        if self._expected_wait(account, now) > self.bounds.wait_seconds:
            raise self._refusal(account, f"a request would wait over {self.bounds.wait_seconds:g} s", now)
        for name in _account_names(tenant):
            self._accounts.setdefault(name, _TenantAccount()).open += 1
        self.reserve_unchecked(ticket, QueueSize(1))
        return ticket

    def reserve(self, ticket: AdmissionTicket, size: QueueSize, now: float, *, flex: bool = False) -> None:
        """Increases the ticket's size, to at most a share that leaves room for others. May refuse."""
        largest = (math.ceil(limit * _OPEN_SHARE) for limit in self._limits(flex=flex))
        size = QueueSize(*map(max, map(min, size, largest), ticket.size))
        self._require_room(ticket, size, flex=flex, now=now)
        self.reserve_unchecked(ticket, size)

    def admit(self, ticket: AdmissionTicket, now: float) -> None:
        """An interactive request is accepted, and now waits only for workers."""
        account = self._accounts[ticket.tenant]
        account.queue.setdefault(ticket, (now, account.served))

    def reserve_unchecked(self, ticket: AdmissionTicket, size: QueueSize) -> None:
        """Sets the ticket's size without checking the limits, as for the later turns of an agent loop."""
        change = size.plus(ticket.size, -1)
        for name in _account_names(ticket.tenant):
            self._accounts[name].waiting = self._accounts[name].waiting.plus(change)
        self.waiting, ticket.size = self.waiting.plus(change), size

    def release(self, ticket: AdmissionTicket) -> None:
        account = self._accounts[ticket.tenant]
        account.served += account.queue.pop(ticket, None) is not None
        self.reserve_unchecked(ticket, QueueSize())

    def leave(self, ticket: AdmissionTicket) -> None:
        self.reserve_unchecked(ticket, QueueSize())
        self._accounts[ticket.tenant].queue.pop(ticket, None)
        for name in _account_names(ticket.tenant):
            self._accounts[name].open -= 1
            if not self._accounts[name].open:
                del self._accounts[name]

    def _account(self, tenant: str) -> _TenantAccount:
        return self._accounts.get(tenant) or _TenantAccount()

    def _limits(self, *, flex: bool) -> tuple[float, float]:
        share = _FLEX_SHARE if flex else 1
        return self.bounds.requests * share, self.bounds.tokens * share

    def _require_room(self, ticket: AdmissionTicket, size: QueueSize, *, flex: bool, now: float) -> None:
        total, limits = self.waiting.plus(ticket.size, -1), self._limits(flex=flex)
        for name in _account_names(ticket.tenant) if total.requests else ():
            own = self._account(name).waiting.plus(ticket.size, -1)
            share = _OPEN_SHARE if name == ticket.tenant else _OWNER_SHARE
            for unit, *amounts in zip(QueueSize._fields, size, own, total, limits, strict=True):
                if not _fits(share, *amounts):
                    work = "flex work" if flex else "this tenant" if own.requests else "this request"
                    reason = f"the queue has no room in {unit} for {work}"
                    raise self._refusal(self._account(ticket.tenant), reason, now)

    def _expected_wait(self, account: _TenantAccount, now: float) -> float:
        """Estimated from the rate at which the tenant has been served since its oldest request came."""
        if len(account.queue) < _ALWAYS_ALLOWED or not self.estimates_wait:
            return 0
        since, served = next(iter(account.queue.values()))
        if now - since < _SAMPLE_SHARE * self.bounds.wait_seconds:
            return 0
        return len(account.queue) * (now - since) / max(1, account.served - served)

    def _refusal(self, account: _TenantAccount, reason: str, now: float) -> RequestError:
        """The 429, with a retry time by which a good part of the queue should have been served."""
        since, _ = next(iter(account.queue.values()), (now, 0))
        seconds = min(max(1, math.ceil((now - since) / 4)), _MAX_RETRY_SECONDS)
        return too_many("overloaded", f"the pool is overloaded: {reason}", seconds)


def _fits(share: float, wanted: float, own: float, total: float, limit: float) -> bool:
    return not wanted or total + wanted <= share * limit or own + wanted <= limit - total


def _account_names(tenant: str) -> set[str]:
    """The accounts that a request counts against: `owner/part` also counts against `owner`."""
    return {tenant, tenant.partition("/")[0]}
