"""How long a stream stands still when its decode worker dies, freezes or drains."""

import asyncio
import re
import signal
import time
from collections.abc import Iterator

import psutil
import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, against_best, at_most
from compare.probes import longest_gap, metrics_url, totals
from compare.run import BenchRun, RowError
from tercet.bench.request import RequestRecord
from tercet.bench.senders import run_concurrent
from tercet.bench.workloads import uniform_requests

_PROMPT, _OUTPUT = 2048, 150
_FAULTS = {"dies": (signal.SIGKILL, 1), "freezes": (signal.SIGSTOP, 5), "drains": (signal.SIGTERM, None)}
_SPEC = {"prefill": {"replicas": 0}, "decode": {"replicas": 2, "threads": 1}, "drainTimeout": "1ms"}
_POLL_SECONDS = 0.02


def measure(run: BenchRun) -> Iterator[Measurement]:
    """The pool has no prefill worker, because its cache would shorten the recovery."""
    for name, (fault, limit) in _FAULTS.items():
        rounds = []
        for _ in range(run.rounds(3)):
            with servers.tercet(run, _SPEC) as pool:
                rounds.append(uvloop.run(_disturbed(pool, fault, 256 if run.quick else _PROMPT)))
        noticed, gaps = ([*figures] for figures in zip(*rounds, strict=True))
        if limit:
            target = at_most(limit)
            yield against_best(f"A decode worker {name}: noticed after", "s", {TERCET: noticed}, target)
        yield against_best(f"A decode worker {name}: the stream's gap", "s", {TERCET: gaps})


async def _disturbed(pool: servers.Server, fault: signal.Signals, prompt_tokens: int) -> tuple[float, float]:
    records: list[RequestRecord] = []
    async with pool.client() as client:
        requests = uniform_requests("failover", 1, prompt_tokens, _OUTPUT)
        streaming = asyncio.create_task(run_concurrent(client, requests, 1, records))
        while not (streaming.done() or (records and len(records[0].chunks) > 10)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        victim, gateway = _busy_worker(pool), metrics_url(pool, "gateway")
        victim.send_signal(fault)
        began = time.monotonic()
        while not streaming.done() and totals(gateway)["tercet_gateway_workers"] == 2:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        noticed = time.monotonic() - began
        (record,) = await streaming
    if (
        not record.ok
        or record.output_tokens != _OUTPUT
        or not totals(gateway)["tercet_gateway_migrations_total"]
    ):
        raise RowError(f"the stream was not resumed: {record.error}")
    return noticed, longest_gap(record.chunks)


def _busy_worker(pool: servers.Server) -> psutil.Process:
    for name in ("decode-0", "decode-1"):
        if totals(metrics_url(pool, name))["tercet_worker_sequences"]:
            return psutil.Process(int(re.findall(rf"{name} +pid (\d+)", pool.log.read_text())[0]))
    raise RowError("the stream ended before its worker could be disturbed")
