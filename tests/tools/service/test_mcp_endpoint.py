"""`/mcp` on a gateway, through the official client."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from gateway.harness import eventually, gateway_inside, http
from support.processes import free_port, offered
from support.tools import SERVER_TOOLS, McpServer, running_tools, wait_for_servers
from tercet_core.settings.process import McpServerSettings, StaticWorkers
from tercet_gateway.clients.tools import pool
from tercet_gateway.clients.tools.client import ToolWorkerClient
from tercet_proto.transport import MAX_ARGUMENT_BYTES, TENANT_HEADER

LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
ACCEPT = {"Accept": "application/json, text/event-stream"}
each_mode = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(scope="module")
def running():
    gone = McpServerSettings(name="gone", url=f"http://127.0.0.1:{free_port()}/mcp")
    source = (Path(__file__).parents[2] / "support/mcp_shapes_server.py").read_text()
    shapes = McpServerSettings(name="shapes", command=(sys.executable, "-c", source))
    with McpServer("wiki", stdio=True) as wiki, running_tools(wiki, gone, shapes) as worker:
        wait_for_servers(worker, ["shapes"])
        yield worker, wiki


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "téam").write_text("the-key\n")
    return tmp_path


def gateway_of(running, **settings):
    workers = StaticWorkers(decode=(), tools=[running[0].address])
    return gateway_inside(workers, models=(), tools=offered(running[:1]), **settings)


@asynccontextmanager
async def official_client(gateway, mode, **headers):
    await gateway.ready()
    async with httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=60) as transport:
        url = str(gateway.http.base_url.join("/mcp"))
        async with Client(streamable_http_client(url, http_client=transport), mode=mode) as client:
            yield client


@each_mode
async def test_a_client_lists_and_calls_the_pools_tools(running, keys, mode):
    async with (
        gateway_of(running, keys_dir=keys) as gateway,
        official_client(gateway, mode, Authorization="Bearer the-key") as client,
    ):
        names = [tool.name for tool in (await client.list_tools()).tools]
        shapes = ["shapes__rows", "shapes__region", "shapes__audiences"]
        assert names == ["python", *(f"wiki__{name}" for name in SERVER_TOOLS), *shapes]
        result = await client.call_tool("python", {"code": "print(6 * 7)"})
        assert (result.content[0].text, result.is_error) == ("42\n", False)
        assert (await client.call_tool("wiki__echo", {"text": "é"})).structured_content == {"result": "é"}
        assert (await client.call_tool("wiki__picture")).content[0].mime_type == "image/png"
        long = (await client.call_tool("wiki__long", {"words": 700_000})).content[0].text
        assert long.endswith(" 699999") and "is left out" in long
        for name, arguments, words in [
            ("python", {"code": "1 / 0"}, "ZeroDivisionError"),
            ("python", None, "needs the argument code"),
            ("wiki__fail", {}, "it broke"),
            ("gone__echo", {}, "the server gone is down"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and words in result.content[0].text
        for name in ("echo", "wiki__absent", "absent__echo"):
            with pytest.raises(MCPError, match=f"there is no tool '{name}'") as raised:
                await client.call_tool(name, {})
            assert raised.value.code == -32602


@each_mode
async def test_rare_tools_and_results_fit_the_clients_revision(running, mode):
    async with gateway_of(running) as gateway, official_client(gateway, mode) as client:
        listed = {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}
        assert listed["shapes__region"]["properties"] == {"name": {"type": "string"}}
        assert (await client.call_tool("shapes__region", {"name": "north"})).content[0].text == "north"
        rows = await client.call_tool("shapes__rows")
        right = ([1, "é"], []) if mode == "auto" else (None, ['[1, "é"]'])
        assert (rows.structured_content, [block.text for block in rows.content]) == right
        last = (await client.call_tool("shapes__audiences")).content[-1]
        assert (last.text, last.annotations.audience) == ("for the user", ["user"])


async def test_a_model_does_not_read_what_is_only_for_the_user(running, connect):
    result = await connect(running[0]).call("shapes", "audiences", "{}", "default")
    assert result.text == "for all\nfor both\n[content that is only for the user is left out]"


@each_mode
async def test_a_client_cancels_its_own_call_and_not_another_clients_with_the_same_id(
    running, tmp_path, mode
):
    wiki = running[1]
    mine, theirs = ({"seconds": 600, "until": str(tmp_path / name)} for name in ("mine", "theirs"))
    async with (
        gateway_of(running) as gateway,
        official_client(gateway, mode) as client,
        official_client(gateway, mode) as other,
    ):
        calls = [
            asyncio.create_task(it.call_tool("wiki__sleep", own))
            for it, own in [(client, mine), (other, theirs)]
        ]
        await eventually(lambda: mine in wiki.calls() and theirs in wiki.calls(), "the calls to start")
        calls[0].cancel()
        await eventually(lambda: mine in wiki.calls(event="cancelled"), "the first to stop")
        assert not (await client.call_tool("wiki__echo", {"text": "still here"})).is_error
        assert theirs not in wiki.calls(event="cancelled") and not calls[1].done()
        if mode == "auto":
            calls[1].cancel()
    await eventually(lambda: theirs in wiki.calls(event="cancelled"), "the second to end with its client")
    await asyncio.gather(*calls, return_exceptions=True)
    assert '"level": "error"' not in running[0].log()


async def test_a_call_in_a_session_outlives_its_connection_until_any_gateway_cancels_it(running, keys):
    wiki = running[1]
    (keys / "other").write_text("another-key")

    def post(gateway, method, params, key="the-key", session="one", **fields):
        headers = (
            ACCEPT | {"Authorization": f"Bearer {key}"} | ({"Mcp-Session-Id": session} if session else {})
        )
        body = {"jsonrpc": "2.0", "method": method, "params": params, **fields}
        return gateway.http.post("/mcp", json=body, headers=headers)

    async def start_and_leave(gateway, arguments, **fields):
        params = {"name": "wiki__sleep", "arguments": arguments}
        call = asyncio.create_task(post(gateway, "tools/call", params, id=7, **fields))
        await eventually(lambda: arguments in wiki.calls(), "the call to start")
        call.cancel()
        await asyncio.wait([call])

    kept, plain = ({"seconds": seconds, "until": ""} for seconds in (601, 602))
    async with gateway_of(running, keys_dir=keys) as first, gateway_of(running, keys_dir=keys) as second:
        await start_and_leave(first, kept)
        await post(second, "tools/list", {}, id=1)
        await post(second, "notifications/cancelled", {"requestId": 7}, key="another-key")
        assert (await second.http.delete("/mcp", headers={"Mcp-Session-Id": "one"})).status_code == 401
        await start_and_leave(first, plain, session=None)
        await eventually(lambda: plain in wiki.calls(event="cancelled"), "the call with no session to stop")
        assert kept not in wiki.calls(event="cancelled")
        for request_id in (7, 8):
            assert (
                await post(second, "notifications/cancelled", {"requestId": request_id})
            ).status_code == 202
        await eventually(lambda: kept in wiki.calls(event="cancelled"), "the call to stop")
        late = {"name": "wiki__echo", "arguments": {"text": "overtaken"}}
        assert (await post(first, "tools/call", late, id=8)).status_code == 202
        assert late["arguments"] not in wiki.calls()


@pytest.fixture
def redirect(monkeypatch):
    """Makes the gateway hear another MCP port from its worker."""

    def to(port):
        def read(link):
            if (update := link.__dict__["last_update"]) is not None:
                update.mcp_port = port
            return update

        def store(link, update):
            link.__dict__["last_update"] = update

        monkeypatch.setattr(ToolWorkerClient, "last_update", property(read, store), raising=False)

    return to


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n{"], ids=len)
async def test_the_key_is_checked_and_goes_no_further_and_a_lost_request_is_not_repeated(
    running, keys, redirect, sent
):
    seen = []

    async def drop(request):
        seen.append(dict(request.headers))
        request.transport.write(sent)
        request.transport.close()
        return web.Response()

    (app := web.Application()).router.add_post("/mcp", drop)
    async with TestServer(app) as double:
        redirect(double.port)
        async with gateway_of(running, keys_dir=keys) as gateway:
            for headers in ({}, {"Authorization": "Bearer another"}):
                assert (await gateway.http.post("/mcp", json=LIST, headers=headers)).status_code == 401
            headers = {"Authorization": "Bearer the-key", "x-api-key": "the-key", "Cookie": "the-key"}
            headers |= {TENANT_HEADER: "another"}
            reply = await gateway.http.post("/mcp", json=LIST, headers=headers)
    assert (reply.status_code, reply.json()["error"]["data"]["code"]) == (502, "worker_failed")
    assert [it[TENANT_HEADER] for it in seen] == ["t%C3%A9am"] and "the-key" not in json.dumps(seen)


@each_mode
async def test_the_gateways_own_errors_reach_the_client_with_their_cause(
    running, keys, redirect, monkeypatch, mode
):
    async def refusal(call):
        with pytest.raises(MCPError) as raised:
            await call
        return raised.value.code, raised.value.data["code"]

    async def drop(request):
        request.transport.close()
        return web.Response()

    (app := web.Application()).router.add_post("/mcp", drop)
    async with (
        TestServer(app) as double,
        gateway_of(running, keys_dir=keys) as gateway,
        official_client(gateway, mode, Authorization="Bearer the-key") as client,
    ):
        too_long = {"code": " " * MAX_ARGUMENT_BYTES}
        assert await refusal(client.call_tool("python", too_long)) == (413, "request_too_large")
        monkeypatch.setattr(pool, "WAIT_SECONDS", 0.05)
        for port, error in [(double.port, (502, "worker_failed")), (free_port(), (503, "no_worker"))]:
            redirect(port)
            assert await refusal(client.call_tool("python", {"code": ""})) == error


async def test_with_keys_only_pages_on_this_host_or_on_loopback_may_call(running, keys):
    headers = ACCEPT | {"Authorization": "Bearer the-key", "Host": "pool.example"}
    async with gateway_of(running, keys_dir=keys) as gateway:
        for origin, status in [
            ("https://pool.example", 200),
            ("http://localhost:6274", 200),
            ("https://page.example", 403),
            ("https://pool.example.page.example", 403),
            ("null", 403),
        ]:
            reply = await gateway.http.post("/mcp", json=LIST, headers=headers | {"Origin": origin})
            assert (reply.status_code, reply.json()["jsonrpc"]) == (status, "2.0")


async def test_without_keys_web_pages_are_refused(running):
    async with gateway_of(running) as gateway:
        for headers, status in [
            ({"Origin": "http://page.example:8000"}, 403),
            ({"Origin": "http://localhost.page.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://["}, 403),
            ({"Host": "page.example:8000"}, 403),
            ({"Origin": "http://localhost:6274", "Host": "[::1]:8000"}, 200),
        ]:
            assert (
                await gateway.http.post("/mcp", json=LIST, headers=ACCEPT | headers)
            ).status_code == status
    direct = f"http://127.0.0.1:{running[0].settings.mcp_port}/mcp"
    assert http.post(direct, json=LIST, headers=ACCEPT | {"Origin": "http://page.example"}).status_code == 403


async def test_bad_requests_get_clear_errors(running):
    async def pieces():
        for _ in range(5):
            yield b" " * (MAX_ARGUMENT_BYTES // 4)

    async with gateway_of(running) as gateway:
        headers = ACCEPT | {"Content-Type": "application/json"}
        for body, status in [(b"{", 400), (b" " * (MAX_ARGUMENT_BYTES + 1), 413), (pieces(), 413)]:
            reply = await gateway.http.post("/mcp", content=body, headers=headers)
            assert reply.status_code == status and reply.json()["error"]["message"]
        reply = await gateway.http.get("/mcp")
        assert (reply.status_code, reply.headers["Allow"]) == (405, "DELETE,POST")
    async with gateway_inside(StaticWorkers(decode=()), models=()) as gateway:
        reply = await gateway.http.post("/mcp", json=LIST)
        assert reply.status_code == 404 and "spec.tools" in reply.text
