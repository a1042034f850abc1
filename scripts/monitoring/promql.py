"""Builders for the PromQL queries of the dashboards and alerts."""

from dataclasses import dataclass

from tercet_core.runtime.metrics.gateway import SERVER_ERRORS

TTFT = "gen_ai_server_time_to_first_token_seconds"
TPOT = "gen_ai_server_time_per_output_token_seconds"
REQUESTS = "gen_ai_server_request_duration_seconds_count"


@dataclass(frozen=True)
class QueryScope:
    """Builds PromQL queries that share label matchers, a rate window and grouping labels."""

    window: str
    matchers: tuple[str, ...] = ()
    by: tuple[str, ...] = ()

    def series(self, metric: str, *matchers: str) -> str:
        chosen = ", ".join((*self.matchers, *matchers))
        return f"{metric}{{{chosen}}}" if chosen else metric

    def total(self, metric: str, *matchers: str, by: str = "") -> str:
        return self._aggregate("sum", self.series(metric, *matchers), by)

    def highest(self, metric: str, *matchers: str, by: str = "") -> str:
        return self._aggregate("max", self.series(metric, *matchers), by)

    def rate(self, metric: str, *matchers: str, by: str = "") -> str:
        return self._aggregate("sum", f"rate({self.series(metric, *matchers)}[{self.window}])", by)

    def over_time(self, how: str, metric: str, *matchers: str, by: str = "") -> str:
        return self._aggregate("sum", f"{how}_over_time({self.series(metric, *matchers)}[{self.window}])", by)

    def quantile(self, share: float, histogram: str, *matchers: str) -> str:
        return f"histogram_quantile({share}, {self.rate(f'{histogram}_bucket', *matchers, by='le')})"

    def percentiles(self, histogram: str, *matchers: str) -> dict[str, str]:
        return {f"p{rank}": self.quantile(rank / 100, histogram, *matchers) for rank in (50, 95, 99)}

    def missed(self, objective: str) -> str:
        """The share of successful interactive requests that were slower than the SLO."""
        misses = self.rate("tercet_gateway_slo_misses_total", f'slo="{objective}"')
        return f"{misses} / {self.rate({'ttft': TTFT, 'tpot': TPOT}[objective] + '_count')}"

    def failed(self) -> str:
        """The share of requests that the pool failed. Clients' mistakes count neither way."""
        failures = self.rate("tercet_gateway_errors_total", f'code=~"{"|".join(SERVER_ERRORS)}"')
        successes = self.rate(REQUESTS, 'error_type=""')
        return f"{failures} / ({failures} + {successes})"

    def preemptions(self) -> str:
        names = ("tercet_worker_preemptions_total", "vllm:num_preemptions_total")
        return f"({' or '.join(self.rate(name, by='role') for name in names)})"

    def _aggregate(self, operator: str, inner: str, by: str) -> str:
        labels = ", ".join(filter(None, (*self.by, by)))
        return f"{operator} by ({labels}) ({inner})" if labels else f"{operator}({inner})"


POOL = QueryScope("$__rate_interval", ('namespace="$namespace"', 'pool="$pool"'))
"""The pool that a dashboard's variables select."""
