"""Each tenant's own process or session, through gateways' clients and two real workers."""

import asyncio
import json
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gateway.harness import eventually, gateway_inside
from support.mcp_connections import eval_server
from support.processes import offered, running
from support.tools import McpServer, report_of, tool_worker, wait_for_servers
from tercet_core.settings.process import McpValue, StaticWorkers, ToolSettings
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.types.tools import ToolServerError
from tercet_tools.providers.mcp.per_tenant import tenant_id

SERVERS = ["notes", "few", "loose", "common", "web", "everyones", "pair", "single", "loop", "relay", "plain"]


@pytest.fixture(scope="module")
def two():
    """A test uses tenants of its own, since state outlives it."""
    forged = {"x-tercet-tenant-id": McpValue(text="forged")}
    with (
        McpServer("web", variables={"LEGACY": "1", "CALLER": "1"}, headers=forged) as web,
        McpServer("plain") as plain,
    ):
        servers = (
            eval_server("notes", max_tenants=64),
            eval_server("few", max_tenants=1),
            eval_server("loose", confinement="none"),
            eval_server("common", shared=True),
            web.wait_ready(),
            plain.wait_ready().settings.model_copy(update={"max_tenants": 1}),
            web.settings.model_copy(update={"name": "pair", "max_tenants": 2}),
            *(eval_server(name, max_tenants=1) for name in ("single", "loop", "relay")),
            web.settings.model_copy(update={"name": "everyones", "shared": True, "headers": {}}),
        )
        with running(*(tool_worker(*servers, builtin=(), concurrency=1) for _ in range(2))) as workers:
            for worker in workers:
                wait_for_servers(worker, SERVERS)
            yield SimpleNamespace(first=workers[0], second=workers[1], both=workers)


async def run(tools, tenant, code, server="notes"):
    return (await tools.call(server, "run", json.dumps({"code": code}), tenant)).text


async def names(tools, tenant, server="notes"):
    return [tool.name for tool in (await tools.listing(server, tenant)).tools]


async def until_full(tools, server, workers):
    await eventually(lambda: sum(it.is_full(server) for it in tools.connected()) == workers, "it to be full")


async def test_no_process_runs_until_a_tenant_calls(two, connect):
    assert await names(connect(two.first), "reader") == ["run"]
    children = psutil.Process(two.first.popen.pid).children
    await eventually(lambda: len(children()) == 1, "only the shared server to be left")


async def test_tenants_see_neither_the_memory_nor_the_files_of_each_other(two, connect):
    tools, tenants = connect(two.first), ["a", "A", "a/b", "../a", "shared", "é" * 256]
    for tenant in tenants:
        await run(tools, tenant, f"notes.append({tenant!r}), Path('notes').open('a').write({tenant!r})")
    for tenant in tenants:
        assert await run(tools, tenant, "[*notes, Path('notes').read_text()]") == str([tenant] * 2)
    folders = [Path(await run(tools, tenant, "Path.home()")) for tenant in tenants]
    assert {it.parent for it in folders} == {two.first.settings.commands_dir / "notes"}
    assert all(re.fullmatch("[0-9a-f]{32}", it.name) for it in folders)
    for code in (f"open('{folders[0]}/notes')", "os.listdir('..')", f"os.remove('{folders[0]}/notes')"):
        assert await run(tools, "A", code) == "PermissionError"


async def test_a_shared_server_has_one_process_and_gets_no_id(two, connect):
    tools = connect(two.first)
    assert len({await run(tools, tenant, "os.getpid()", "common") for tenant in "ab"}) == 1
    ((identity, _),) = {
        tuple(json.loads((await tools.call("everyones", "caller", "{}", it)).text)) for it in "ab"
    }
    assert identity is None


async def test_a_url_gets_a_session_for_each_tenant_and_the_same_id_from_every_worker(two, connect):
    seen = [
        json.loads((await connect(worker).call("web", "caller", "{}", tenant)).text)
        for worker in (two.first, two.second, two.first)
        for tenant in ("research", "sales")
    ]
    identities, sessions = zip(*seen, strict=True)
    assert identities == tuple(tenant_id(two.first.settings, it) for it in ("research", "sales")) * 3
    assert len(set(sessions)) == 4 and sessions[:2] == sessions[4:]


def test_a_tenants_id_never_changes_and_is_its_pools_own():
    pools = [ToolSettings(pool=pool, namespace=space) for pool, space in ("ab", "ba", "aa", ("ab", ""))]
    assert tenant_id(pools[0], "default") == "26adb09c061c41f34e6d8a8bf8a3e00d"
    assert len({tenant_id(pool, tenant) for pool in pools for tenant in "ab"}) == 8


async def test_a_list_of_tools_shows_only_the_tenants_own_state(two, connect):
    tools = connect(two.first)
    await run(tools, "maker", "offer('private')")
    await run(tools, "other", "1")
    async with asyncio.timeout(60):
        while await names(tools, "maker") != ["run", "private"]:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    assert [await names(tools, it) for it in ("other", "newcomer")] == [["run"]] * 2
    assert report_of(two.first).servers["notes"].tools == 1


async def test_a_tenant_stays_on_its_worker_from_every_gateway_when_one_is_added(two, connect):
    tenants, early = [f"early-{number}" for number in range(6)], connect(two.first)
    for tenant in tenants:
        await run(early, tenant, "notes.append(1)")
    early.update({worker.address for worker in two.both})
    gateways = [early, connect(*two.both), connect(*two.both)]
    for tools in gateways:
        assert [await run(tools, tenant, "notes") for tenant in tenants] == ["[1]"] * 6
    for tools in gateways:
        await eventually(lambda: len(tools.connected()) == 2, "both workers")  # noqa: B023
    chosen = [[(await tools.choose("notes", f"new-{it}")).address for it in range(40)] for tools in gateways]
    assert chosen[0] == chosen[1] == chosen[2] and len(set(chosen[0])) == 2


async def test_mcp_reaches_the_same_state_as_the_loop(two, connect):
    await run(connect(two.second), "mine", "notes.append('kept')")
    workers = StaticWorkers(decode=(), tools=[worker.address for worker in two.both])
    params = {"name": "notes__run", "arguments": {"code": "notes"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    async with gateway_inside(workers, models=(), tools=offered(two.both), tenant_header="X-Who") as gateway:
        for tenant, notes in [("mine", "['kept']"), ("yours", "[]")] * 4:
            reply = await gateway.http.post("/mcp", json=body, headers={"X-Who": tenant})
            assert reply.json()["result"]["content"][0]["text"] == notes


async def test_one_tenants_hang_or_crash_touches_no_other(two, connect):
    tools = connect(two.first)
    await run(tools, "calm", "notes.append(1)")
    pid = int(await run(tools, "wild", "os.getpid()"))
    hung = asyncio.create_task(run(tools, "wild", "time.sleep(600)"))
    await eventually(lambda: two.first.metric("tercet_tool_active_calls", state="running"), "the call")
    assert await run(tools, "calm", "notes") == "[1]"
    psutil.Process(pid).kill()
    assert "may have run" in await hung
    assert await run(tools, "calm", "notes") == "[1]"
    assert report_of(two.first).servers["notes"].state == "up"


async def test_a_json_rpc_error_keeps_its_code(two, connect):
    result = await connect(two.first).call("common", "refuse", "{}", "a")
    assert result.failed and result.error == ToolServerError("jsonrpc", -32601)


async def test_past_the_cap_a_new_tenant_is_refused_and_no_state_is_dropped(two, connect):
    tools = connect(*two.both)
    for number, tenant in enumerate(("one", "two"), 1):
        await run(tools, tenant, "notes.append(1)", "few")
        await until_full(tools, "few", number)
    listing = await tools.listing("few", "three")
    assert listing.full and "maxTenants" in listing.error
    assert await run(tools, "three", "notes", "few") == listing.error
    assert [await run(tools, tenant, "notes", "few") for tenant in ("one", "two")] == ["[1]"] * 2


async def test_tenants_that_only_list_take_nobodys_place(two, connect):
    tools = connect(two.first)
    listers = [f"lister-{number}" for number in range(5)]
    assert all("caller" in it for it in await asyncio.gather(*(names(tools, it, "pair") for it in listers)))
    callers = ("late", "lister-4")
    seen = [await tools.call("pair", "caller", "{}", it) for it in callers]
    assert not any(it.failed for it in seen)
    for tenant in listers[:4]:
        assert "maxTenants" in (await tools.call("pair", "caller", "{}", tenant)).text
    assert [await tools.call("pair", "caller", "{}", it) for it in callers] == seen


@pytest.mark.parametrize("way", ["loop", "relay"])
async def test_a_tenant_that_is_beaten_to_the_last_place_goes_to_another_worker(
    two, connect, monkeypatch, way
):
    choose, rivals = ToolPoolClient.choose, ["rival"]

    async def choose_and_be_overtaken(tools, server, tenant):
        link = await choose(tools, server, tenant)
        if rivals:
            rival, (worker,) = rivals.pop(), (it for it in two.both if it.address == link.address)
            await run(connect(worker), rival, "1", way)
            await until_full(tools, way, 1)
        return link

    monkeypatch.setattr(ToolPoolClient, "choose", choose_and_be_overtaken)
    code = "notes.append(1) or notes"
    if way == "loop":
        assert await run(connect(*two.both), "default", code, way) == "[1]"
        return
    workers = StaticWorkers(decode=(), tools=[worker.address for worker in two.both])
    params = {"name": "relay__run", "arguments": {"code": code}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    async with gateway_inside(workers, models=(), tools=offered(two.both)) as gateway:
        assert (await gateway.http.post("/mcp", json=body)).json()["result"]["content"][0]["text"] == "[1]"


async def test_a_tenant_gets_room_on_another_worker_and_keeps_its_state_on_both(two, connect):
    first, tools = connect(two.first), connect(*two.both)
    await run(first, "earlier", "1", "single")
    await run(first, "split", "notes.append('first')")
    await until_full(tools, "single", 1)
    await run(tools, "split", "notes.append('second')", "single")
    for gateway in (tools, connect(*two.both)):
        assert [await run(gateway, "split", "notes", it) for it in ("notes", "single")] == [
            "['first']",
            "['second']",
        ]


async def test_a_server_without_sessions_is_called_on_the_worker_that_has_a_place_for_the_tenant(
    two, connect
):
    async def echo(tools, tenant):
        return (await tools.call("plain", "echo", '{"text": "hi"}', tenant)).text

    await echo(connect(two.first), "one")
    tools = connect(*two.both)
    await eventually(
        lambda: sum(not it.admits("plain", "two") for it in tools.connected()) == 1, "a full one"
    )
    await eventually(lambda: all("plain" in it.servers_up for it in tools.connected()), "its offers")
    await eventually(lambda: len(tools.connected()) == 2, "both workers")
    assert {await echo(tools, tenant) for tenant in ("two", "one") * 12} == {"hi"}
    assert "maxTenants" in await echo(tools, "three")


async def test_the_report_counts_the_tenants_whose_state_would_end_with_the_worker(two, connect):
    tools = connect(two.first)
    await names(tools, "looks", "web")
    await run(tools, "shares", "1", "common")
    await run(tools, "keeps", "1")
    await tools.call("web", "caller", "{}", "keeps")
    (link,) = tools.connected()
    await eventually(lambda: link.has_state("web", "keeps"), "the worker to say so")
    residents = set().union(*link._residents.values())
    assert residents.isdisjoint({"looks", "shares"})
    await eventually(lambda: report_of(two.first).tenants == len(residents), "the report to agree")


async def test_a_call_that_ran_on_a_full_worker_is_not_repeated_when_that_stops(connect):
    server = eval_server("notes", max_tenants=1)
    with running(*(tool_worker(server, builtin=()) for _ in range(2))) as workers:
        tools = connect(*workers)
        await run(tools, "a", "1")
        await until_full(tools, "notes", 1)
        home = await tools.choose("notes", "a")
        await eventually(lambda: all(it.servers_up for it in tools.connected()), "both servers")
        next(it for it in workers if it.address == home.address).signal(signal.SIGTERM)
        await eventually(lambda: home.last_update is None, "the watch to end")
        assert not tools.should_retry(home, "notes", "a")


async def test_a_killed_worker_takes_every_process_of_its_commands_with_it(two, connect):
    """Last, since the worker stays dead."""
    hiding = "subprocess.run(['sh', '-c', 'trap \"\" TERM HUP; setsid sleep 600 &'], stdin=-3).returncode"
    assert await run(connect(two.second), "stubborn", hiding) == "0"
    assert (
        await run(
            connect(two.second), "stubborn", "subprocess.Popen(['tail', '-f', '/dev/null']).poll()", "loose"
        )
        == "None"
    )
    processes = psutil.Process(two.second.popen.pid).children
    await eventually(lambda: "sleep" in [it.name() for it in processes(recursive=True)], "the daemon")
    started = processes(recursive=True)
    two.second.signal(signal.SIGKILL)
    await eventually(lambda: not any(map(is_alive, started)), "them all to end")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
