"""`tercet up` with `spec.tools`: the sandbox and a server with a credential work, and nothing is left."""

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support.tool_specs import PYTHON, secret
from support.tools import McpServer
from support.up import Up

TOKEN = "a-token-for-the-test"


async def test_a_tool_worker_runs_beside_the_model_and_stops_with_it(manifest, smol_folder):
    with McpServer("wiki", variables={"TOKEN": TOKEN}) as wiki:
        header = {"name": "Authorization", "prefix": "Bearer "} | secret("wiki", "token")
        tools = PYTHON | {"mcpServers": [{"name": "wiki", "url": wiki.url, "headers": [header]}]}
        file = manifest(smol_folder, prefill={"replicas": 0}, tools=tools)
        wiki.wait_ready()
        with Up(file, env={"TERCET_SECRET_WIKI_TOKEN": TOKEN}) as up:
            up.wait_ready()
            assert "for python, wiki" in up.stdout
            async with (
                httpx2.AsyncClient(trust_env=False, timeout=120) as http,
                Client(streamable_http_client(f"{up.url}/mcp", http_client=http)) as client,
            ):
                assert {"python", "wiki__echo"} <= {tool.name for tool in (await client.list_tools()).tools}
                calls = {"python": {"code": "print(6 * 7)"}, "wiki__echo": {"text": "hello"}}
                results = [await client.call_tool(*call) for call in calls.items()]
            assert [result.content[0].text for result in results] == ["42\n", "hello"]

            (worker,) = up.children("tools")
            assert {it.laddr.ip.removeprefix("::ffff:") for it in worker.net_connections()} == {"127.0.0.1"}
            assert (up.stop(), up.survivors()) == (0, [])
            assert TOKEN not in up.stdout + up.stderr
