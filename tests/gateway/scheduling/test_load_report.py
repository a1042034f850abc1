"""The load report, and requests that wait for a pool to wake."""

import asyncio

import pytest

from gateway.harness import events, eventually, gateway_inside, http, tokens
from gateway.scripted_worker import ScriptedWorker
from support.processes import free_port, running_pool, wait_until
from tercet_core.settings.process import StaticWorkers
from tercet_core.settings.reports import LOAD_PATH, WINDOW_SECONDS, LoadReport
from tercet_gateway.http.common import sse
from tercet_gateway.scheduling import dispatcher, load_report
from tercet_gateway.scheduling.load_report import LoadSample, summarise
from tercet_proto.v1 import worker_pb2 as pb


def report(gateway):
    return LoadReport.model_validate_json(gateway.metrics.pages[LOAD_PATH]())


def test_a_new_gateway_counts_the_time_before_it_as_idle():
    sample = LoadSample(0.5, {"queued_tokens": 100}, {"arrivals": 2})
    young, old, delayed = (
        summarise(it) for it in ([sample] * 5, [sample] * 20, [sample._replace(seconds=40)])
    )
    assert (young.own.queued_tokens, young.own.arrivals, young.complete) == (25, 1, False)
    assert (old.own.queued_tokens, old.own.arrivals, old.complete) == (100, pytest.approx(4), True)
    assert (delayed.own.queued_tokens, delayed.own.arrivals) == (100, 0.05)


def test_real_workers_show_in_the_report():
    with running_pool() as pool:
        address = f"http://127.0.0.1:{pool.gateway.settings.metrics_port}"

        def read():
            return LoadReport.model_validate_json(http.get(address + LOAD_PATH).content)

        body = {"model": "smol", "prompt": tokens(65, 0), "max_tokens": 12, "ignore_eos": True}
        timings = http.post(f"{pool.gateway.url}/v1/completions", json=body).json()["timings"]
        wait_until(lambda: round(read().own.output_tokens * WINDOW_SECONDS) >= 10, "the last token's sample")
        seen = read()
        assert (seen.pool, seen.own.read_tokens > 0, seen.workers.decode_workers > 0) == ("test", True, True)
        assert 1000 * seen.own.streams / seen.own.output_tokens == pytest.approx(timings["tpot_ms"], rel=0.5)
        assert "tercet_gateway_workers" in http.get(f"{address}/metrics").text


async def test_a_queue_behind_a_full_decode_worker_shows_an_idle_prefill(monkeypatch):
    monkeypatch.setattr(load_report, "SAMPLE_SECONDS", 0.05)
    async with ScriptedWorker("prefill") as prefill, ScriptedWorker() as decode:
        workers = StaticWorkers(prefill=[prefill.address], decode=[decode.address])
        async with gateway_inside(workers, drain_seconds=0) as gateway:
            await gateway.ready()
            replies = [gateway.complete(tokens(65, salt)) for salt in range(3)]

            def waiting():
                decode._updates.put_nowait(pb.Update(load=pb.Load(running=2, waiting=1, total_pages=9)))
                seen = report(gateway)
                return seen.workers.decode_waiting and seen.own.queued_tokens and seen

            seen = await eventually(waiting, "the queue to show")
            assert seen.own.queued_tokens == pytest.approx(64 * seen.own.queued_requests)
            assert seen.workers.decode_fullness == pytest.approx(seen.workers.decode_waiting)
            assert seen.workers.prefill_busy == 0
            monkeypatch.setattr(load_report, "_STALE_SECONDS", -1)
            assert gateway.metrics.pages[LOAD_PATH]() is None
            for reply in replies:
                reply.cancel()


@pytest.mark.parametrize("stopping", [False, True], ids=["at zero", "as the last worker stops"])
async def test_a_request_outlasts_the_usual_wait_if_the_pool_wakes(monkeypatch, stopping):
    monkeypatch.setattr(dispatcher, "WORKER_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.2)
    async with ScriptedWorker() as old, ScriptedWorker() as new:
        port = free_port()
        workers = StaticWorkers(decode=[old.address, f"127.0.0.1:{port}"])
        async with gateway_inside(workers, wakes=True, drain_seconds=0) as gateway:
            await gateway.connected(decode=1)
            if not stopping:
                await old.die()
                await gateway.connected(decode=0)
            reply = gateway.complete(tokens(65, 0), stream=True)
            if stopping:
                old.drain(await old.next_start(), failure={"code": "CODE_UNAVAILABLE"})
            await eventually(lambda: report(gateway).own.requests, "the request to show")
            await asyncio.sleep(1)
            seen = report(gateway).own
            assert (seen.arriving_tokens > 0, seen.queued_tokens, reply.done()) == (True, 0, False)

            async with await asyncio.start_server(relay_to(new.port), "127.0.0.1", port):
                await new.answer()
                text = (await reply).text
                await new.die()
            assert text.startswith(": waiting")
            assert events(text)[-1] == "[DONE]"


async def test_the_wait_for_a_pool_to_wake_ends_too(monkeypatch):
    monkeypatch.setattr(dispatcher, "WAKE_WAIT_SECONDS", 0.1)
    async with gateway_inside(StaticWorkers(decode=[]), wakes=True) as gateway:
        reply = await gateway.complete([1, 2])
        assert reply.status_code == 503
        assert reply.json()["error"]["message"].endswith("ready within 0.1 s")


def relay_to(port):
    """Makes a worker appear at an address where there was none."""

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer), return_exceptions=True)

    return relay


async def test_tokens_from_a_draining_worker_count_as_they_come(monkeypatch):
    monkeypatch.setattr(load_report, "SAMPLE_SECONDS", 0.02)
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        reply = gateway.complete([1], max_tokens=9)
        decode.drain(start := await decode.next_start(), tokens=[100])
        await gateway.connected(decode=0)
        await asyncio.sleep(0.1)
        decode.send(start, tokens=[100] * 8, finish="FINISH_LENGTH")
        await reply
        await eventually(lambda: round(report(gateway).own.output_tokens * WINDOW_SECONDS) == 8, "them", 5)
