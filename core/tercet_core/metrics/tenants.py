"""What each tenant has used. A header can name any tenant, so only so many get series of their own."""

from prometheus_client import CollectorRegistry, Counter

MAX_TENANTS = 1024
OTHERS = "(others)"


class TenantMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._tokens = Counter(
            "tercet_tenant_tokens",
            "Tokens of ended requests: `prompt`, those of them that were `cached`, and `output`.",
            ("tenant", "model", "kind"),
            registry=registry,
        )
        self._requests = Counter(
            "tercet_tenant_requests",
            "Ended requests: `ok`, `cancelled`, `refused` with 429, or `failed`.",
            ("tenant", "outcome"),
            registry=registry,
        )
        self._known: set[str] = set()

    def declare(self, tenant: str, model: str) -> None:
        """For a tenant of the settings or the keys. `increase` cannot see the event that creates a series."""
        self._known.add(tenant)
        self.count_tokens(tenant, model, 0, 0, 0)

    def count_request(self, tenant: str, outcome: str) -> None:
        self._requests.labels(self._label(tenant), outcome).inc()

    def count_tokens(self, tenant: str, model: str, prompt: int, cached: int, output: int) -> None:
        for kind, count in (("prompt", prompt), ("cached", cached), ("output", output)):
            self._tokens.labels(self._label(tenant), model, kind).inc(count)

    def _label(self, tenant: str) -> str:
        if len(self._known) < MAX_TENANTS:
            self._known.add(tenant)
        return tenant if tenant in self._known else OTHERS
