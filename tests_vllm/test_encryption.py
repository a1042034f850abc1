"""Real servers behind the proxy that pods with mutual TLS have, each proxy a process as in a pod."""

import asyncio
from types import SimpleNamespace

import pytest
import trustme
from tests_vllm.pool import ask, fallbacks, freed, new_prompt, text, until
from tests_vllm.servers import KEY, Vllm

from gateway.harness import eventually, gateway_inside, http
from support.members import POOL_NAME, mount, mount_certificate
from support.processes import Process, free_port, running
from tercet_core.settings.process import CredentialSettings, StaticWorkers, TransportSettings
from tercet_core.settings.proxy import KEY_VARIABLE, ProxySettings
from tercet_gateway.clients.vllm import cache_reports

SECRET = "a-secret-that-vllm-never-had"


class Proxy(Process):
    def __init__(self, server, trust):
        ports = {"port": free_port(), "metrics_port": free_port(), "vllm_port": server.address.split(":")[1]}
        super().__init__(ProxySettings(pool="test", trust=trust, **ports), env={KEY_VARIABLE: KEY})
        self.role = self._command[-1] = "vllm-proxy"
        self.plain = Vllm(f"127.0.0.1:{ports['metrics_port']}")

    def is_ready(self):
        return self.plain.is_ready()


@pytest.fixture
def pods(prefill, decode, tmp_path):
    authority = trustme.CA()

    def member(name):
        secrets, folder = mount(tmp_path / name, current=SECRET), tmp_path / f"{name}-tls"
        return CredentialSettings(
            secrets_dir=secrets, tls_dir=mount_certificate(folder, authority), tls_name=POOL_NAME
        )

    with running(Proxy(prefill, member("prefill")), Proxy(decode, member("decode"))) as (first, second):
        yield SimpleNamespace(prefill=first, decode=second, trust=member("gateway"), authority=authority)


def gateway_of(pods, prefill=None, **settings):
    workers = StaticWorkers(prefill=[(prefill or pods.prefill).address], decode=[pods.decode.address])
    return gateway_inside(workers, engine="vllm", trust=pods.trust, **settings)


async def test_a_handoff_gives_the_same_answer_and_scrapers_need_no_certificate(pods, gateway, decode):
    prompt = new_prompt()
    async with gateway_of(pods) as secure:
        await secure.ready()
        reply = await ask(secure, prompt)
        assert reply["timings"]["transferred_tokens"] == len(prompt) and not fallbacks(secure)
    assert text(reply) == text(await ask(gateway, prompt))
    assert pods.decode.plain.metric("generation_tokens_total") == decode.metric("generation_tokens_total") > 0
    for path in ("/version", "/v1/models", "/tokenize", "/openapi.json"):
        assert http.get(f"http://{pods.decode.plain.address}{path}").status_code == 404


async def test_cache_reports_pass_the_proxy_only_on_its_guarded_port(pods):
    prompt = new_prompt(140)
    async with gateway_of(pods) as secure:
        await secure.ready()
        await ask(secure, prompt)
    async with gateway_of(pods) as later:
        await later.ready()
        await eventually(lambda: later.metric("tercet_gateway_known_pages") >= 8, "the reports")
    assert http.get(f"http://{pods.decode.plain.address}{cache_reports.PATH}").status_code == 404


async def test_a_client_that_leaves_frees_the_server(pods, prefill, decode):
    async with gateway_of(pods) as secure:
        await secure.ready()
        asking = secure.complete(new_prompt(), max_tokens=900, ignore_eos=True)
        await until(lambda: decode.metric("num_requests_running"))
        asking.cancel()
        await freed(prefill, decode)


async def test_decode_with_tls_takes_no_handoff_from_prefill_without(pods, prefill):
    mount(pods.trust.secrets_dir, current=SECRET, previous=KEY)
    transports = (
        TransportSettings(name="tls", tls_dir=pods.trust.tls_dir, tls_name=POOL_NAME),
        TransportSettings(name="plaintext"),
    )
    async with gateway_of(pods, prefill, transports=transports) as mixed:
        await mixed.ready()
        assert (await ask(mixed, new_prompt()))["timings"]["transferred_tokens"] == 0
        assert fallbacks(mixed) == {"unavailable": 1}


async def test_a_new_authority_and_secret_fail_no_request_and_a_new_gateway_connects(pods):
    old, new, changing = pods.authority, trustme.CA(), True

    async def keep_asking(secure):
        while changing:
            timings = (await ask(secure, new_prompt(), max_tokens=8))["timings"]
            assert timings["transferred_tokens"] and not timings["migrations"]

    async with gateway_of(pods) as secure:
        await secure.ready()
        asking = asyncio.create_task(keep_asking(secure))
        for issuer, trusted in ((old, [old, new]), (new, [old, new]), (new, [new])):
            for trust in (pods.decode.settings.trust, pods.trust, pods.prefill.settings.trust):
                mount_certificate(trust.tls_dir, issuer, trusted=trusted)
                mount(trust.secrets_dir, current="a-secret-after-the-rotation")
                await asyncio.sleep(3)
        changing = False
        await asking
    async with gateway_of(pods) as later:
        await later.ready()
        assert (await ask(later, new_prompt()))["timings"]["transferred_tokens"]
    assert (pods.decode.stop(), pods.prefill.stop()) == (0, 0)
