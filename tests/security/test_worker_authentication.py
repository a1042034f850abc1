"""Real workers of every role, called by their own pool and by strangers, with and without TLS."""

import asyncio
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import httpx
import pytest
import trustme

from gateway.harness import events, http
from support.members import POOL_NAME, mount, mount_certificate
from support.processes import free_port, gateway, running, worker
from support.tools import tool_worker
from support.wire import Wire
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.settings.process import CredentialSettings
from tercet_proto.transport import SECRET_HEADER, open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

OLD, NEW = "the-old-secret-of-the-pool", "the-new-secret-of-the-pool"
METHODS = {
    "prefill": ["Worker/Describe", "Worker/Session", "Worker/Prefill", "Worker/Fetch"],
    "decode": ["Worker/Describe", "Worker/Session", "Worker/Fetch"],
    "tools": ["Tools/Watch", "Tools/Call"],
}
CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
CALL |= {"params": {"name": "python", "arguments": {"code": "print(6 * 7)"}}}
ACCEPT = {"Accept": "application/json, text/event-stream"}
SHORT_GRACE = "import tercet_core.runtime.credentials as it; it.GRACE_SECONDS = 4\n"


@pytest.fixture(scope="module", params=["plain", "tls"])
def pool(request, models, tmp_path_factory):
    """Each process has a mount of its own, as each pod has."""
    folder, authority = tmp_path_factory.mktemp("pool"), trustme.CA()
    certificate = mount_certificate(folder / "tls", authority) if request.param == "tls" else None
    (folder / "sitecustomize.py").write_text(SHORT_GRACE)

    def member(role):
        secrets = mount(folder / role, current=OLD)
        trust = CredentialSettings(
            secrets_dir=secrets, tls_dir=certificate, tls_name=POOL_NAME, health_port=free_port()
        )
        return {"trust": trust, "env": {"PYTHONPATH": str(folder)}}

    workers = {role: worker(role, models, **member(role)) for role in ("prefill", "decode")}
    workers["tools"] = tool_worker(**member("tools"))
    with ExitStack() as stack:
        wires = {role: stack.enter_context(Wire(it, records=True)) for role, it in workers.items()}
        prefill, decode, tools = ([wire] for wire in wires.values())
        front = gateway(prefill, decode, models, tool_workers=tools, **member("gateway"))
        stack.enter_context(running(*workers.values(), front))
        yield SimpleNamespace(front=front, workers=workers, wires=wires, tls=certificate, authority=authority)


def serves_with_every_role(pool, salt):
    asked = {"model": "smol", "prompt": [salt, *range(100, 200)], "max_tokens": 2}
    assert (
        http.post(f"{pool.front.url}/v1/completions", json=asked).json()["timings"]["transferred_tokens"]
        == 96
    )
    assert (
        "42"
        in http.post(f"{pool.front.url}/mcp", json=CALL, headers=ACCEPT).json()["result"]["content"][0][
            "text"
        ]
    )


async def status(address, member, method):
    """With no iterator of requests: if writing fails, gRPC would report that as CANCELLED."""
    async with open_channel(address, member) as channel:
        call = channel.unary_stream(f"/tercet.v1.{method}")(b"", timeout=20)
        return await call.code()


def test_members_are_served_and_tls_hides_what_they_say(pool):
    serves_with_every_role(pool, 10)
    assert (b"tercet.v1" in pool.wires["decode"].heard) == (not pool.tls)
    # The pages came on a bulk connection, which does not pass through the wire.
    assert len(pool.wires["prefill"].heard) < 3 * 8192


async def test_every_call_needs_the_secret(pool):
    for secret in (None, NEW):
        stranger = PoolCredentials(CredentialSettings(secret=secret, tls_dir=pool.tls, tls_name=POOL_NAME))
        for role, process in pool.workers.items():
            codes = {await status(process.address, stranger, method) for method in METHODS[role]}
            assert codes == {grpc.StatusCode.UNAUTHENTICATED}
        assert (await relay(pool, stranger)).status_code == 401
    assert (await relay(pool, PoolCredentials(pool.front.settings.trust))).status_code == 200
    assert all(process.is_ready() for process in pool.workers.values())


async def relay(pool, member, context=None):
    url = f"{'https' if member.tls else 'http'}://127.0.0.1:{pool.workers['tools'].settings.mcp_port}/mcp"
    async with httpx.AsyncClient(
        verify=context or (member.tls and member.tls.client) or False, trust_env=False
    ) as client:
        headers = [*ACCEPT.items(), *((SECRET_HEADER, it) for it in member.secrets)]
        return await client.post(url, json=CALL, headers=headers, extensions={"sni_hostname": POOL_NAME})


async def test_with_tls_the_secret_alone_is_not_enough(pool, tmp_path):
    if not pool.tls:
        pytest.skip("this pool has no TLS")
    foreign = mount_certificate(tmp_path, trustme.CA(), trusted=[pool.authority])
    forged = PoolCredentials(CredentialSettings(secret=OLD, tls_dir=foreign, tls_name=POOL_NAME))
    misled = PoolCredentials(CredentialSettings(secret=OLD, tls_dir=pool.tls, tls_name="other.default.svc"))
    for stranger in (PoolCredentials(CredentialSettings(secret=OLD)), forged, misled):
        for role, process in pool.workers.items():
            assert await status(process.address, stranger, METHODS[role][0]) == grpc.StatusCode.UNAVAILABLE
    for context in (None, ssl.create_default_context(cafile=pool.tls / "ca.crt")):
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            await relay(pool, forged, context)


async def test_a_rotation_drops_no_stream_and_shuts_the_old_credentials_out(pool, monkeypatch):
    """The secret is replaced outright, pod by pod, and the certificate with its authority."""
    processes, old = [*pool.workers.values(), pool.front], PoolCredentials(pool.front.settings.trust)
    asked = {
        "model": "smol",
        "prompt": "The dog",
        "max_tokens": 1500,
        "seed": 1,
        "ignore_eos": True,
        "stream": True,
    }
    rotating, seen = True, set()

    async def stream():
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
            while rotating:
                *chunks, done = events(
                    (await client.post(f"{pool.front.url}/v1/completions", json=asked)).text
                )
                seen.add(
                    (
                        "".join(it["choices"][0]["text"] for it in chunks),
                        chunks[-1]["timings"]["migrations"],
                        done,
                    )
                )

    streams = asyncio.gather(stream(), stream())
    async with open_channel(pool.workers["decode"].address, old) as channel:
        lingering = WorkerStub(channel).Session()
        assert (await lingering.read()).info.role == pb.ROLE_DECODE
        for process in processes:
            mount(process.settings.trust.secrets_dir, current=NEW)
            await asyncio.sleep(0.3)
        if pool.tls:
            mount_certificate(pool.tls, trustme.CA())
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            async with asyncio.timeout(60):
                while await lingering.read():
                    pass
    await asyncio.sleep(2)
    rotating = False
    await streams
    assert [(migrations, done) for _, migrations, done in seen] == [(0, "[DONE]")]
    assert "is gone" not in pool.front.log()
    for process in pool.workers.values():
        assert await status(process.address, old, METHODS[process.role][0]) != grpc.StatusCode.OK
    serves_with_every_role(pool, 11)
    pool.workers["decode"].kill()
    pool.workers["decode"].start().wait_ready()
    pool.front.wait_ready()
    serves_with_every_role(pool, 12)
    assert not any(secret in process.log() for process in processes for secret in (OLD, NEW))
