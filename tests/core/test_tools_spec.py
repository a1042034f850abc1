"""`spec.tools`: what is refused, and what workers and gateways are told."""

import re

import pytest

from support.tool_specs import ACCEPTED, PYTHON, REFUSED, WIKI, secret
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.roles import gateway_settings, secret_variables, tool_settings
from tercet_core.settings.process import (
    GatewayToolSettings,
    McpValue,
    SandboxSettings,
    StaticWorkers,
    ToolSettings,
)


def pool(tools):
    spec = {"models": [{"name": "a", "source": "b"}], "tools": tools}
    return parse_pool({"metadata": {"name": "x"}, "spec": spec})


def gateway(tools):
    return gateway_settings(pool(tools), host="", workers=StaticWorkers(decode=()), keys_dir=None)


@pytest.mark.parametrize(("tools", "words"), REFUSED)
def test_a_mistake_is_named(tools, words):
    with pytest.raises(ManifestError, match=rf"^spec\.tools.*{re.escape(words)}"):
        pool(tools)


@pytest.mark.parametrize("tools", ACCEPTED)
def test_a_section_at_the_edge_of_a_rule_is_accepted_and_survives_being_written_out(tools):
    assert pool(pool(tools).spec.tools.to_dict()) == pool(tools)


def test_the_manifests_defaults_are_the_processes_own():
    settings = tool_settings(pool(PYTHON), host="127.0.0.1")
    assert settings == ToolSettings(pool="x", builtin=("python",), drain_seconds=120)
    assert gateway(PYTHON).tools == GatewayToolSettings(builtin=("python",))
    assert gateway(None).tools == GatewayToolSettings()


def test_every_field_reaches_a_process_and_gateways_get_no_credentials():
    headers = [{"name": "Authorization", "prefix": "Bearer "} | secret(), {"name": "X-Team", "value": "docs"}]
    files = {"name": "files", "command": ["serve", "a b"], "env": [{"name": "KEY"} | secret("files")]}
    tools = PYTHON | {
        "mcpServers": [WIKI | {"headers": headers, "timeout": "5s"}, files],
        "sandbox": {"timeout": "1m", "memory": "64Mi", "output": 2048, "processes": 3, "disk": "2M"},
        "concurrency": 7,
        "maxCalls": 5,
        "loopTimeout": "1m30s",
    }
    settings = ToolSettings.from_json(tool_settings(pool(tools), host="").to_json())
    assert settings.concurrency == 7
    assert settings.sandbox == SandboxSettings(
        seconds=60, memory_bytes=64 << 20, output_bytes=2048, processes=3, disk_bytes=2_000_000
    )
    wiki, files = settings.servers
    assert (wiki.url, wiki.timeout_seconds, files.command) == (WIKI["url"], 5, ("serve", "a b"))
    assert wiki.headers == {
        "Authorization": McpValue(text="Bearer ", variable="TERCET_SECRET_WIKI_TOKEN"),
        "X-Team": McpValue(text="docs"),
    }
    assert files.env == {"KEY": McpValue(variable="TERCET_SECRET_FILES_TOKEN")}
    assert gateway(tools).tools == GatewayToolSettings(
        builtin=("python",), servers={"wiki": WIKI["url"], "files": None}, max_calls=5, loop_seconds=90
    )


def test_entries_that_are_spelt_alike_never_share_a_variable():
    entries = [("a-b", "c"), ("a", "b-c"), ("a", "b.c_2"), ("a-b", "c"), ("a.b", "C")]
    headers = [{"name": f"H{n}"} | secret(*entry) for n, entry in enumerate(entries)]
    variables = secret_variables(pool({"mcpServers": [WIKI | {"headers": headers}]}).spec.tools)
    assert {(entry.name, entry.key) for entry in variables} == set(entries)
    assert len(set(variables.values())) == len(set(entries))
