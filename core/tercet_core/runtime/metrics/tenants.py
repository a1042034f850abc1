"""What each tenant has used.

Metrics need no key, and a header's tenant may be an end user. So by default it counts as its key's owner.
Otherwise only so many get series of their own, since a header can name any tenant.
"""

from prometheus_client import CollectorRegistry, Counter

MAX_TENANTS = 1024
OTHERS = "(others)"
_KEYLESS_OWNER = "default"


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
        self._shows_header = False

    def show_header(self, shown: bool) -> None:
        """Whether tenants from a header are named. A change removes every series, so declare after it."""
        if shown != self._shows_header:
            self._shows_header = shown
            self._known.clear()
            self._tokens.clear()
            self._requests.clear()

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
        if not self._shows_header:
            owner = tenant.partition("/")[0]
            return owner if owner in self._known else _KEYLESS_OWNER
        if len(self._known) < MAX_TENANTS:
            self._known.add(tenant)
        return tenant if tenant in self._known else OTHERS
