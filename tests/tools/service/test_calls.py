"""Calls through a gateway's client to a real worker, its sandbox and servers made with the SDK."""

import asyncio
import json

import grpc
import psutil
import pytest

from gateway.harness import eventually, gateway_inside
from support.processes import offered
from support.tools import SERVER_TOOLS, McpServer, report_of, running_tools, wait_for_servers
from tercet_core.settings.process import LIVENESS_SERVICE, StaticWorkers
from tercet_gateway.types.tools import BUILT_IN, PYTHON, ToolResult
from tercet_proto.transport import MAX_ARGUMENT_BYTES, open_channel
from tercet_proto.v1 import tools_pb2 as pb
from tercet_proto.v1.tools_pb2_grpc import ToolsStub
from tercet_tools.providers.results import MAX_TEXT_BYTES

each_server = pytest.mark.parametrize("server", ["web", "old", "command"])


def call(tools, server, name, tenant="a", **arguments):
    return asyncio.create_task(tools.call(server, name, json.dumps(arguments), tenant))


def active(pool, server, state):
    return pool.worker.metric("tercet_tool_active_calls", server=server, state=state)


@pytest.mark.parametrize(
    ("code", "text", "failed"),
    [
        ("print(6 * 7, 'é')", "42 é\n", False),
        ("pass", "[exit status 0, and nothing was printed]", False),
        ("import sys; print('a', end=''); sys.exit('b')", "a\n[stderr]\nb\n[exit status 1]", True),
    ],
)
async def test_python_returns_output_errors_and_exit_status(tools, code, text, failed):
    assert await call(tools, BUILT_IN, PYTHON, code=code) == ToolResult(text, failed)


async def test_a_limit_is_a_result_that_names_it(tools, pool):
    result = await call(tools, BUILT_IN, PYTHON, code="while True: print('x' * 99)")
    assert result.failed and "[stopped at the limit on output: 4 KiB]" in result.text
    assert pool.worker.metric("tercet_tool_limits_hit_total", limit="output") == 1


async def test_cancelling_stops_python(tools, pool):
    running = call(tools, BUILT_IN, PYTHON, code="import time; time.sleep(600)")
    started = lambda: pool.worker.metric("tercet_tool_queue_seconds_count", server="(sandbox)")  # noqa: E731
    before = started()
    await eventually(lambda: started() > before, "the call to start")
    running.cancel()
    await eventually(lambda: not active(pool, "(sandbox)", "running"), "the call to stop", 20)
    assert pool.worker.metric("tercet_tool_calls_total", server="(sandbox)", outcome="cancelled") == 1


@pytest.mark.parametrize(
    ("server", "name", "arguments", "words"),
    [
        (BUILT_IN, PYTHON, '{"code": "print(', "not valid JSON"),
        (BUILT_IN, PYTHON, "", "not valid JSON"),
        (BUILT_IN, PYTHON, "[]", "not a JSON object"),
        (BUILT_IN, PYTHON, '{"code": 1}', "needs the argument code"),
        (BUILT_IN, PYTHON, '{"code": "\ud800"}', "not valid Unicode"),
        pytest.param(BUILT_IN, PYTHON, " " * (MAX_ARGUMENT_BYTES + 1), "over 4 MiB", id="large"),
        (BUILT_IN, "perl", "{}", "no built-in tool 'perl'"),
        ("wiki", "echo", "{}", "no MCP server 'wiki'"),
        ("web", "shout", "{}", "shout"),
        ("web", "echo", '{"text": []}', "text"),
        ("locked", "echo", "{}", "HTTP 401"),
    ],
)
async def test_a_call_that_cannot_run_says_why(tools, pool, server, name, arguments, words):
    before = pool.servers["web"].calls()
    result = await tools.call(server, name, arguments, "a")
    assert result.failed and words in result.text
    assert pool.servers["web"].calls() == before


@each_server
async def test_a_server_lists_all_its_pages_and_runs_its_tools(tools, server):
    listing = await tools.listing(server, "a")
    assert [tool.name for tool in listing.tools] == SERVER_TOOLS and listing.error is None
    echo = listing.tools[0]
    assert (echo.description, echo.annotations) == ("Say the text back.", {"readOnlyHint": True})
    assert echo.input_schema["required"] == ["text"]
    assert await call(tools, server, "echo", text="é\n\x00🙂") == ToolResult("é\n\x00🙂", False)
    assert await call(tools, server, "picture") == ToolResult("[image/png content is left out]", False)
    result = await call(tools, server, "fail", message="no such page")
    assert result.failed and "no such page" in result.text


@each_server
async def test_a_long_result_loses_its_middle(tools, server):
    text, failed, _ = await call(tools, server, "long", words=300_000)
    assert not failed and MAX_TEXT_BYTES - 9 < len(text) <= MAX_TEXT_BYTES
    assert text.startswith("0 1 2 ") and text.endswith(" 299999") and "is left out" in text


@each_server
async def test_cancelling_a_call_stops_the_servers_tool(tools, pool, server):
    arguments = {"seconds": 601.0, "until": ""}
    running = call(tools, server, "sleep", **arguments)
    await eventually(lambda: arguments in pool.servers[server].calls("sleep"), "the call to start")
    running.cancel()
    await eventually(lambda: arguments in pool.servers[server].calls("sleep", "cancelled"), "it to stop")


async def test_a_call_that_outlasts_its_timeout_is_a_result(tools, pool):
    await asyncio.to_thread(wait_for_servers, pool.worker, ["hasty"])
    result = await call(tools, "hasty", "sleep", seconds=602)
    assert result == ToolResult("the server hasty did not answer in 0.2 s; the call may have run", True)


async def test_a_full_server_queues_its_own_calls_and_delays_no_other(tools, pool, tmp_path):
    calls = [call(tools, "web", "sleep", seconds=600, until=str(tmp_path / "go")) for _ in range(5)]
    await eventually(lambda: active(pool, "web", "queued") == 3, "a queue")
    assert active(pool, "web", "running") == 2
    assert await call(tools, "old", "echo", text="free") == ToolResult("free", False)
    assert await call(tools, BUILT_IN, PYTHON, code="print(1)") == ToolResult("1\n", False)
    report = await eventually(lambda: (it := report_of(pool.worker)) and it.queued and it, "the report")
    assert report.capacity == 2 and 0 < report.running <= 2
    calls.pop().cancel()
    (tmp_path / "go").touch()
    assert await asyncio.gather(*calls) == [ToolResult("awake", False)] * 4


async def test_a_command_gets_only_its_own_variables_and_no_secret_gets_out(tools, pool):
    seen = (await call(tools, "command", "environment")).text
    variables = json.loads(seen)
    inherited = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "TMPDIR", "LC_CTYPE", "pid"}
    assert {name: it for name, it in variables.items() if name not in inherited} == {
        "PASSWORD": "[secret]",
        "PAGE": "2",
    }
    seen += (await call(tools, "web", "fail", message=f"{pool.secrets[0]} has expired")).text
    await eventually(lambda: "PASSWORD" in pool.worker.log(), "the command's output in the log")
    seen += pool.worker.log() + wait_for_servers(pool.worker, ["locked"], "down").model_dump_json()
    assert "[secret] has expired" in seen
    assert not [secret for secret in pool.secrets if secret in seen]


async def test_a_command_that_dies_is_started_again_and_its_call_is_not_repeated(tools, pool):
    result = await call(tools, "command", "crash")
    assert result.failed and "may have run" in result.text
    assert await call(tools, BUILT_IN, PYTHON, code="print(2)") == ToolResult("2\n", False)
    async with asyncio.timeout(120):
        while (result := await call(tools, "command", "environment")).failed:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    assert pool.servers["command"].calls("crash") == [{}]


async def test_a_server_that_is_down_shows_in_the_report_and_the_worker_stays_ready(tools, pool):
    report = wait_for_servers(pool.worker, ["locked"], "down")
    assert report.pool == "test" and report.sandbox.state == "up"
    assert "HTTP 401" in report.servers["locked"].reason
    assert report.servers["web"].tools == len(SERVER_TOOLS)
    assert (await tools.listing("locked", "a")).error.startswith("the server locked is down: ")
    assert [pool.worker.metric("tercet_tool_server_up", server=it) for it in ("locked", "web")] == [0, 1]
    assert pool.worker.is_serving("") and pool.worker.is_serving(LIVENESS_SERVICE)


async def test_nothing_runs_before_go(pool):
    start = pb.CallCommand(call=pb.ToolCall(server="web", name="echo", arguments='{"text": "never"}'))
    async with open_channel(pool.worker.address) as channel:
        for commands in ([start], [start, start], [pb.CallCommand(go=pb.Go())]):
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                _ = [event async for event in ToolsStub(channel).Call(iter(commands))]
            assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert {"text": "never"} not in pool.servers["web"].calls()
    assert not active(pool, "web", "running")


async def test_many_calls_at_once_each_get_their_own_result(tools):
    def one(number):
        server = [BUILT_IN, "web", "old", "command"][number % 4]
        if server == BUILT_IN:
            return call(tools, server, PYTHON, f"t{number % 3}", code=f"print({number}, end='')")
        return call(tools, server, "echo", f"t{number % 3}", text=str(number))

    assert await asyncio.gather(*map(one, range(80))) == [
        ToolResult(str(number), False) for number in range(80)
    ]


async def test_a_worker_that_stops_ends_what_outlasts_the_drain_and_leaves_no_process(connect, tmp_path):
    with (
        McpServer("command", stdio=True) as server,
        running_tools(server, drain_seconds=0.2, scratch_dir=tmp_path) as worker,
    ):
        tools = connect(worker)
        params = {"name": PYTHON, "arguments": {"code": "import time; time.sleep(600)"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}

        async def through_mcp():
            workers = StaticWorkers(decode=(), tools=[worker.address])
            async with gateway_inside(workers, models=(), tools=offered([worker])) as gateway:
                reply = await gateway.http.post("/mcp", json=body)
                return ToolResult(reply.json()["error"]["message"], reply.status_code == 502)

        calls = [
            asyncio.create_task(through_mcp()),
            call(tools, "command", "sleep", seconds=600),
            call(tools, BUILT_IN, PYTHON, code="import time; time.sleep(600)"),
        ]
        await eventually(
            lambda: server.calls() and worker.metric("tercet_tool_queue_seconds_count") == 3, "the calls"
        )
        children = psutil.Process(worker.popen.pid).children(recursive=True)
        assert await asyncio.to_thread(worker.stop) == 0
        *others, repeatable = results = await asyncio.gather(*calls)
        assert all(it.failed for it in results) and all("may have run" in it.text for it in others)
        assert "a tool worker was not ready" in repeatable.text
        assert len(children) > 1 and not [
            it for it in children if it.is_running() and it.status() != "zombie"
        ]
        assert not list(tmp_path.iterdir()) and "Traceback" not in worker.log()
