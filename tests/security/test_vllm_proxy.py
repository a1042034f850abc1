"""The proxy that gives a vLLM server mutual TLS, before a double. tests_vllm has it before real servers."""

import asyncio
import ssl
from types import SimpleNamespace

import httpx
import pytest
import trustme
from aiohttp import web

from gateway.clients.test_vllm import listening
from support.members import POOL_NAME, mount, mount_certificate
from support.processes import free_port
from tercet_core.runtime import credentials
from tercet_core.runtime.tls import read_certificate
from tercet_core.settings.process import CredentialSettings
from tercet_core.settings.proxy import ProxySettings
from tercet_gateway.vllm_proxy import serving_proxy
from tercet_proto.transport import SECRET_HEADER

SECRET = "the-secret-of-this-pool"


@pytest.fixture
async def proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_POLL_SECONDS", 0.02)
    seen, ended, authority = [], asyncio.Event(), trustme.CA()

    async def handle(request):
        seen.append(
            (request.method, request.path, request.headers.get("Authorization"), await request.read())
        )
        assert SECRET_HEADER not in request.headers
        if request.path not in ("/stream", "/broken"):
            return web.Response(text="fine")
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first")
        if request.path == "/broken":
            request.transport.close()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    vllm = SimpleNamespace(port=free_port(), handle=handle)
    folder = mount_certificate(tmp_path / "tls", authority)
    trust = CredentialSettings(
        secrets_dir=mount(tmp_path / "members", current=SECRET), tls_dir=folder, tls_name=POOL_NAME
    )
    settings = ProxySettings(
        pool="test", trust=trust, port=free_port(), metrics_port=free_port(), vllm_port=vllm.port
    )
    async with listening(vllm), serving_proxy(settings, "its-key"):
        yield SimpleNamespace(
            settings=settings,
            seen=seen,
            ended=ended,
            authority=authority,
            tls=read_certificate(folder, POOL_NAME),
        )


def client(proxy, context=None, secret=SECRET):
    async def name_the_server(request):
        request.extensions["sni_hostname"] = POOL_NAME

    return httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{proxy.settings.port}",
        verify=context or proxy.tls.client,
        headers={SECRET_HEADER: secret},
        event_hooks={"request": [name_the_server]},
        trust_env=False,
        timeout=30,
    )


async def is_served(proxy, context=None, secret=SECRET):
    async with client(proxy, context, secret) as caller:
        try:
            return (await caller.post("/tokenize", content=b"text")).status_code == 200
        except (httpx.TransportError, ssl.SSLError):
            return False


async def test_a_route_needs_both_the_certificate_and_the_secret(proxy, tmp_path):
    foreign = read_certificate(
        mount_certificate(tmp_path / "other", trustme.CA(), trusted=[proxy.authority]), POOL_NAME
    )
    assert not await is_served(proxy, foreign.client)
    assert not await is_served(proxy, ssl.create_default_context(cadata=proxy.tls.authority.decode()))
    assert not await is_served(proxy, secret="the-secret-of-another-pool")
    assert await is_served(proxy)
    assert proxy.seen == [("POST", "/tokenize", "Bearer its-key", b"text")]


async def test_the_plain_port_has_only_health_and_metrics(proxy):
    url = f"http://127.0.0.1:{proxy.settings.metrics_port}"
    async with httpx.AsyncClient(base_url=url, trust_env=False, headers={SECRET_HEADER: SECRET}) as anyone:
        for path in ("/v1/models", "/version", "/metrics/%2e%2e/version", "/health/", "/"):
            assert (await anyone.get(path)).status_code == 404
        assert (await anyone.post("/health")).status_code == 404
        for path in ("/healthz", "/health", "/metrics?a=b"):
            assert (await anyone.get(path)).status_code == 200
    assert [path for _, path, *_ in proxy.seen] == ["/health", "/metrics"]


async def test_either_end_of_a_stream_learns_that_the_other_has_gone(proxy):
    async with client(proxy) as caller:
        async with caller.stream("POST", "/stream") as reply:
            assert await anext(reply.aiter_bytes()) == b"first"
        await asyncio.wait_for(proxy.ended.wait(), 30)
        with pytest.raises(httpx.TransportError):
            await caller.post("/broken")


async def test_a_new_authority_and_secret_need_no_restart(proxy, tmp_path):
    """In the operator's steps. At each, a gateway that is one step behind is still served."""
    old, new, trust = proxy.authority, trustme.CA(), proxy.settings.trust
    behind = proxy.tls
    for step, (issuer, trusted) in enumerate([(old, [old, new]), (new, [old, new]), (new, [new])]):
        ahead = read_certificate(mount_certificate(tmp_path / str(step), issuer, trusted=trusted), POOL_NAME)
        assert await is_served(proxy, ahead.client)
        mount_certificate(trust.tls_dir, issuer, trusted=trusted)
        mount(trust.secrets_dir, current=f"{SECRET}-{step}")
        async with asyncio.timeout(30):
            while not await is_served(proxy, ahead.client, f"{SECRET}-{step}"):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        await asyncio.sleep(0.2)
        assert await is_served(proxy, behind.client)
        behind = ahead
    retired = read_certificate(mount_certificate(tmp_path / "retired", old, trusted=[old, new]), POOL_NAME)
    assert not await is_served(proxy, retired.client)
