"""A pool with the settings of pods, as real processes: on IPv6, and on a kernel that has IPv6 turned off."""

import secrets
import socket
import sys

import pytest
import trustme
from aiohttp import web

from gateway.clients.test_vllm import Double, answer, listening
from gateway.harness import gateway_inside, http
from security.test_transports import trust
from security.test_worker_authentication import ACCEPT, CALL
from support.members import mount_certificate
from support.processes import free_port, gateway, needs_ipv6, running, worker
from support.tools import tool_worker
from support.vllm_pools import vllm_manifest
from tercet_core.engines.driver import WorkerPlacement
from tercet_core.engines.registry import drivers_for
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import StaticWorkers
from tercet_core.settings.proxy import ProxySettings
from tercet_core.settings.reports import LOAD_PATH
from tercet_gateway.http.connections import listen
from tercet_gateway.vllm_proxy import serving_proxy
from tercet_vllm.launcher import with_pod_family

KEY = secrets.token_hex(16)

# With `ipv6.disable=1`, the kernel refuses to make the socket.
WITHOUT_IPV6 = """
import errno, os, socket, sys
from tercet_tools.sandbox.linux import libc
from tercet_tools.sandbox.linux.seccomp import ALLOW, SeccompFilter, SeccompRule, bits, fail
libc.drop_privileges()
rule = SeccompRule(fail(errno.EAFNOSUPPORT), "socket", (bits(0, 255, socket.AF_INET6),))
SeccompFilter(ALLOW, [rule]).load()
assert not socket.has_dualstack_ipv6()
os.execv(sys.argv[1], sys.argv[1:])
"""


needs_seccomp = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has seccomp")


def answers(host, port):
    try:
        socket.create_connection((host, port)).close()
    except ConnectionRefusedError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "wrapper"),
    [
        pytest.param("[::1]", [], marks=needs_ipv6, id="ipv6"),
        pytest.param("127.0.0.1", [sys.executable, "-c", WITHOUT_IPV6], marks=needs_seccomp, id="ipv6-off"),
    ],
)
def test_a_pool_hands_over_and_runs_tools_with_mutual_tls(models, tmp_path, host, wrapper):
    certificate, keys, secret = (
        mount_certificate(tmp_path / "tls", trustme.CA()),
        tmp_path / "keys",
        KEY[::-1],
    )
    keys.write_text(KEY)

    def as_in_a_pod():
        return {"host": "0.0.0.0", "trust": trust(certificate, secret)}

    prefill, decode = (worker(role, models, **as_in_a_pod()) for role in ("prefill", "decode"))
    workers = prefill, decode, tools = prefill, decode, tool_worker(**as_in_a_pod())
    for it in workers:
        it.address = f"{host}:{it.settings.port}"
    front = gateway([prefill], [decode], models, tool_workers=[tools], keys_dir=keys, **as_in_a_pod())
    for it in (*workers, front):
        it._command[:0] = wrapper

    with running(*workers, front):
        url, key = f"http://{host}:{front.settings.port}", {"Authorization": f"Bearer {KEY}"}
        asked = {"model": "smol", "prompt": list(range(100, 201)), "max_tokens": 2}
        assert (
            http.post(f"{url}/v1/completions", json=asked, headers=key).json()["timings"][
                "transferred_tokens"
            ]
            == 96
        )
        assert "by gRPC" not in prefill.log() + decode.log()
        assert "42" in http.post(f"{url}/mcp", json=CALL, headers=ACCEPT | key).text
        assert http.get(f"http://{host}:{front.settings.metrics_port}{LOAD_PATH}").json()["pool"] == "test"
        for it in workers:
            assert "tercet_" in http.get(f"http://{host}:{it.settings.metrics_port}/metrics").text
            assert answers(host.strip("[]"), it.settings.trust.health_port)


@needs_ipv6
async def test_a_gateway_reaches_vllm_through_its_proxy_on_ipv6(models, tmp_path):
    member, vllm = trust(mount_certificate(tmp_path / "tls", trustme.CA()), KEY), Double(answer)
    ports = {"port": free_port(), "metrics_port": free_port(), "vllm_port": vllm.port}
    workers = StaticWorkers(decode=[f"[::1]:{ports['port']}"])
    async with (
        listening(vllm),
        serving_proxy(ProxySettings(pool="test", host="0.0.0.0", trust=member, **ports), ""),
        gateway_inside(workers, models, engine="vllm", trust=member) as inside,
    ):
        await inside.ready()
        assert (await inside.complete([5], max_tokens=2)).status_code == 200
        assert answers("::1", ports["metrics_port"])


@needs_ipv6
@pytest.mark.parametrize(
    ("host", "ipv6", "reached"),
    [
        ("0.0.0.0", True, ["127.0.0.1", "::1"]),
        ("0.0.0.0", False, ["127.0.0.1"]),
        ("::", False, ["127.0.0.1", "::1"]),
        ("::1", True, ["::1"]),
        ("127.0.0.1", True, ["127.0.0.1"]),
    ],
)
async def test_an_http_port_is_open_on_no_more_addresses_than_were_asked_for(host, ipv6, reached):
    runner, port = web.AppRunner(web.Application()), free_port()
    await runner.setup()
    try:
        await listen(runner, host, port, ipv6=ipv6)
        assert [it for it in ("127.0.0.1", "::1") if answers(it, port)] == reached
    finally:
        await runner.cleanup()


@pytest.mark.parametrize(
    ("host", "pod", "listens"),
    [("0.0.0.0", "fd00::7", "::"), ("0.0.0.0", "10.0.0.7", "0.0.0.0"), ("127.0.0.1", "fd00::7", "127.0.0.1")],
)
def test_vllm_listens_on_its_pods_family_but_stays_on_loopback_behind_the_proxy(host, pod, listens):
    (driver, _) = drivers_for(parse_pool(vllm_manifest()), builtin_accelerators())
    arguments = driver.command(WorkerPlacement(host, 8000), [None]).args
    assert f"--host={listens}" in with_pod_family(arguments, pod)
