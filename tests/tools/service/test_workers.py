"""A gateway's choice between two tool workers, and what becomes of calls when one drains, dies or freezes."""

import asyncio
import json
import signal
from types import SimpleNamespace

import pytest

from gateway.harness import eventually, gateway_inside
from support.processes import offered, running
from support.tools import McpServer, report_of, tool_worker, wait_for_servers
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import GatewaySettings, GatewayToolSettings, StaticWorkers
from tercet_gateway.clients import dialer
from tercet_gateway.clients.tools import client as link
from tercet_gateway.clients.tools import pool
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.types.tools import BUILT_IN, PYTHON, ToolListResult, ToolResult
from tercet_proto.v1 import tools_pb2 as pb


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """Neither has a sandbox, since its scratch folder cannot be made."""
    (file := tmp_path_factory.mktemp("tools") / "file").touch()
    with McpServer("web") as web:
        settings = {"concurrency": 1, "scratch_dir": file / "scratch", "drain_seconds": 120}
        with running(tool_worker(web, **settings), tool_worker(web, **settings)) as workers:
            yield web, *workers


@pytest.fixture
async def two(processes, connect, tmp_path):
    """The client knows only the first worker until `add_second`."""
    web, first, second = processes
    for worker in (first, second):
        if worker.popen.poll() is not None:
            worker.start().wait_ready()
        wait_for_servers(worker, ["web"])
    tools, go = connect(first), tmp_path / "go"

    def call(name="echo", **arguments):
        return asyncio.create_task(tools.call("web", name, json.dumps(arguments), "a"))

    async def fill_first():
        """Returns a call that runs until `go` exists, and one that is queued behind it."""
        slow = call("sleep", **(arguments := {"seconds": 600, "until": str(go)}))
        await eventually(lambda: arguments in web.calls(), "the call to start")
        queued = call(text=str(go))
        await eventually(lambda: first.metric("tercet_tool_active_calls", state="queued"), "a queue")
        return slow, queued

    async def add_second():
        tools.update({first.address, second.address})
        await eventually(lambda: len(tools._serving("web")) == 2, "both workers")

    def times_run():
        return [sum(str(go) in it.values() for it in web.calls(tool)) for tool in ("sleep", "echo")]

    return SimpleNamespace(**locals())


async def test_calls_go_to_the_worker_with_less_to_do(two, monkeypatch):
    monkeypatch.setattr(link, "_RECONSIDER_SECONDS", 600)
    slow, queued = await two.fill_first()
    await two.add_second()
    other_gateway = two.connect(two.first, two.second)
    await eventually(lambda: len(other_gateway._serving("web")) == 2, "both workers")
    for tools in [two.tools, other_gateway] * 3:
        assert await tools.call("web", "echo", '{"text": "free"}', "a") == ToolResult("free", False)
    assert not queued.done()
    two.go.touch()
    assert not any(result.failed for result in await asyncio.gather(slow, queued))


async def test_mcp_requests_avoid_an_idle_worker_that_lacks_a_server(two, monkeypatch):
    monkeypatch.setattr(link, "_RECONSIDER_SECONDS", 600)
    calls = await two.fill_first()
    await two.add_second()
    idle = await two.tools.choose(None, "a")
    assert idle.address == two.second.address
    for state in (pb.SERVER_STATE_STARTING, pb.SERVER_STATE_DOWN):
        idle.servers["web"] = link.ToolServerStatus(state, "", ())
        assert (await two.tools.choose(None, "a")).address == two.first.address
    two.go.touch()
    await asyncio.gather(*calls)


async def test_a_queued_call_moves_to_a_new_worker_and_an_unlisted_one_finishes(two):
    slow, queued = await two.fill_first()
    two.tools.update({two.second.address})
    assert not (await queued).failed and not slow.done()
    two.go.touch()
    assert await slow == ToolResult("awake", False) and two.times_run() == [1, 1]


async def test_a_draining_worker_finishes_what_runs_and_hands_back_the_rest(two, monkeypatch):
    monkeypatch.setattr(link, "_RECONSIDER_SECONDS", 600)
    slow, queued = await two.fill_first()
    await two.add_second()
    two.first.signal(signal.SIGTERM)
    assert not (await queued).failed and not two.first.is_ready()
    two.go.touch()
    assert await slow == ToolResult("awake", False) and two.times_run() == [1, 1]
    assert await asyncio.to_thread(two.first.popen.wait, 60) == 0
    assert "Traceback" not in two.first.log()


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
async def test_only_a_call_that_had_not_started_is_taken_from_a_lost_worker(two, monkeypatch, fault):
    monkeypatch.setattr(link, "_RECONSIDER_SECONDS", 600)
    slow, queued = await two.fill_first()
    two.first.signal(fault)
    try:
        with monkeypatch.context() as hurry:
            if fault == signal.SIGSTOP:
                hurry.setattr(dialer, "SILENCE_SECONDS", 0.5)
            assert await slow == ToolResult(
                "the tool worker was lost during the call, which may have run", True
            )
        two.tools.update({two.first.address, two.second.address})
        assert not (await queued).failed and two.times_run() == [1, 1]
    finally:
        two.go.touch()
        if fault == signal.SIGKILL:
            two.first.kill()
        else:
            two.first.signal(signal.SIGCONT)


async def test_a_call_waits_for_a_worker_but_not_for_ever(processes, connect, monkeypatch):
    tools = connect(second := processes[2])
    tools.update(set())
    with monkeypatch.context() as hurry:
        hurry.setattr(pool, "WAIT_SECONDS", 0.1)
        reason = "a tool worker was not ready within 0.1 s"
        assert await tools.listing("web", "a") == ToolListResult(error=reason)
        assert await tools.call("web", "echo", "{}", "a") == ToolResult(
            f"the call did not run: {reason}", True
        )
    waiting = asyncio.create_task(tools.call("web", "echo", '{"text": "late"}', "a"))
    await asyncio.sleep(0.1)
    tools.update({second.address})
    assert await waiting == ToolResult("late", False)


async def test_without_a_sandbox_python_is_off_and_says_why(processes, connect):
    tools = connect(second := processes[2])
    sandbox = report_of(second).sandbox
    assert sandbox.state == "down" and "Not a directory" in sandbox.reason
    assert await tools.listing(BUILT_IN, "a") == ToolListResult(error=f"python is off: {sandbox.reason}")
    result = await tools.call(BUILT_IN, PYTHON, '{"code": ""}', "a")
    assert result.failed and sandbox.reason in result.text and second.is_ready()


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
async def test_tools_come_and_go_with_the_gateways_settings(processes, engine):
    web, _, second = processes
    without = GatewaySettings(pool="test", models=(), engine=engine, workers=StaticWorkers(decode=()))
    assert "tools" not in without.to_json()
    workers = StaticWorkers(decode=(), tools=[second.address])
    tools = GatewayToolSettings(servers={"web": web.url}, max_calls=3)
    gateway = Gateway(without, None, GatewayMetrics())
    try:
        for _ in range(2):
            assert (
                not gateway.tools.servers
                and "no MCP server" in (await gateway.tools.listing("web", "a")).error
            )
            gateway.configure(without.model_copy(update={"workers": workers, "tools": tools}), None)
            assert (gateway.tools.servers, gateway.tools.settings.max_calls) == ({"web": web.url}, 3)
            assert await gateway.tools.call("web", "echo", '{"text": "on"}', "a") == ToolResult("on", False)
            gateway.configure(without, None)
    finally:
        await gateway.close()


async def test_a_local_gateway_is_ready_once_its_tool_workers_are():
    absent = tool_worker()
    workers = StaticWorkers(decode=(), tools=[absent.address])
    async with gateway_inside(workers, models=(), tools=offered([absent])) as gateway:
        async with asyncio.timeout(30):
            while "tool worker" not in (reply := await gateway.http.get("/readyz")).text:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        assert reply.status_code == 503 and absent.address in reply.text
