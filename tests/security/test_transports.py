"""A gateway before workers with and without TLS, and what it reports about them."""

import asyncio
import datetime
import random
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trustme

from gateway.clients.test_vllm import Double, answer, listening
from gateway.harness import eventually, gateway_inside, http
from gateway.scripted_worker import ScriptedWorker
from security.test_worker_authentication import ACCEPT, CALL
from support.conformance import served
from support.members import POOL_NAME, mount, mount_certificate
from support.processes import free_port, gateway, running, wait_until, worker
from support.tools import tool_worker
from support.wire import Wire
from tercet_core.settings.process import CredentialSettings, StaticWorkers, TransportSettings
from tercet_core.settings.proxy import ProxySettings
from tercet_core.settings.reports import STATUS_PATH, GatewayReport
from tercet_gateway.clients.vllm import client
from tercet_gateway.scheduling import model_check
from tercet_gateway.vllm_proxy import serving_proxy
from tercet_proto.v1 import worker_pb2 as pb

SECRET = "the-secret-of-this-pool"
PLAINTEXT = TransportSettings(name="plaintext")
AUTHORITY = trustme.CA()
EXPIRED = {"not_after": datetime.datetime(2020, 1, 1)}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(client, "POLL_SECONDS", 0.05)


def trust(folder, secret=SECRET):
    return CredentialSettings(secret=secret, tls_dir=folder, tls_name=POOL_NAME, health_port=free_port())


def tls(folder):
    return TransportSettings(name="tls", tls_dir=folder, tls_name=POOL_NAME)


async def reported(inside, condition):
    await eventually(lambda: STATUS_PATH in inside.metrics.pages, "the gateway to start")
    async with asyncio.timeout(30):
        while True:
            report = GatewayReport.model_validate_json(
                await asyncio.to_thread(inside.metrics.pages[STATUS_PATH])
            )
            if condition(report):
                return report
            await asyncio.sleep(0.05)


async def test_tls_is_turned_on_under_an_open_stream(models, tmp_path):
    certificate, late = mount_certificate(tmp_path / "tls", AUTHORITY), tmp_path / "mounted-late"
    old = worker("decode", models, trust=trust(None))
    prefill, new = (worker(role, models, trust=trust(certificate)) for role in ("prefill", "decode"))
    tools, file = tool_worker(trust=trust(certificate)), tmp_path / "settings.json"
    front = gateway([prefill], [old, new], models, tool_workers=[tools], trust=trust(None))
    front = type(front)(front.settings, arguments=["--settings", str(file)])

    prompts = random.Random(0)

    def configure(*transports):
        mount(tmp_path, settings_json=front.settings.model_copy(update={"transports": transports}).to_json())

    def report():
        text = http.get(f"http://127.0.0.1:{front.settings.metrics_port}{STATUS_PATH}").text
        return GatewayReport.model_validate_json(text)

    def connected():
        return [report().workers[role].connected for role in ("prefill", "decode", "tools")]

    def transferred():
        asked = {"model": "smol", "prompt": prompts.choices(range(100, 200), k=101), "max_tokens": 2}
        return http.post(f"{front.url}/v1/completions", json=asked).json()["timings"]["transferred_tokens"]

    configure(tls(late), PLAINTEXT)
    with running(old, prefill, new, tools), front:
        wait_until(lambda: "serving on" in front.log() and connected() == [0, 1, 0], "the plaintext worker")
        assert report().transports == ["plaintext"]
        wait_until(
            lambda: "mounted-late" in report().workers["tools"].error, "the missing folder to be named"
        )

        asked = {"model": "smol", "prompt": [5], "max_tokens": 16000, "ignore_eos": True, "stream": True}
        with http.stream("POST", f"{front.url}/v1/completions", json=asked) as stream:
            text = stream.iter_text()
            next(text)
            mount_certificate(late, AUTHORITY)
            wait_until(lambda: connected() == [1, 2, 1], "every worker")
            assert "is gone" not in front.log() and not new.metric("tercet_worker_sequences")
        seen = set()
        wait_until(lambda: seen.add(transferred()) or len(seen) > 1, "each decode worker to get a request")
        assert seen == {0, 96}
        assert not any(it.metric("tercet_handoff_failures_total") for it in (old, new))
        assert "42" in http.post(f"{front.url}/mcp", json=CALL, headers=ACCEPT).text

        configure(tls(late).model_copy(update={"name": "renamed"}))
        wait_until(lambda: "does not speak TLS" in report().workers["decode"].error, "the old worker to go")
        assert (report().transports, connected(), transferred()) == (["renamed"], [1, 1, 1], 96)
        assert [
            line for line in front.log().splitlines() if "is gone" in line and old.address not in line
        ] == []


@asynccontextmanager
async def decode_server(engine, models, credentials):
    """Yields the address of one of our workers, or of the proxy before a double of vLLM."""
    if engine == "tercet":
        async with served("decode", models[0], trust=credentials) as address:
            yield address
        return
    double = Double(answer)
    ports = {"port": free_port(), "metrics_port": free_port(), "vllm_port": double.port}
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(listening(double))
        if credentials.tls_dir:
            settings = ProxySettings(pool="test", trust=credentials, **ports)
            await stack.enter_async_context(serving_proxy(settings, ""))
        yield f"127.0.0.1:{ports['port']}" if credentials.tls_dir else double.address


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
@pytest.mark.parametrize(
    ("workers", "gateways", "cause"),
    [
        (EXPIRED, {}, "its certificate has expired"),
        ({}, EXPIRED, "the gateway's certificate has expired"),
        ({"name": "other.default.svc"}, {}, "its certificate is for the wrong name"),
        ({"authority": trustme.CA()}, {}, "its certificate is from an unknown authority"),
        ({}, {"authority": trustme.CA(), "trusted": [AUTHORITY]}, "gateway's certificate is from an unknown"),
        ({"secret": "the-secret-of-another-pool"}, {}, "it refuses the pool's secret"),
        (None, {}, "it does not speak TLS"),
    ],
)
async def test_the_report_names_why_a_worker_is_out_of_reach(
    models, tmp_path, engine, workers, gateways, cause
):
    def member_with(folder, fields):
        fields = dict(fields)
        secret, authority = fields.pop("secret", SECRET), fields.pop("authority", AUTHORITY)
        return trust(mount_certificate(tmp_path / folder, authority, **fields), secret)

    async with (
        decode_server(
            engine, models, trust(None) if workers is None else member_with("w", workers)
        ) as address,
        gateway_inside(
            StaticWorkers(decode=[address]), models, engine=engine, trust=member_with("g", gateways)
        ) as inside,
    ):
        decode = (await reported(inside, lambda it: cause in it.workers["decode"].error)).workers["decode"]
    assert (decode.listed, decode.connected) == (1, 0)
    assert SECRET not in decode.error


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
async def test_a_missing_certificate_never_falls_back_to_plaintext(models, tmp_path, engine):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        workers = StaticWorkers(decode=[f"127.0.0.1:{listener.getsockname()[1]}"])
        async with gateway_inside(workers, models, engine=engine, trust=trust(tmp_path / "absent")) as inside:
            report = await reported(inside, lambda it: "absent/ca.crt" in it.workers["decode"].error)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert report.transports == []


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
async def test_trying_plaintext_on_a_tls_worker_shows_no_secret(models, tmp_path, engine):
    certificate = mount_certificate(tmp_path, AUTHORITY)
    async with decode_server(engine, models, trust(certificate)) as address:
        target = worker("decode", port=int(address.rpartition(":")[2]))
        with Wire(target, records=True) as wire:
            settings = {"engine": engine, "trust": trust(None), "transports": (PLAINTEXT, tls(certificate))}
            async with gateway_inside(StaticWorkers(decode=[wire.address]), models, **settings) as inside:
                await inside.ready()
                assert (await inside.complete([5, 6])).status_code == 200
    assert b"HTTP/" in wire.heard and SECRET.encode() not in wire.heard


async def test_a_model_that_no_worker_has_is_unserved(models):
    both = (models[0], models[0].model_copy(update={"name": "other"}))
    async with (
        ScriptedWorker(source=models[0].source) as decode,
        gateway_inside(StaticWorkers(decode=[decode.address]), both) as inside,
    ):
        report = await reported(inside, lambda it: it.unserved)
    assert report.unserved == {"other": "no decode worker has this model"}


async def test_a_model_whose_workers_have_files_that_the_gateway_lacks_is_unserved(models, tmp_path):
    async with (
        ScriptedWorker(source=models[0].source) as decode,
        gateway_inside(StaticWorkers(decode=[decode.address]), models) as inside,
    ):
        await inside.ready()
        decode.info.models[0].source = str(tmp_path / "absent")
        decode.hang_up()
        assert "tokenizer" in (await reported(inside, lambda it: it.unserved)).unserved["smol"]
        assert (await inside.complete([5, 6])).status_code == 503


async def test_a_model_is_unserved_while_its_workers_fail_every_request(models, monkeypatch):
    monkeypatch.setattr(model_check, "CHECK_SECONDS", 0.05)
    broken = True

    async def behave(decode):
        failure = pb.Failure(code="CODE_INTERNAL", message="the device is lost")
        while True:
            start = await decode.starts.get()
            decode.send(
                start, **({"failure": failure} if broken else {"tokens": [9], "finish": "FINISH_LENGTH"})
            )

    async with (
        ScriptedWorker(source=models[0].source) as decode,
        gateway_inside(StaticWorkers(decode=[decode.address]), models) as inside,
    ):
        await inside.ready()
        behaving = asyncio.create_task(behave(decode))
        assert (await inside.complete([5, 6])).status_code == 502
        assert "the device is lost" in (await reported(inside, lambda it: it.unserved)).unserved["smol"]
        broken = False
        await reported(inside, lambda it: not it.unserved)
        behaving.cancel()
