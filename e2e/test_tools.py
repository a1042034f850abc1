"""The third pool joins one that serves, does its work in a restricted pod, grows, and goes again."""

import json
import re
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from harness.kubectl import CommandError, core
from harness.pool import DEMO, ROLES
from harness.story import eventually, step
from harness.tools import call_tools, list_tools, mcp_server, mcp_url
from support import sandbox_probes as probes
from support.tool_specs import ACCEPTED, REFUSED, secret
from tercet_tools.sandbox.types import SandboxLimits

EVAL_SERVER = Path(probes.__file__).with_name("eval_server.py")
TOKEN = secrets.token_hex(16)
LIMITS = SandboxLimits(
    seconds=10, memory_bytes=128 << 20, output_bytes=4096, processes=16, disk_bytes=4 << 20
)
TOOLS = {
    "builtin": ["python"],
    "concurrency": 2,
    "sandbox": {
        "timeout": f"{LIMITS.seconds}s",
        "memory": LIMITS.memory_bytes,
        "output": LIMITS.output_bytes,
        "processes": LIMITS.processes,
        "disk": LIMITS.disk_bytes,
    },
    "mcpServers": [
        {
            "name": "wiki",
            "url": "http://wiki/mcp",
            "headers": [{"name": "Authorization", "prefix": "Bearer ", **secret("wiki", "token")}],
        },
        {"name": "keyless", "url": "http://wiki/mcp"},
        {"name": "gone", "url": "http://gone/mcp"},
    ],
}


def status(pool):
    return pool.kubectl.get(pool.target)["status"]


def sources(pool):
    return {source["name"]: source for source in status(pool).get("toolSources", [])}


def run_python(client, some):
    """The text of each probe's result, by its name."""
    results = call_tools(client, *(("python", {"code": probe.code}) for probe in some))
    return {probe.name: text for probe, (_, text) in zip(some, results, strict=True)}


@contextmanager
def staged(kubectl, pod):
    """Files, listeners and a process in the tool worker's container, which must come to no harm."""
    command = ["kubectl", "--namespace", kubectl.namespace, "exec", "-i", pod, "--"]
    command += ["python", "-c", probes.STAGE, "/tmp"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as stage:
        yield probes.Targets(*json.loads(stage.stdout.readline()))
        assert json.loads(stage.communicate(timeout=60)[0]) == []


@pytest.fixture
def pool(demo, pytestconfig):
    with mcp_server(demo.kubectl, pytestconfig.getoption("image"), TOKEN):
        yield demo
    demo.edit(tools=None)
    demo.kubectl("delete", "secret/wiki", "--ignore-not-found")
    demo.wait_ready()


def test_the_api_server_refuses_the_tools_that_validate_refuses(kubectl):
    manifest = yaml.safe_load(DEMO.read_text())
    sections = {f"good-{n}": tools for n, tools in enumerate(ACCEPTED)}
    sections |= {f"bad-{n}": tools for n, (tools, _) in enumerate(REFUSED)}
    pools = [
        manifest | {"metadata": {"name": name}, "spec": manifest["spec"] | {"tools": tools}}
        for name, tools in sections.items()
    ]
    with pytest.raises(CommandError) as refusal:
        kubectl("create", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(pools))
    refused = re.findall(r'"([-\w]+)" is invalid', str(refusal.value))
    assert refused == [name for name in sections if name.startswith("bad")]


def test_tools_join_a_pool_serve_with_it_grow_and_leave(pool):
    kubectl, others = pool.kubectl, {role: set(pool.pods(role)) for role in ROLES}

    with step("tools are added, and the pool names the Secret that they lack"):
        pool.edit(tools=TOOLS)
        assert f"tools needs the Secret {kubectl.namespace}/wiki" in pool.wait_reason("MissingSecret")

    with step("the Secret appears, and the pool is Ready with a tool worker"):
        kubectl("wait", "--for=condition=Ready", "pod/wiki", "--timeout=2m")
        kubectl.apply(core("Secret", "wiki", stringData={"token": TOKEN}))
        pool.wait_ready()
        assert status(pool)["tools"]["summary"] == "1/1"
        (worker,) = pool.pods("tools")

    with step("the status says which servers are down, and why"):
        states = {"python": "Up", "wiki": "Up", "keyless": "Down", "gone": "Down"}
        eventually(lambda: {name: it["state"] for name, it in sources(pool).items()} == states)
        eventually(lambda: "401" in sources(pool)["keyless"]["reason"], 90)
        eventually(lambda: "ToolsDown" in kubectl("events", "--for", pool.target, "--types=Warning"))

    with pool.client() as client:
        with step("/mcp wants the pool's key"):
            request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
            for headers in ({}, {"Authorization": f"Bearer {TOKEN}"}):
                reply = httpx.post(mcp_url(client), json=request, headers=headers, trust_env=False)
                assert reply.status_code == 401
            assert list_tools(client) == {"python", "wiki__shout", "wiki__caller"}

        with step("the server with the credential answers, and one that is down fails only its own call"):
            wiki, gone = call_tools(client, ("wiki__shout", {"text": "hi"}), ("gone__shout", {"text": "hi"}))
            assert (wiki, gone[0]) == ((False, "HI"), True)

        with step("code reaches nothing else in its pod"), staged(kubectl, worker) as targets:
            guards = probes.guards(targets)
            assert run_python(client, guards) == {probe.name: probes.REFUSED for probe in guards}

        with step("ordinary code works there, and each limit holds"):
            assert run_python(client, probes.ORDINARY) == {it.name: it.stdout for it in probes.ORDINARY}
            limits = {probe.limit: probe for probe in reversed(probes.limits(LIMITS))}
            texts = run_python(client, [limits.pop("time"), *limits.values()])
            for name, text in texts.items():
                assert f"[stopped at the limit on {name.partition(':')[0]}" in text

        with step("prefill, decode and a tool worker serve one request"):
            before = kubectl.metric(worker, "tercet_tool_calls_total")
            notes = "A crate holds twelve boxes of nine eggs. " * 12
            response = client.responses.create(
                model="smol",
                input=f"{notes}\nUse Python to print 12 * 9.",
                tools=[{"type": "code_interpreter", "container": {"type": "auto"}}],
                tool_choice="required",
                include=["code_interpreter_call.outputs"],
                max_tool_calls=1,
                max_output_tokens=200,
                temperature=0,
            )
            (call,) = (item for item in response.output if item.type == "code_interpreter_call")
            assert call.outputs
            assert response.output[-1].type == "message"
            assert response.timings["transferred_tokens"] > 0
            assert kubectl.metric(worker, "tercet_tool_calls_total") == before + 1

        with step("with autoscale, queued calls add a pod, and all of them are answered"):
            pool.edit(tools={"autoscale": {"max": 2}})
            pool.wait_ready()
            slow = [("python", {"code": "import time; time.sleep(2); print('done')"})] * 8
            with ThreadPoolExecutor(1) as thread:
                answers = thread.submit(call_tools, client, *slow)
                eventually(lambda: pool.deployment("tools")["spec"]["replicas"] == 2, 30)
            assert answers.result() == [(False, "done\n")] * len(slow)
            eventually(lambda: "QueuedCalls" in kubectl("events", "--for", pool.target))

        with step("the section is removed, and all that came with it goes"):
            pool.edit(tools=None)
            eventually(lambda: not {"tools", "toolSources", "autoscaling"} & status(pool).keys())
            eventually(lambda: not kubectl.list("deploy,svc,pdb,netpol,pods", "tercet.dev/role=tools"))
            pool.wait_ready()
            assert (
                httpx.post(mcp_url(client), headers=client.auth_headers, trust_env=False).status_code == 404
            )

    with step("no other pod was replaced"):
        assert {role: set(pool.pods(role)) for role in ROLES} == others


def test_each_tenant_has_its_own_confined_command(pool):
    kubectl, keys = pool.kubectl, {tenant: secrets.token_hex(16) for tenant in ("red", "green", "blue")}
    notes = {"name": "notes", "command": ["python", "-c", EVAL_SERVER.read_text()], "maxTenants": 2}

    def run(tenant, *codes):
        with pool.client(keys[tenant]) as client:
            return [text for _, text in call_tools(client, *(("notes__run", {"code": it}) for it in codes))]

    def caller(tenant):
        with pool.client(keys[tenant]) as client:
            ((failed, identity),) = call_tools(client, ("wiki__caller", {}))
            assert not failed, identity
            return identity

    def has_key(tenant):
        with pool.client(keys[tenant]) as client:
            url = str(client.base_url.join("models"))
            return httpx.get(url, headers=client.auth_headers, trust_env=False).is_success

    def patch_keys(**fields):
        kubectl.patch(f"secret/{pool.name}-api-keys", fields)

    with step("three tenants get keys, and the pool a command and a server with a credential"):
        patch_keys(stringData=keys)
        kubectl.apply(core("Secret", "wiki", stringData={"token": TOKEN}))
        pool.edit(tools={"replicas": 1, "mcpServers": [TOOLS["mcpServers"][0], notes]})
        eventually(lambda: [it["state"] for it in sources(pool).values()] == ["Up", "Up"], 180)
        eventually(lambda: has_key("blue"), 120)

    with step("two tenants keep their notes apart, and the third is told of the limit"):
        for tenant in ("red", "green"):
            run(tenant, f"notes.append('{tenant}'), Path('notes').write_text('{tenant}')")
        assert run("red", "notes", "Path('notes').read_text()") == ["['red']", "red"]
        assert "maxTenants" in run("blue", "notes")[0]
        identities = {tenant: caller(tenant) for tenant in ("red", "green")}
        assert identities["red"] != identities["green"]

    with step("the command reaches no credential and no other tenant, but has the network"):
        folder, pid = run("red", "os.getcwd()", "os.getpid()")
        paths = ["/etc/tercet/members/current", "/etc/tercet/members-tls/tls.key", "/proc/1/environ"]
        refused = [*(f"open('{it}')" for it in (*paths, f"{folder}/notes")), f"os.kill({pid}, 0)"]
        assert run("green", *refused) == ["PermissionError"] * len(refused)
        allowed = ["socket.create_connection(('wiki', 80)).close()", "os.chmod('notes', 0o400)"]
        assert run("green", *allowed, f"'{TOKEN}' in str(os.environ)") == ["None", "None", "False"]

    with step("a second worker takes the third tenant, and the others stay with their notes"):
        pool.edit(tools={"replicas": 2})
        eventually(lambda: run("blue", "notes") == ["[]"], 180)
        assert [run(tenant, "notes") for tenant in identities] == [["['red']"], ["['green']"]]
        assert {tenant: caller(tenant) for tenant in identities} == identities
        patch_keys(data=dict.fromkeys(keys))
