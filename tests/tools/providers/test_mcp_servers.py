"""What a worker does about MCP servers that restart, hang or cannot start."""

import asyncio
import os
import signal
import sys

import httpx2
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer
from mcp.client.streamable_http import StreamableHTTPTransport

from gateway.harness import eventually
from support.mcp_connections import ask, connected, eval_server, reaches
from support.processes import free_port
from support.tools import SERVER_TOOLS, McpServer
from tercet_core.settings.process import McpServerSettings, McpValue
from tercet_tools.providers.base import McpErrorResult, ToolListing
from tercet_tools.providers.mcp import connection, tool_list, transports


@pytest.fixture(scope="module")
def servers():
    legacy = {"LEGACY": "1", "LOST": "400"}
    with McpServer("new", variables={"PAGE": "3"}) as new, McpServer("old", variables=legacy) as old:
        yield {server.name: server.wait_ready() for server in (new, old)}


async def test_a_server_that_stops_is_down_until_it_is_back(servers, monkeypatch):
    monkeypatch.setattr(connection, "_RETRY_SECONDS", (0, 0.25))
    server = servers["new"]
    async with connected(server.settings) as source:
        server.kill()
        assert "Connection refused" in await ask(source, text="lost")
        await reaches(source, "down")
        assert source.refusal("echo", {}, "a") == "the server new is down: Connection refused"
        server.start()
        await reaches(source, "up")
        assert await ask(source, text="back") == "back"


async def test_a_call_outlives_the_session_that_a_restart_ended(servers, monkeypatch):
    monkeypatch.setattr(connection, "CHECK_SECONDS", 600)
    server = servers["old"]
    async with connected(server.settings) as source:
        server.kill()
        await asyncio.to_thread(server.start().wait_ready)
        assert await ask(source, text="once") == "once"
        assert server.calls("echo").count({"text": "once"}) == 1


@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "silence"])
async def test_a_session_outlasts_a_fault_on_the_way_to_its_server(servers, monkeypatch, fault):
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.05)
    send, sessions = httpx2.AsyncHTTPTransport.handle_async_request, []

    async def noting(transport, request):
        sessions.append(request.headers.get("mcp-session-id"))
        return await send(transport, request)

    async def failing(*_):
        if fault == "reset":
            raise httpx2.ReadError("reset")
        if fault == "silence":
            await asyncio.sleep(0.5)
        return httpx2.Response(503 if fault == "silence" else fault, stream=httpx2.ByteStream(b""))

    async with connected(servers["old"].wait_ready().settings) as source:
        monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", noting)
        assert await ask(source, text="before") == "before"
        with monkeypatch.context() as broken:
            broken.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", failing)
            broken.setattr(connection, "ANSWER_SECONDS", 0.2)
            await reaches(source, "down")
        await reaches(source, "up")
        assert await ask(source, text="after") == "after"
        assert len(set(sessions)) == 1 and sessions[0]


async def test_a_session_that_never_works_again_is_replaced(servers, monkeypatch):
    send, broken = httpx2.AsyncHTTPTransport.handle_async_request, []

    async def failing(transport, request):
        if not broken:
            broken.append(request.headers["mcp-session-id"])
        if request.headers.get("mcp-session-id") in broken:
            return httpx2.Response(502, stream=httpx2.ByteStream(b""))
        return await send(transport, request)

    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(connection, "KEEP_SESSION_SECONDS", 0.5)
    async with connected(servers["old"].wait_ready().settings) as source:
        assert await ask(source, text="before") == "before"
        monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", failing)
        await reaches(source, "down")
        await reaches(source, "up")
        assert await ask(source, text="after") == "after"


async def test_a_call_that_is_refused_in_a_live_session_fails_without_waiting(servers):
    async with connected(servers["old"].wait_ready().settings) as source:
        assert "answered with an error" in await ask(source, text="refuse me")
        assert await ask(source, text="next") == "next"


async def test_a_secret_that_is_a_common_word_does_not_rename_a_tool(servers):
    headers = {"X-Stage": McpValue(variable="STAGE")}
    settings = servers["new"].wait_ready().settings.model_copy(update={"headers": headers})
    async with connected(settings, STAGE="environment variables") as source:
        (tool,) = (it for it in source.listing.tools if it.name == "environment")
        assert tool.description.startswith("Return the server's [secret] and")


async def test_a_server_that_hangs_is_found_out_with_no_call(servers, monkeypatch):
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.1)
    server = servers["new"].wait_ready()
    async with connected(server.settings) as source:
        with monkeypatch.context() as hurry:
            hurry.setattr(connection, "ANSWER_SECONDS", 0.3)
            server.popen.send_signal(signal.SIGSTOP)
            try:
                await reaches(source, "down")
            finally:
                server.popen.send_signal(signal.SIGCONT)
        assert source.listing == ToolListing("down", "it does not answer")
        await reaches(source, "up")


async def test_a_failed_check_does_not_end_a_running_call(servers, monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.05)
    server, arguments = servers["new"].wait_ready(), {"seconds": 600, "until": str(tmp_path / "go")}
    async with connected(server.settings) as source:
        running = asyncio.create_task(ask(source, "sleep", **arguments))
        await eventually(lambda: arguments in server.calls(), "the call to start")
        checks = []

        async def busy(*_, **__):
            checks.append(1)
            raise connection.MCPError(-32000, "too many requests")

        monkeypatch.setattr(connection.Client, "list_tools", busy)
        await eventually(lambda: len(checks) > 1, "checks to fail")
        (tmp_path / "go").touch()
        assert await running == "awake"
        await reaches(source, "down")


async def test_a_crash_within_the_sdk_costs_only_a_connection(servers, monkeypatch):
    async def crash(*_):
        raise RuntimeError("within the transport")

    async with connected(servers["new"].wait_ready().settings) as source:
        with monkeypatch.context() as broken:
            broken.setattr(StreamableHTTPTransport, "_handle_post_request", crash)
            assert (await source.call("echo", {"text": "lost"}, "a")).is_error
            await reaches(source, "down")
        await reaches(source, "up")
        assert await ask(source, text="back") == "back"


@pytest.mark.parametrize("name", ["new", "old"])
async def test_an_answer_past_the_limit_fails_only_its_call(servers, monkeypatch, name):
    monkeypatch.setattr(transports, "MAX_MESSAGE_BYTES", 100_000)
    async with connected(servers[name].wait_ready().settings) as source:
        assert (await source.call("long", {"words": 50_000}, "a")).is_error
        assert await ask(source, text="next") == "next"


@pytest.mark.parametrize(("limit", "words"), [("MAX_PAGES", "over 2 pages"), ("MAX_LIST_BYTES", "MiB")])
async def test_a_list_of_tools_has_limits(servers, monkeypatch, limit, words):
    monkeypatch.setattr(tool_list, limit, 2)
    async with connected(servers["new"].wait_ready().settings, "down") as source:
        assert words in source.listing.reason


@pytest.mark.parametrize(
    "variables",
    [{"BLANK": "3"}, {"BLANK": str(len(SERVER_TOOLS)), "LEGACY": "1"}],
    ids=["leads to a page", "ends an older server's list"],
)
async def test_an_empty_cursor(variables):
    with McpServer("it", variables={"PAGE": "3", **variables}) as server:
        async with connected(server.wait_ready().settings) as source:
            assert [tool.name for tool in source.listing.tools] == SERVER_TOOLS


@pytest.mark.parametrize(
    ("name", "fault"), [("127.0.0.1", None), ("another.example", "certificate is not valid for '127.0.0.1'")]
)
async def test_an_https_server_needs_a_trusted_certificate_for_its_name(monkeypatch, tmp_path, name, fault):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    variables = {"CERTIFICATE": str(tmp_path / "server.pem"), "TOKEN": "the-token"}
    headers = {"Authorization": McpValue(text="Bearer ", variable="KEY")}
    monkeypatch.setenv("no_proxy", "*")
    with McpServer("it", variables=variables, headers=headers) as server:
        async with connected(server.wait_ready().settings, "down", KEY="the-token") as source:
            assert "unable to get local issuer certificate" in source.listing.reason
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        async with connected(server.settings, "down" if fault else "up", KEY="the-token") as source:
            assert (fault or "in private") in await ask(source, text="in private")


COMPLAINS = (sys.executable, "-c", "import os, sys; sys.exit('bad key ' + os.environ['KEY'])")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"command": ["/no/such-program"]}, "/no/such-program: No such file or directory"),
        (
            {"command": COMPLAINS, "env": {"KEY": McpValue(variable="SHORT")}},
            "it last wrote: bad key [secret]",
        ),
        ({"command": COMPLAINS, "env": {"KEY": McpValue(variable="UNSET")}}, "the secret for KEY is missing"),
        ({"headers": {"X-Key": McpValue(variable="LINES")}}, "the header X-Key must be one line of ASCII"),
        ({}, "Connection refused"),
    ],
)
async def test_a_server_that_cannot_start_says_why(settings, reason):
    url = None if "command" in settings else f"http://127.0.0.1:{free_port()}/mcp"
    settings = McpServerSettings(name="it", url=url, **settings)
    async with connected(settings, "down", SHORT="k3y", LINES="one\r\nX-Other: two") as source:
        await eventually(lambda: reason in source.listing.reason, f"{reason} in {source.listing}")


EARLY = """
import json, sys
hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": {"name": "", "version": ""}}
results = {"initialize": hello, "tools/list": {"tools": []}}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        answer = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
        print(json.dumps(answer), flush=True)
"""


async def test_a_command_that_dies_of_an_unknown_request_is_given_the_handshake_first():
    async with connected(McpServerSettings(name="it", command=(sys.executable, "-c", EARLY))) as source:
        assert source.listing == ToolListing("up", tools=[], stateful=True)


async def test_a_redirect_takes_no_credentials_to_another_server():
    asked = []

    async def record(request):
        asked.append(request)
        return web.Response()

    async def redirect(_):
        raise web.HTTPTemporaryRedirect(second.make_url("/mcp"))

    apps = [web.Application(), web.Application()]
    for app, handler in zip(apps, (redirect, record), strict=True):
        app.router.add_route("*", "/mcp", handler)
    async with TestServer(apps[0]) as first, TestServer(apps[1]) as second:
        headers = {"X-Key": McpValue(variable="KEY")}
        settings = McpServerSettings(name="it", url=str(first.make_url("/mcp")), headers=headers)
        async with connected(settings, "down", KEY="for the first") as source:
            assert "not followed" in source.listing.reason and not asked


async def test_a_command_that_never_answers_is_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "COMMAND_START_SECONDS", 2)
    monkeypatch.setattr(connection, "_RETRY_SECONDS", (600,))
    command = ("sh", "-c", 'echo $$ > "$0"; exec sleep 100', str(tmp_path / "pid"))
    async with connected(
        McpServerSettings(name="it", command=command, paths={str(tmp_path): True}), "down"
    ) as source:
        assert source.listing.reason == "it does not answer"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


async def test_a_refusal_says_whether_it_was_by_http_or_json_rpc(servers):
    async with connected(servers["old"].wait_ready().settings) as source:
        assert (await source.call("echo", {"text": "refuse me"}, "a")).http_status == 400
        assert not isinstance(await source.call("fail", {}, "a"), McpErrorResult)


@pytest.mark.parametrize(("milliseconds", "pause"), [(0, 10), (60_000, 60), (10**9, 300)])
async def test_the_next_list_waits_for_as_long_as_this_one_lasts(servers, monkeypatch, milliseconds, pause):
    pauses, list_tools = [], connection.Client.list_tools

    async def lasting(*arguments, **options):
        return (await list_tools(*arguments, **options)).model_copy(update={"ttl_ms": milliseconds})

    monkeypatch.setattr(connection.Client, "list_tools", lasting)
    monkeypatch.setattr(connection, "_jittered", lambda seconds: pauses.append(seconds) or seconds)
    async with connected(servers["new"].wait_ready().settings):
        assert pauses == [pause]


async def test_a_secret_in_a_list_of_tools_is_hidden_and_the_tool_still_works():
    async with connected(eval_server(env={"KEY": McpValue(variable="S")}), S="k3y-of-the-server") as source:
        schema = "{'type': 'object', 'properties': {os.environ['KEY']: {}}}"
        await ask(source, "run", code=f"[offer(it, {schema}) for it in ('echo', os.environ['KEY'])]")
        await eventually(lambda: len(source.listing.tools) > 1, "the new tools")
        assert [it.name for it in source.listing.tools] == ["run", "echo"]
        assert source.listing.tools[1].input_schema["properties"] == {"[secret]": {}}
        assert await ask(source, "echo", **{"[secret]": 1}) == '{"[secret]": 1}'
        assert await ask(source, "run", code="list(received[-2]) == [os.environ['KEY']]") == "True"
