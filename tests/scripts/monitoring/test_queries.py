"""Every query that we ship, put to a Prometheus that scrapes a loaded `tercet up` and a real operator.

The operator's API server is a double, which holds a pool of the same name and namespace.
"""

import asyncio
import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from support.faulty_api import running_operator
from support.processes import SMOL, wait_until
from support.prometheus import require, running_prometheus
from support.tools import McpServer
from support.up import Up

DEPLOY = Path(__file__).parents[3] / "deploy"
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(DEPLOY.glob("grafana/*.json"))]
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
VARIABLES = {"$namespace": "local", "$pool": "watched", "$__rate_interval": "5m"}
POOL = {
    "apiVersion": "tercet.dev/v1alpha1",
    "kind": "InferencePool",
    "metadata": {"name": "watched", "namespace": "local"},
    "spec": {
        "models": [{"name": "smol", "source": SMOL.source, "maxContext": 512}],
        "slo": {"ttft": "1ms", "tpot": "60s"},
        "decode": {"kvCache": {"hot": {"size": "6Mi"}, "warm": {"size": "3Mi"}, "cold": {"size": "64Mi"}}},
        "tools": {"builtin": ["python"]},
    },
}


def filled(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


@contextmanager
def operator_in_thread(folder):
    """The double needs an event loop, and the tests have none."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    running = running_operator(folder, resync_seconds=1)
    try:
        operator = asyncio.run_coroutine_threadsafe(running.__aenter__(), loop).result()
        try:
            loop.call_soon_threadsafe(operator.api.put, "inferencepools", POOL)
            yield operator
        finally:
            asyncio.run_coroutine_threadsafe(running.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def ask(up, first_token, **fields):
    """The prompt is long enough to be handed off. Decode's hot tier has room for two."""
    prompt = list(range(first_token, first_token + 100))
    body = {"model": "smol", "prompt": prompt, "max_tokens": 8, "ignore_eos": True, **fields}
    httpx.post(f"{up.url}/v1/completions", json=body, trust_env=False, timeout=120).raise_for_status()


def run_a_tool(up):
    """Two turns: the call, and the answer."""
    body = {
        "model": "smol",
        "input": "Print 1.",
        "tools": [
            {"type": "mcp", "server_label": "test", "allowed_tools": ["picture"], "require_approval": "never"}
        ],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tool_calls": 1,
        "max_output_tokens": 48,
        "temperature": 0,
    }
    reply = httpx.post(f"{up.url}/v1/responses", json=body, trust_env=False, timeout=120)
    assert [it["status"] for it in reply.json()["output"] if it["type"] == "mcp_call"] == ["completed"]


def local_config(up, operator):
    """The shipped file, but quicker, at this run's port, and with the operator scraped as a pod would be."""
    config = yaml.safe_load((DEPLOY / "prometheus/local.yaml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["http_sd_configs"][0]["url"] = re.search(r"http\S+/targets", up.stdout)[0]
    target = {"targets": [f"127.0.0.1:{operator.metrics_port}"], "labels": {"namespace": "system"}}
    config["scrape_configs"].append(
        {"job_name": "operator", "honor_labels": True, "static_configs": [target]}
    )
    return config


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    require("prometheus")
    folder = tmp_path_factory.mktemp("monitoring")
    server = McpServer("test", stdio=True)
    paths = [{"path": str(path), "writable": writable} for path, writable in server.settings.paths.items()]
    command = {"name": "test", "command": [*server.settings.command], "paths": paths}
    tools = {"builtin": ["python"], "mcpServers": [command]}
    (folder / "pool.yaml").write_text(yaml.safe_dump(POOL | {"spec": POOL["spec"] | {"tools": tools}}))
    with (
        server,
        operator_in_thread(folder) as operator,
        Up(folder / "pool.yaml", "--discovery-port", 0, "--state-dir", folder) as up,
        running_prometheus(folder, local_config(up.wait_ready(), operator)) as prometheus,
    ):
        wait_until(lambda: len(prometheus.query("up == 1")) == 5, "every process to be scraped")
        with ThreadPoolExecutor(3) as users:
            list(users.map(ask, [up] * 6, range(100, 106)))
        ask(up, 100, service_tier="flex")  # Its pages have moved down by now.
        wait_until(lambda: prometheus.query('tercet_tool_server_up{server="test"} == 1'), "the MCP server")
        run_a_tool(up)
        counted = "sum(gen_ai_server_request_duration_seconds_count) == 9"
        wait_until(lambda: prometheus.query(counted), "the requests to be counted")
        wait_until(
            lambda: prometheus.query("tercet_operator_replicas offset 2s"), "the pool to have a status"
        )
        yield prometheus


@pytest.mark.parametrize(
    "panel",
    [
        pytest.param(panel, id=f"{dashboard['title']}: {panel['title']}")
        for dashboard in DASHBOARDS
        for panel in dashboard["panels"]
        if panel["type"] != "row"
    ],
)
def test_every_query_of_a_panel_gives_numbers_with_distinct_legends(prometheus, panel):
    legends = []
    for target in panel["targets"]:
        query = filled(target["expr"])
        series = wait_until(lambda: prometheus.query(query), query, 5)  # noqa: B023
        for labels, value in series:
            assert math.isfinite(value), query
            legends.append(re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(**labels))
    assert legends and len(set(legends)) == len(legends)


def test_the_variables_offer_the_pool(prometheus):
    variables = [
        each for board in DASHBOARDS for each in board["templating"]["list"] if each["type"] == "query"
    ]
    assert variables
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        offered = prometheus.get(f"label/{label}/values", **{"match[]": series})
        assert offered == [VARIABLES[f"${variable['name']}"]]


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_every_selector_of_an_alert_finds_series(prometheus, alert):
    selectors = re.findall(r"\b(?:tercet|gen_ai)_\w+(?:{[^}]*})?", alert["expr"])
    assert selectors
    for selector in selectors:
        # This pool is local, and is not rolling out.
        here = selector.replace('namespace!="', 'namespace="').replace('reason="', 'reason!="')
        assert prometheus.query(here), selector


def test_interactive_misses_are_counted_against_the_manifests_slo(prometheus):
    def by_slo(metric):
        return {labels["slo"]: value for labels, value in prometheus.query(metric)}

    assert by_slo("tercet_gateway_slo_seconds") == {"ttft": 0.001, "tpot": 60}
    assert by_slo("tercet_gateway_slo_misses_total") == {"ttft": 8, "tpot": 0}


@pytest.mark.parametrize(
    "title",
    [
        *("Tier bytes", "Pages moved", "Hit rate", "Routes", "Flex tokens/s", "Weights in memory"),
        *("Loops", "Earlier tokens after a call", "Tool calls", "Servers up"),
    ],
)
def test_the_load_shows_in_the_panels_for_caching_and_tools(prometheus, title):
    (panel,) = (it for board in DASHBOARDS for it in board["panels"] if it["title"] == title)
    query = filled(panel["targets"][0]["expr"])
    wait_until(lambda: any(value > 0 for _, value in prometheus.query(query)), query, 5)


def test_every_process_is_labelled_and_no_label_collides(prometheus):
    found = prometheus.query('tercet_gateway_slo_seconds{slo="ttft"} or tercet_worker_refusals_total')
    assert {(each["namespace"], each["pool"], each["role"], each["instance"]) for each, _ in found} == {
        ("local", "watched", role, f"watched-{role}") for role in ("gateway", "prefill", "decode")
    }
    assert not [name for name in prometheus.get("labels") if name.startswith("exported_")]
