"""`tercet up` with `spec.tools`: the sandbox and a server with a credential work, and nothing is left."""

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support.tool_specs import FILES, PYTHON, secret
from support.tools import McpServer
from support.up import Up
from tercet.local.spawn import inherited_by

ROLES = ("gateway", "decode", "tools")
TOKEN = "a-token-for-the-test"
CREDENTIALS = dict.fromkeys(("TERCET_SECRET_WIKI_TOKEN", "TERCET_SECRET_UNUSED", "OPENAI_API_KEY"), TOKEN)


async def test_a_tool_worker_runs_beside_the_model_and_stops_with_it(manifest, smol_folder):
    with McpServer("wiki", variables={"TOKEN": TOKEN}) as wiki:
        header = {"name": "Authorization", "prefix": "Bearer "} | secret("wiki", "token")
        tools = PYTHON | {"mcpServers": [{"name": "wiki", "url": wiki.url, "headers": [header]}]}
        file = manifest(smol_folder, prefill={"replicas": 0}, tools=tools)
        wiki.wait_ready()
        with Up(file, env=CREDENTIALS) as up:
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

            held = {role: CREDENTIALS.keys() & up.children(role)[0].environ() for role in ROLES}
            assert held == {"gateway": set(), "decode": set(), "tools": {"TERCET_SECRET_WIKI_TOKEN"}}

            (worker,) = up.children("tools")
            assert {it.laddr.ip.removeprefix("::ffff:") for it in worker.net_connections()} == {"127.0.0.1"}
            assert (up.stop(), up.survivors()) == (0, [])
            assert TOKEN not in up.stdout + up.stderr


def test_vllm_inherits_no_secret_of_the_tools():
    assert inherited_by("server", CREDENTIALS | {"LANG": "C"}) == {"LANG": "C"}


@pytest.mark.parametrize("granted", ["keys", "link", "state/mcp/other"])
def test_a_grant_that_exposes_the_keys_or_other_tenants_is_refused(manifest, smol_folder, tmp_path, granted):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/team").write_text("a-key-of-the-team")
    (tmp_path / "link").symlink_to(tmp_path)
    file = manifest(
        smol_folder, tools={"mcpServers": [FILES | {"paths": [{"path": str(tmp_path / granted)}]}]}
    )
    with Up(file, "--keys", tmp_path / "keys/team", "--state-dir", tmp_path / "state") as up:
        assert up.popen.wait(120) and "files cannot be granted" in up.stderr
