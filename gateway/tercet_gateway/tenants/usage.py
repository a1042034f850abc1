"""The usage record: one log line for each request, and the same counts in the tenant's metrics."""

import logging
from dataclasses import dataclass

from tercet_core.runtime.metrics.tenants import TenantMetrics
from tercet_core.runtime.tracing import Fields, RequestTrace

log = logging.getLogger("tercet_gateway.usage")

_OUTCOME_LABELS = {
    "ok": "ok",
    "cancelled": "cancelled",
    "overloaded": "refused",
    "concurrency_limit": "refused",
}
"""Any other outcome is counted as `failed`."""


@dataclass(slots=True)
class UsageRecord:
    """What one request has used, summed over all its turns."""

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
        metrics.count_request(tenant, _OUTCOME_LABELS.get(outcome, "failed"))
        if "model" in fields:
            counts = (int(fields[f"{name}_tokens"]) for name in ("prompt", "cached", "output"))
            metrics.count_tokens(tenant, str(fields["model"]), *counts)
        trace.log(log, "usage", arrived, **fields)
