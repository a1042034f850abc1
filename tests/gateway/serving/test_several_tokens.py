"""A worker that speculates sends several tokens in one event."""

import asyncio

import pytest

from gateway.harness import eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import StaticWorkers
from tercet_core.settings.reports import LOAD_PATH, WINDOW_SECONDS, LoadReport
from tercet_gateway.scheduling import load_report

LETTERS = list(range(81, 90))  # "a" to "i"


def send(worker, start, tokens, **event):
    worker.send(start, tokens=tokens, logprobs=[{"logprob": -token} for token in tokens], **event)


async def test_the_reply_is_the_same_however_tokens_are_grouped():
    async with ScriptedWorker() as worker, gateway_inside(StaticWorkers(decode=[worker.address])) as gateway:
        await gateway.ready()
        for stop, finish, text, count in [
            (None, "FINISH_LENGTH", "abcdefghi", 9),
            (None, "FINISH_STOP", "abcdefgh", 9),
            ("de", "FINISH_LENGTH", "abc", 5),
            ("de", "FINISH_STOP", "abc", 5),
        ]:
            replies = []
            for size in (1, 4, 9):
                reply = gateway.complete([1], max_tokens=9, stop=stop, logprobs=0)
                start = await worker.next_start()
                for at in range(0, 9, size):
                    send(worker, start, LETTERS[at : at + size], finish=finish if at + size >= 9 else None)
                body = (await reply).json()
                replies.append((body["choices"][0], body["usage"]))
            choice, usage = replies[0]
            assert (choice["text"], usage["completion_tokens"]) == (text, count)
            assert replies == replies[:1] * 3


async def test_every_tpot_is_per_token_and_the_worker_is_told_the_target(monkeypatch):
    monkeypatch.setattr(load_report, "SAMPLE_SECONDS", 0.05)
    async with (
        ScriptedWorker() as worker,
        gateway_inside(StaticWorkers(decode=[worker.address]), tpot_slo_seconds=0.125) as gateway,
    ):
        await gateway.ready()
        reply = gateway.complete([1], max_tokens=37)
        start = await worker.next_start()
        worker.send(start, tokens=LETTERS[:1])
        await asyncio.sleep(0.3)
        worker.send(start, tokens=LETTERS * 4)
        await asyncio.sleep(0.05)
        worker.send(start, finish="FINISH_LENGTH")  # It brings no token, and so no gap.
        tpot = (await reply).json()["timings"]["tpot_ms"] / 1000

        def sampled():
            own = LoadReport.model_validate_json(gateway.metrics.pages[LOAD_PATH]()).own
            return own.output_tokens and own

        own = await eventually(sampled, "a sample of the load")
        assert start.tpot_seconds == 0.125
        assert gateway.metric("tercet_gateway_token_gap_seconds_count") == 1
        assert own.output_tokens * WINDOW_SECONDS == pytest.approx(36)
        assert own.streams / own.output_tokens == pytest.approx(tpot, rel=0.01)
        seconds = gateway.metric("gen_ai_server_time_per_output_token_seconds_sum")
        assert seconds == pytest.approx(tpot, rel=0.01)
        assert gateway.metric("tercet_gateway_slo_misses_total", slo="tpot") == 0
