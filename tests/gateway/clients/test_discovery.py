"""Following EndpointSlices, against a stand-in for the API server that can misbehave."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateway.harness import eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from support.tools import running_tools
from tercet_core.settings.process import ServiceWorkers
from tercet_gateway.clients import discovery
from tercet_gateway.clients.discovery import ApiServer, ready_endpoints, ready_tools

SERVICES = ServiceWorkers(namespace="team", prefill_service="demo-prefill", decode_service="demo-decode")


def pod(address, uid=None, **conditions):
    return {"addresses": [address], "conditions": conditions, "targetRef": {"uid": uid or address}}


def endpoint_slice(*pods, service="demo-decode", port=9000, family="IPv4"):
    return {
        "metadata": {"name": f"{service}-{port}", "labels": {"kubernetes.io/service-name": service}},
        "addressType": family,
        "ports": [{"name": "metrics", "port": 1}, {"name": "grpc", "port": port}],
        "endpoints": list(pods) or None,
    }


def slice_of(worker, **conditions):
    return endpoint_slice(pod("127.0.0.1", str(worker.port), **conditions), port=worker.port)


def test_each_ready_pod_is_one_endpoint():
    slices = [
        endpoint_slice(pod("fd00::1", "a"), pod("fd00::9"), family="IPv6"),
        endpoint_slice(pod("192.0.2.1", "a", ready=True), pod("192.0.2.2", ready=False)),
        endpoint_slice(pod("192.0.2.3", ready=True, terminating=True)),
        endpoint_slice(pod("192.0.2.4"), service="demo-prefill"),
        endpoint_slice(pod("192.0.2.5"), service="another"),
        endpoint_slice() | {"ports": None},
    ]
    expected = {("decode", "192.0.2.1:9000"), ("decode", "[fd00::9]:9000"), ("prefill", "192.0.2.4:9000")}
    assert ready_endpoints(slices, SERVICES) == {(*each, "tercet") for each in expected}


def test_the_name_of_its_port_gives_a_pods_engine():
    vllm = endpoint_slice(pod("192.0.2.2")) | {"ports": [{"name": "grpc"}, {"name": "http", "port": 8000}]}
    assert ready_endpoints([endpoint_slice(pod("192.0.2.1")), vllm], SERVICES) == {
        ("decode", "192.0.2.1:9000", "tercet"),
        ("decode", "192.0.2.2:8000", "vllm"),
    }


class Api:
    def __init__(self, token_file):
        self.token_file = token_file
        self.token = "first"
        self.items = []
        self.services = "demo-prefill,demo-decode"
        self.lines = asyncio.Queue()

    def send(self, kind, item):
        self.lines.put_nowait(json.dumps({"type": kind, "object": item}))

    async def handle(self, request):
        if request.headers["Authorization"] != f"Bearer {self.token}":
            raise web.HTTPUnauthorized
        assert request.query["labelSelector"] == f"kubernetes.io/service-name in ({self.services})"
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": self.items})
        assert request.query["resourceVersion"] == "7"
        response = web.StreamResponse()
        await response.prepare(request)
        while line := await self.lines.get():
            await response.write(f"{line}\n".encode())
        return response


@pytest.fixture
async def api(tmp_path, monkeypatch):
    api = Api(tmp_path / "token")
    api.token_file.write_text("first\n")
    app = web.Application()
    app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/team/endpointslices", api.handle)
    async with TestServer(app) as server:
        monkeypatch.setattr(
            ApiServer, "in_cluster", lambda: ApiServer(str(server.make_url("")), api.token_file)
        )
        monkeypatch.setattr(discovery, "_RETRY_SECONDS", 0.05)
        yield api


async def test_new_pods_get_traffic_and_terminating_ones_finish_theirs(api):
    async with ScriptedWorker() as old, ScriptedWorker() as new, gateway_inside(SERVICES) as gateway:
        await gateway.ready()
        held = gateway.complete("a")
        await eventually(lambda: gateway.metric("tercet_gateway_queued_requests"), "the request to be held")
        api.send("ADDED", slice_of(old) | {"padding": "x" * 1_000_000})
        start = await old.next_start()

        api.send("MODIFIED", slice_of(old, ready=False, terminating=True))
        await gateway.connected(decode=0)
        api.send("ADDED", slice_of(new))
        api.send("DELETED", slice_of(old))
        for _ in range(2):
            reply = gateway.complete("a")
            await new.answer()
            assert (await reply).status_code == 200

        old.send(start, tokens=[100], finish="FINISH_LENGTH")
        assert (await held).json()["timings"]["migrations"] == 0
        await eventually(lambda: old.sessions == 0, "the old pod's session to close")


@pytest.mark.parametrize("fault", ["expired", "garbage", "wrong shape", "closed", "token replaced"])
async def test_a_broken_watch_heals_and_known_workers_stay(api, fault):
    async with ScriptedWorker() as first, ScriptedWorker() as second:
        api.items = [slice_of(first)]
        async with gateway_inside(SERVICES) as gateway:
            await gateway.connected(decode=1)
            api.items.append(slice_of(second))
            if fault == "expired":
                api.send("ERROR", {"code": 410, "message": "too old resource version"})
            else:
                api.lines.put_nowait({"garbage": "{", "wrong shape": "[]"}.get(fault))
            if fault == "token replaced":
                api.token = "second"
                await eventually(lambda: gateway.metric("tercet_gateway_reload_failures_total"), "a refusal")
                await gateway.ready()
                await gateway.connected(decode=1)
                api.token_file.write_text("second")
            await gateway.connected(decode=2)


async def test_tool_workers_are_found_in_the_same_watch(api):
    services = SERVICES.model_copy(update={"tools_service": "demo-tools"})
    api.services += ",demo-tools"
    with running_tools(builtin=()) as worker:
        tools = endpoint_slice(pod("127.0.0.1"), service="demo-tools", port=worker.settings.port)
        assert not ready_endpoints([tools], services) and not ready_tools([tools], SERVICES)
        async with gateway_inside(services) as gateway:
            await gateway.ready()
            api.send("ADDED", tools)
            await gateway.connected(tools=1, decode=0)
            api.send("DELETED", tools)
            await gateway.connected(tools=0)


async def test_a_gateway_is_not_ready_before_its_first_list(api):
    api.token = "other"
    async with gateway_inside(SERVICES) as gateway:
        assert (await gateway.complete([5] * 9000)).status_code == 400
        reply = await gateway.http.get("/readyz")
        assert reply.status_code == 503
        api.token = "first"
        await gateway.ready()
