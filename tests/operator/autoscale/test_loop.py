"""The loop, with gateways that misbehave and an API that records. Field ownership is tested in e2e/."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web

from support.processes import free_port
from support.tool_specs import WIKI
from tercet_core.settings.reports import GatewayLoad, LoadReport, ToolProviderState, ToolReport, WorkerLoad
from tercet_operator.autoscale import loop
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError
from tercet_operator.status import pod_reports, poller, tool_sources

AUTOSCALE = {"autoscale": {"min": 0, "max": 4, "scaleDownAfter": "200ms"}}


def figures(pool, **amounts):
    own, workers = GatewayLoad(**amounts), WorkerLoad(**{"prefill_workers": 1, "decode_workers": 1} | amounts)
    return LoadReport(pool=pool, own=own, workers=workers, complete=True).model_dump_json()


def calls(pool, wiki="up", reason="", **amounts):
    servers = {"wiki": ToolProviderState(state=wiki, reason=reason, tools=2)}
    return ToolReport(pool=pool, capacity=4, servers=servers, **amounts).model_dump_json()


def pod(pool, name, *, owner=None, ready="True", address="127.0.0.1"):
    controller = {"kind": "ReplicaSet", "name": f"{owner or f'{pool}-gateway'}-abc", "controller": True}
    metadata = {"labels": names.labels(pool, "gateway"), "ownerReferences": [controller]}
    status = {"podIP": address, "conditions": [{"type": "Ready", "status": ready}]}
    return made("Pod", name, metadata, spec={}, status=status)


def made(kind, name, metadata=(), **fields):
    identity = {"name": name, "namespace": "ns", "uid": name, "generation": 1, "resourceVersion": "1"}
    return {"kind": kind, "metadata": identity | dict(metadata), **fields}


class Cluster:
    """Stands in for the API server, and for the watches that bring each write back to the cache."""

    def __init__(self):
        self.cache, self.objects, self.writes, self.events = InformerCache(), {}, [], []
        self.refusing, self.forbidden = set(), {}

    def put(self, obj):
        self.objects[obj["metadata"]["name"]] = obj
        self.cache.record(obj)

    def add_pool(self, name, replicas=1, owner=None, **roles):
        self.put(made("InferencePool", name, spec={"models": [{"name": "m", "source": "o/m"}], **roles}))
        owners = {"ownerReferences": [{"uid": owner or name, "controller": True}]}
        for role in {"prefill", "decode", *roles}:
            self.put(made("Deployment", f"{name}-{role}", owners, spec={"replicas": replicas}))
        self.put(pod(name, f"{name}-gateway-abc-0"))

    def replicas(self, name):
        return self.objects[name]["spec"]["replicas"]

    def reported(self, name):
        return self.objects[name].get("status", {}).get("autoscaling", {})

    def edit(self, name, **spec):
        pool = self.objects[name]
        metadata = {"generation": pool["metadata"]["generation"] + 1}
        spec = {field: it for field, it in (pool["spec"] | spec).items() if it}
        self.put(pool | made("InferencePool", name, metadata, spec=spec))

    async def merge_as(self, manager, ref, subresource, patch):
        if subresource in self.refusing:
            raise KubeApiError(503, "down")
        if ref.name in self.forbidden:
            raise KubeApiError(self.forbidden[ref.name], "denied by a policy")
        self.writes.append((ref.name, subresource))
        if subresource == "scale":
            self.put(self.objects[ref.name] | {"spec": patch["spec"]})
        elif "toolSources" in patch["status"]:
            status = self.objects[ref.name].get("status", {}) | patch["status"]
            self.put(self.objects[ref.name] | {"status": {key: it for key, it in status.items() if it}})
        elif (change := patch["status"]["autoscaling"]) is None:
            self.put(self.objects[ref.name] | {"status": {}})
        else:
            merged = {role: it for role, it in (self.reported(ref.name) | change).items() if it}
            self.put(self.objects[ref.name] | {"status": {"autoscaling": merged}})

    async def merge(self, ref, patch):
        self.writes.append((ref.name, "metadata"))
        old = self.objects[ref.name]
        self.put(old | {"metadata": old["metadata"] | patch["metadata"]})

    async def create(self, kind, event):
        self.events.append((event["involvedObject"]["name"], event["type"], event["reason"]))


@asynccontextmanager
async def gateways(handler):
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


@pytest.fixture
async def cluster(monkeypatch):
    """`answers` has what each pool's gateway says. One that is not in it never answers."""
    cluster = Cluster()
    cluster.answers, cluster.asked = {}, []

    async def answer(request):
        cluster.asked.append(pool := request.path[1:])
        return web.Response(text=cluster.answers.get(pool) or await asyncio.Future())

    async with gateways(answer) as url:
        monkeypatch.setattr(loop, "gateway_urls", lambda pool, _: [f"{url}/{pool}"])
        cluster.url = url
        monkeypatch.setattr(loop, "tool_urls", lambda pool, _: [f"{url}/{pool}-tools"])
        monkeypatch.setattr(poller, "POLL_SECONDS", 0.02)
        monkeypatch.setattr(loop, "REPORT_SECONDS", 0.3)
        running = asyncio.create_task(poller.run_pollers(loop.PoolAutoscaler, cluster, cluster.cache))
        yield cluster
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def turns(cluster, pool, count):
    wanted = cluster.asked.count(pool) + count
    await until(lambda: cluster.asked.count(pool) >= wanted)


async def test_a_pool_scales_to_zero_and_back_beside_pools_that_are_stuck_or_not_ours(cluster, monkeypatch):
    monkeypatch.setattr(pod_reports, "ANSWER_SECONDS", 600)
    cluster.add_pool("stuck", decode=AUTOSCALE)
    cluster.add_pool("invalid", decode=AUTOSCALE | {"replicas": 1})
    cluster.add_pool("foreign", owner="another", decode=AUTOSCALE)
    cluster.add_pool("fixed")
    cluster.add_pool("a", decode=AUTOSCALE)
    cluster.answers["a"] = figures("a")
    await until(lambda: cluster.events)
    assert (cluster.replicas("a-prefill"), cluster.replicas("a-decode")) == (1, 0)

    cluster.answers["a"] = figures("a", requests=1, decode_workers=0)
    await turns(cluster, "a", 40)
    assert cluster.reported("a") == {
        "decode": {"reason": "Woken", "message": "from 0 to 1: a request has arrived"}
    }
    assert cluster.writes == [("a-decode", "scale"), ("a", "status")] * 2
    assert cluster.events == [("a", "Normal", "Idle"), ("a", "Normal", "Woken")]
    assert set(cluster.asked) == {"a", "stuck"}


async def test_missing_signals_are_reported_once_and_cleared(cluster):
    cluster.answers["a"] = "not JSON"
    cluster.add_pool("a", replicas=3, decode=AUTOSCALE)
    await turns(cluster, "a", 40)
    assert (cluster.replicas("a-decode"), cluster.events) == (3, [("a", "Warning", "SignalsMissing")])
    cluster.answers["a"] = figures("a", decode_workers=3, decode_running=9, decode_fullness=2)
    await until(lambda: cluster.reported("a")["decode"]["reason"] == "Steady")
    assert cluster.writes == [("a", "status")] * 2


async def test_the_reason_for_a_change_outlasts_a_failed_write(cluster):
    cluster.refusing = {"status"}
    cluster.answers["a"] = figures("a", requests=1, arriving_tokens=1)
    cluster.add_pool("a", replicas=0, prefill=AUTOSCALE, decode=AUTOSCALE)
    await turns(cluster, "a", 3)
    assert (cluster.replicas("a-prefill"), cluster.replicas("a-decode")) == (1, 1)
    cluster.refusing = set()
    await until(lambda: cluster.events == [("a", "Normal", "Woken")] * 2)


@pytest.mark.parametrize(("instead", "replicas"), [({}, 1), ({"replicas": 0}, 0)])
async def test_a_role_that_is_let_go_at_zero_gets_a_pod_unless_the_spec_says_none(cluster, instead, replicas):
    cluster.answers["a"] = figures("a")
    cluster.add_pool("a", prefill=AUTOSCALE)
    await until(lambda: cluster.reported("a"))
    cluster.edit("a", prefill=instead)
    await until(lambda: not cluster.reported("a"))
    assert cluster.replicas("a-prefill") == replicas


async def test_tool_workers_follow_their_own_queue_and_are_let_go_with_their_section(cluster):
    cluster.answers["a-tools"] = calls("a", running=4, queued=7)
    cluster.add_pool("a", tools={"mcpServers": [WIKI], "autoscale": {"max": 4, "scaleDownAfter": "200ms"}})
    await until(lambda: cluster.events)
    assert cluster.reported("a")["tools"] == {
        "reason": "QueuedCalls",
        "message": "from 1 to 3: 4.0 running and 7.0 queued calls need 2.8 workers",
    }

    cluster.answers["a-tools"] = "not JSON"
    await until(lambda: cluster.reported("a")["tools"]["message"].startswith("no tool worker reports"))
    assert cluster.replicas("a-tools") == 3
    cluster.answers["a-tools"] = calls("a")
    await until(lambda: cluster.reported("a")["tools"]["reason"] == "LoadFell")
    assert (cluster.replicas("a-tools"), set(cluster.asked)) == (1, {"a-tools"})

    cluster.edit("a", tools=None)
    await until(lambda: not cluster.reported("a"))


@pytest.fixture
async def sources(cluster, monkeypatch):
    """Gives the status of the pool `a`, whose one tool worker answers as `a-tools`."""
    monkeypatch.setattr(tool_sources, "tool_urls", lambda pool, _: [f"{cluster.url}/{pool}-tools"])
    running = asyncio.create_task(poller.run_pollers(tool_sources.ToolSourcePoller, cluster, cluster.cache))
    yield lambda: cluster.objects["a"].get("status", {}).get("toolSources")
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running


async def test_a_server_that_is_down_is_reported_once_and_so_is_its_return(cluster, sources, monkeypatch):
    monkeypatch.setattr(tool_sources, "GAP_SECONDS", 600)
    monkeypatch.setattr(tool_sources, "REWORD_SECONDS", 600)
    cluster.answers["a-tools"] = calls("a", "down", "connection refused")
    cluster.add_pool("a", tools={"mcpServers": [WIKI]})
    await until(sources)
    for answer in (calls("a", "down", "in other words"), "not JSON", calls("another pool")):
        cluster.answers["a-tools"] = answer
        await turns(cluster, "a-tools", 3)
    assert sources() == [{"name": "wiki", "state": "Down", "reason": "connection refused"}]

    cluster.answers["a-tools"] = calls("a")
    await until(lambda: sources() == [{"name": "wiki", "state": "Up", "tools": 2}])
    cluster.answers["a-tools"] = "not JSON"
    monkeypatch.setattr(tool_sources, "GAP_SECONDS", 0)
    await until(lambda: sources() == [{"name": "wiki", "state": "Unknown"}])
    cluster.edit("a", tools=None)
    await until(lambda: sources() is None)
    assert cluster.events == [("a", "Warning", "ToolsDown"), ("a", "Normal", "ToolsUp")]
    assert cluster.writes == [("a", "status")] * 4


async def test_a_worker_with_tenants_is_the_last_to_be_removed(cluster, sources):
    cluster.answers["a-tools"] = calls("a", tenants=3)
    cluster.add_pool("a", tools={"mcpServers": [WIKI]})
    await until(sources)
    await turns(cluster, "a-tools", 3)
    (marked,) = (name for name, what in cluster.writes if what == "metadata")
    assert cluster.objects[marked]["metadata"]["annotations"] == {tool_sources.DELETION_COST: "3"}


def test_only_the_ready_pods_of_the_gateway_deployment_are_dialled():
    pods = [
        pod("a", "0", address="10.0.0.1"),
        pod("a", "1", address="fd00::1"),
        pod("a", "starting", ready="False"),
        pod("a", "labelled", owner="other"),
        pod("a", "unplaced", address=""),
    ]
    urls = pod_reports.gateway_urls("a", map(CachedObject.of, pods))
    assert urls == ["http://10.0.0.1:9090/load", "http://[fd00::1]:9090/load"]


@pytest.mark.parametrize("fault", [None, "silent", "endless", "redirect", "error", "other pool", "NaN", "{}"])
async def test_gateways_add_up_and_a_bad_answer_only_makes_the_sum_incomplete(fault):
    good = figures("a", queued_tokens=100, decode_running=7)

    async def answer(request):
        match request.path == "/second" and fault:
            case "silent":
                await asyncio.Future()
            case "endless":
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(b" " * 4096)
                    await asyncio.sleep(0.001)
            case "redirect":
                return web.Response(status=302, headers={"Location": "/first"})
            case "error":
                return web.Response(status=503, text=good)
            case "other pool":
                return web.Response(text=figures("b"))
            case "NaN":
                return web.Response(text=good.replace("100.0", "NaN"))
            case "{}":
                return web.Response(text="{}")
        return web.Response(text=good)

    async with gateways(answer) as url, pod_reports.new_session() as session:
        load = await pod_reports.poll_load(session, "a", [f"{url}/first", f"{url}/second"])
        assert await pod_reports.poll_load(session, "a", []) is None
    assert (load.own.queued_tokens, load.workers.decode_running) == (100 if fault else 200, 7)
    assert load.complete == (not fault)


@pytest.mark.parametrize(
    ("refused", "other", "code"), [("prefill", "decode", 403), ("decode", "prefill", 422)]
)
async def test_a_refused_count_is_reported_once_and_holds_up_no_other_role(cluster, refused, other, code):
    bounds = {"autoscale": {"min": 2, "max": 4}}
    cluster.forbidden[f"a-{refused}"] = code
    cluster.answers["a"] = figures("a")
    cluster.add_pool("a", prefill=bounds, decode=bounds)
    await until(lambda: len(cluster.asked) > 30)
    assert cluster.replicas(f"a-{other}") == 2
    assert cluster.reported("a")[refused]["message"] == "cannot scale to 2: denied by a policy"
    assert cluster.events.count(("a", "Warning", "ScaleRefused")) == 1
    cluster.forbidden.clear()
    await until(lambda: cluster.reported("a")[refused]["reason"] == "OutOfBounds")
    assert cluster.replicas(f"a-{refused}") == 2
