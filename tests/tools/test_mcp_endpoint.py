"""`/mcp` on a gateway, through the official client."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from gateway.harness import eventually, gateway_inside, http
from support.processes import free_port, offered
from support.tools import SERVER_TOOLS, McpServer, running_tools
from tercet_core.settings import McpServerSettings, StaticWorkers
from tercet_gateway.tools import client as tool_client
from tercet_gateway.tools.link import ToolLink
from tercet_proto.transport import MAX_ARGUMENT_BYTES, TENANT_HEADER

LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
ACCEPT = {"Accept": "application/json, text/event-stream"}
each_mode = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(scope="module")
def running():
    gone = McpServerSettings(name="gone", url=f"http://127.0.0.1:{free_port()}/mcp")
    with McpServer("wiki", stdio=True) as wiki, running_tools(wiki, gone) as worker:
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
        assert names == ["python", *(f"wiki__{name}" for name in SERVER_TOOLS)]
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
            ("echo", {}, "there is no tool 'echo'"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and words in result.content[0].text


async def test_a_client_that_leaves_stops_the_tool(running):
    wiki = running[1]
    async with gateway_of(running) as gateway:
        for seconds, mode in [(600, "auto"), (601, "legacy")]:
            arguments = {"seconds": seconds, "until": ""}
            async with official_client(gateway, mode) as client:
                call = asyncio.create_task(client.call_tool("wiki__sleep", arguments))
                await eventually(lambda: arguments in wiki.calls(), "the call to start")  # noqa: B023
                call.cancel()
                await asyncio.wait([call])
            await eventually(lambda: arguments in wiki.calls(event="cancelled"), "it to stop")  # noqa: B023
    assert '"level": "error"' not in running[0].log()


@pytest.fixture
def redirect(monkeypatch):
    """Makes the gateway hear another MCP port from its worker."""

    def to(port):
        def store(link, update):
            if update is not None:
                update.mcp_port = port
            link.__dict__["last"] = update

        monkeypatch.setattr(ToolLink, "last", property(lambda it: it.__dict__["last"], store), raising=False)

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
            headers |= {TENANT_HEADER: "another", "Origin": "https://app.example"}
            reply = await gateway.http.post("/mcp", json=LIST, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "worker_failed")
    assert [it[TENANT_HEADER] for it in seen] == ["t%C3%A9am"] and "the-key" not in json.dumps(seen)


async def test_with_no_worker_in_reach_the_client_is_told_to_retry(running, redirect, monkeypatch):
    redirect(free_port())
    async with gateway_of(running) as gateway:
        await gateway.ready()
        monkeypatch.setattr(tool_client, "WAIT_SECONDS", 0.05)
        reply = await gateway.http.post("/mcp", json=LIST)
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_worker")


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
        assert (reply.status_code, reply.headers["Allow"]) == (405, "POST")
    async with gateway_inside(StaticWorkers(decode=()), models=()) as gateway:
        reply = await gateway.http.post("/mcp", json=LIST)
        assert reply.status_code == 404 and "spec.tools" in reply.text
