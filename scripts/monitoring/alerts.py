"""The alerts. Each needs cases in tests/scripts/monitoring/alerts.test.yaml."""

from dataclasses import dataclass
from typing import Any, Literal

from monitoring.promql import REQUESTS, QueryScope

POOLS = QueryScope("5m", by=("namespace", "pool"))
OPERATOR = QueryScope("5m")
_POOL = "{{ $labels.namespace }}/{{ $labels.pool }}"
_SHARE = "{{ $value | humanizePercentage }}"


@dataclass(frozen=True)
class Alert:
    """A Prometheus alerting rule, with its entry in the manual."""

    name: str
    severity: Literal["critical", "warning"]
    query: str
    lasting: str
    summary: str
    condition: str
    """The query in words, for the manual."""
    symptom: str
    """Its heading in docs/operate/troubleshooting.md."""

    def to_rule(self) -> dict[str, Any]:
        return {
            "alert": self.name,
            "expr": self.query,
            "for": self.lasting,
            "labels": {"severity": self.severity},
            "annotations": {"summary": self.summary},
        }


def _replicas(state: str) -> str:
    return POOLS.highest("tercet_operator_replicas", f'state="{state}"', by="role")


def _not_ready() -> str:
    """A rollout is not Ready either, and many large pods take long. A fault would replace its reason."""
    rolling = POOLS.highest("tercet_operator_pool_reason", 'reason="RollingOut"')
    lately_ready = "max by (namespace, pool) (max_over_time(tercet_operator_pool_ready[2h])) == 1"
    return f"{POOLS.highest('tercet_operator_pool_ready')} == 0 unless ({rolling} and {lately_ready})"


def _refused() -> str:
    """A tenant that meets its own cap says nothing of the pool's room."""
    refusals = POOLS.rate("tercet_gateway_errors_total", 'code="overloaded"')
    successes = POOLS.rate(REQUESTS, 'error_type=""')
    return f"{refusals} / ({refusals} + {successes})"


def _handoffs_failed() -> str:
    failures = POOLS.rate("tercet_handoff_failures_total", 'role="decode"')
    successes = POOLS.rate("tercet_handoff_seconds_count", 'role="decode"')
    return f"{failures} / ({failures} + {successes})"


def _fallbacks() -> str:
    fallbacks = POOLS.rate("tercet_gateway_fallbacks_total")
    return f"{fallbacks} / ({fallbacks} + {POOLS.rate('tercet_gateway_handoffs_total')})"


def _hot_tier_full() -> str:
    """Flex work is meant to be parked. Beside it, only interactive sequences that wait show a lack."""
    flex = POOLS.over_time("max", "tercet_worker_flex_sequences", by="role")
    waiting = POOLS.over_time("avg", "tercet_worker_sequences", 'state="waiting"', by="role")
    return f"{POOLS.preemptions()} > 0 unless ({flex} > 0 unless {waiting} >= 0.5)"


def _cold_tier_faults() -> str:
    """A `missing` page is no fault: another worker on the same folder may have made room."""
    lost = POOLS.rate("tercet_kv_dropped_pages_total", 'cause="disk"', by="role, cause")
    unread = POOLS.rate("tercet_kv_misses_total", 'cause=~"damaged|slow"', by="role, cause")
    return f"sum by (namespace, pool, role) ({lost} or {unread})"


ALERTS = [
    Alert(
        "TercetRequestsFailing",
        "critical",
        f"{POOLS.failed()} > 0.05",
        "5m",
        f"{_POOL} fails {_SHARE} of its requests.",
        condition="Over 5% of requests fail through no fault of the client",
        symptom="Requests fail",
    ),
    Alert(
        "TercetPoolNotReady",
        "warning",
        _not_ready(),
        "15m",
        f"{_POOL} is not Ready.",
        condition="A pool is not `Ready`",
        symptom="A pool is not ready",
    ),
    Alert(
        "TercetReplicasMissing",
        "warning",
        f"{_replicas('wanted')} - {_replicas('ready')} > 0"
        " and on (namespace, pool) tercet_operator_pool_ready == 1",
        "15m",
        f"{_POOL} lacks {{{{ $value }}}} of its {{{{ $labels.role }}}} replicas.",
        condition="A `Ready` pool has fewer ready replicas of a role than it wants",
        symptom="A ready pool lacks pods",
    ),
    Alert(
        "TercetOverloaded",
        "warning",
        f"{_refused()} > 0.05",
        "10m",
        f"{_POOL} refuses {_SHARE} of its requests for lack of room.",
        condition="Over 5% of requests get `overloaded`, flex ones included",
        symptom="Requests are refused with 429",
    ),
    Alert(
        "TercetFirstTokenSlow",
        "warning",
        f"{POOLS.missed('ttft')} > 0.1",
        "10m",
        f"{_POOL} misses its TTFT target for {_SHARE} of requests.",
        condition="Over 10% of interactive requests miss `slo.ttft`",
        symptom="First tokens are slow",
    ),
    Alert(
        "TercetOutputSlow",
        "warning",
        f"{POOLS.missed('tpot')} > 0.1",
        "10m",
        f"{_POOL} misses its TPOT target for {_SHARE} of requests.",
        condition="Over 10% of interactive requests miss `slo.tpot`",
        symptom="Output is slow",
    ),
    Alert(
        "TercetHandoffsFailing",
        "warning",
        f"{_handoffs_failed()} > 0.05",
        "10m",
        f"In {_POOL}, {_SHARE} of handoffs from prefill fail.",
        condition="Over 5% of handoffs fail",
        symptom="Handoffs fail",
    ),
    Alert(
        "TercetDecodeFallingBack",
        "warning",
        f"{_fallbacks()} > 0.05",
        "10m",
        f"In {_POOL}, vLLM's decode reads {_SHARE} of prompts without prefill.",
        condition="vLLM's decode reads over 5% of the prompts that prefill should",
        symptom="vLLM's decode reads prompts itself",
    ),
    Alert(
        "TercetKVCacheFull",
        "warning",
        _hot_tier_full(),
        "15m",
        f"In {_POOL}, {{{{ $labels.role }}}} keeps running out of KV pages.",
        condition="A role keeps preempting sequences because it lacks hot pages",
        symptom="The KV cache is full",
    ),
    Alert(
        "TercetColdTierFailing",
        "warning",
        f"{_cold_tier_faults()} > 0",
        "15m",
        f"In {_POOL}, the disk of {{{{ $labels.role }}}} keeps losing KV pages.",
        condition="A role's disk keeps losing pages",
        symptom="The cold tier loses pages",
    ),
    Alert(
        "TercetToolServerDown",
        "warning",
        # A command that keeps crashing is up now and then.
        "min by (namespace, pool, server) (avg_over_time(tercet_tool_server_up[5m])) < 0.5",
        "5m",
        f"In {_POOL}, the tools of {{{{ $labels.server }}}} are down.",
        condition="A server is down on some tool worker for most of the time",
        symptom="A tool server is down",
    ),
    Alert(
        "TercetReloadFailing",
        "warning",
        f"{POOLS.rate('tercet_gateway_reload_failures_total', by='what')} > 0",
        "10m",
        f"A gateway of {_POOL} cannot read its {{{{ $labels.what }}}}.",
        condition="A gateway cannot read its keys, settings, tokenizers or workers",
        symptom="A gateway ignores a change",
    ),
    Alert(
        "TercetOperatorDown",
        "critical",
        # `tercet up` has no operator, and lists its processes under the namespace `local`.
        'absent(tercet_operator_leader == 1) and on () tercet_gateway_slo_seconds{namespace!="local"}',
        "10m",
        "Pools are running, but no Tercet operator that is being scraped is the leader.",
        condition="Prometheus sees pools on a cluster, but no operator that leads",
        symptom="No pool follows its edits",
    ),
    Alert(
        "TercetReconcilesFailing",
        "warning",
        OPERATOR.rate("tercet_operator_reconciles_total", 'result="error"') + " > 0",
        "15m",
        "The Tercet operator keeps failing to reconcile a pool.",
        condition="Reconciles keep failing",
        symptom="No pool follows its edits",
    ),
]
