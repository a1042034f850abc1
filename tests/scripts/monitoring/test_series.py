"""Series that come and go with settings and pools, and the list of where to scrape them."""

import socket

import httpx
import pytest
from prometheus_client import CollectorRegistry, Histogram

from support.processes import free_port
from tercet.local import metrics_targets
from tercet_core.errors import TercetError
from tercet_core.resources.status import PoolCondition, PoolStatus, RoleStatus
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.metrics.registry import TOKEN_BUCKETS
from tercet_core.runtime.metrics.server import serving_metrics
from tercet_operator.metrics import OperatorMetrics, PoolState
from tercet_operator.status.ready import Reason


def test_a_changed_slo_applies_to_the_next_request():
    metrics = GatewayMetrics()
    first_token = metrics.request("m", "chat").first_token_seconds
    for target, misses in ((None, 0), (1.5, 0), (1.4, 1), (2, 1), (None, 1)):
        metrics.set_slo(ttft=target, tpot=0.1)
        first_token.observe(1.5)
        value = metrics.registry.get_sample_value
        assert value("tercet_gateway_slo_seconds", {"slo": "ttft"}) == target
        assert value("tercet_gateway_slo_misses_total", {"model": "m", "slo": "ttft"}) == misses


def test_token_gaps_are_served_as_the_librarys_histogram_would_be():
    metrics, registry = GatewayMetrics(), CollectorRegistry()
    name = "tercet_gateway_token_gap_seconds"
    expected = Histogram(name, "", ["model"], buckets=TOKEN_BUCKETS, registry=registry)
    for gap in (0, *TOKEN_BUCKETS, *(bound * 1.01 for bound in TOKEN_BUCKETS)):
        metrics.request("m", "chat").tokens.add_next(2, gap)
        expected.labels("m").observe(gap)
    (served,) = (family for family in metrics.registry.collect() if family.name == name)
    assert served.samples == next(iter(registry.collect())).samples


def test_a_pools_series_keep_their_own_role_and_go_with_the_pool():
    metrics, port = OperatorMetrics(), free_port()
    pools = [PoolState("team", "chat", True, PoolStatus(decode=RoleStatus.of(ready=1, wanted=2)))]
    metrics.each_pool.source = lambda: pools

    def scrape():
        page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        return [line for line in page.splitlines() if 'pool="chat"' in line]

    with serving_metrics(metrics.registry, "127.0.0.1", port, role="operator"):
        assert scrape() == [
            'tercet_operator_pool_ready{namespace="team",pool="chat",role="operator"} 1.0',
            'tercet_operator_replicas{namespace="team",pool="chat",role="decode",state="ready"} 1.0',
            'tercet_operator_replicas{namespace="team",pool="chat",role="decode",state="wanted"} 2.0',
        ]
        pools.clear()
        assert scrape() == []


def test_discovery_keeps_its_url_across_runs_and_makes_way_for_a_second_pool(monkeypatch):
    monkeypatch.setattr(metrics_targets, "DEFAULT_PORT", port := free_port())
    for _ in range(2):
        with metrics_targets.serve_discovery(None) as first, metrics_targets.serve_discovery(None) as second:
            assert first.url == f"http://127.0.0.1:{port}/targets" != second.url
            assert httpx.get(first.url, trust_env=False).json() == []
            assert httpx.get(f"{second.url}/other", trust_env=False).status_code == 404


def test_a_discovery_port_that_was_asked_for_must_be_free():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(TercetError, match="is in use; choose another with --discovery-port"),
        metrics_targets.serve_discovery(taken.getsockname()[1]),
    ):
        pass


def test_the_alerts_see_a_rollout_under_the_reason_that_the_operator_gives_it():
    metrics, labels = OperatorMetrics(), {"namespace": "team", "pool": "chat", "reason": "RollingOut"}
    for reason, value in ((Reason.ROLLING_OUT, 1), (Reason.CRASHING, None)):
        ready = PoolCondition(type="Ready", status="False", reason=reason.value, last_transition_time="")
        pools = [PoolState("team", "chat", False, PoolStatus(conditions=[ready]))]
        metrics.each_pool.source = pools.copy
        assert metrics.registry.get_sample_value("tercet_operator_pool_reason", labels) == value
