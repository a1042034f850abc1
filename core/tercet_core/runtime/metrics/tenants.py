"""The gateway's metrics of each tenant's usage.

Anyone can read metrics, and a tenant named by a header may be an end user. So by default its usage is counted
under the API key's owner. With `headerInMetrics` it gets its own series, up to `MAX_TENANTS` of them.
"""

from tercet_core.runtime.metrics.registry import MetricsRegistry

MAX_TENANTS = 1024
OTHERS = "(others)"
_KEYLESS_OWNER = "default"


class TenantMetrics:
    """Token and request counts by tenant."""

    def __init__(self, registry: MetricsRegistry) -> None:
        self._tokens = registry.counter(
            "tercet_tenant_tokens",
            "Tokens of ended requests: `prompt`, `cached` (a part of `prompt`), and `output`.",
            "tenant",
            "model",
            "kind",
        )
        self._requests = registry.counter(
            "tercet_tenant_requests",
            "Ended requests: `ok`, `cancelled`, `refused` with 429, or `failed`.",
            "tenant",
            "outcome",
        )
        self._known: set[str] = set()
        self._shows_header = False

    def show_header(self, shown: bool) -> None:
        """Sets whether tenants from a header get series. A change removes all series, declared or not."""
        if shown != self._shows_header:
            self._shows_header = shown
            self._known.clear()
            self._tokens.clear()
            self._requests.clear()

    def declare(self, tenant: str, model: str) -> None:
        """Starts a known tenant's series at zero, since `increase` misses the event that creates a series."""
        self._known.add(tenant)
        self.count_tokens(tenant, model, 0, 0, 0)

    def count_request(self, tenant: str, outcome: str) -> None:
        self._requests.labels(self._label(tenant), outcome).inc()

    def count_tokens(self, tenant: str, model: str, prompt: int, cached: int, output: int) -> None:
        for kind, count in (("prompt", prompt), ("cached", cached), ("output", output)):
            self._tokens.labels(self._label(tenant), model, kind).inc(count)

    def _label(self, tenant: str) -> str:
        if not self._shows_header:
            owner = tenant.partition("/")[0]
            return owner if owner in self._known else _KEYLESS_OWNER
        if len(self._known) < MAX_TENANTS:
            self._known.add(tenant)
        return tenant if tenant in self._known else OTHERS
