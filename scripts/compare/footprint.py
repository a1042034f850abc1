"""How soon a pool is ready, what its workers hold beside weights and KV, and what it uses while idle."""

import compileall
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, against_best, at_most
from compare.probes import complete, peak_bytes, require_success, role_of
from compare.rounds import interleave
from compare.run import BenchRun
from compare.servers import Server
from tercet.bench.prompts import random_tokens
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.senders import run_concurrent

_POOLS: Mapping[str, Mapping[str, Any]] = {"the default pool": {}, "no prefill": {"prefill": {"replicas": 0}}}
_KV_TOKENS = 2048
_QUICK_KV_TOKENS = 256
_STREAMS = 32
_IDLE_SECONDS = 10


def measure(run: BenchRun) -> Iterator[Measurement]:
    yield from _start(run)
    yield from _memory_and_idleness(run)


def _start(run: BenchRun) -> Iterator[Measurement]:
    _compile_sources()
    sides = {name: partial(_seconds_to_ready, run, spec) for name, spec in _POOLS.items()}
    rounds = interleave(sides, run.rounds(5), warm_up=False)
    peer = {}
    if run.has("vllm"):  # Once, and the way that it starts soonest.
        with servers.vllm(run, "--enforce-eager") as vllm:
            peer[vllm.name] = [vllm.ready_seconds]
    for name, seconds in rounds.items():
        target = at_most(3)
        sides_once = {TERCET: [median(seconds)], **peer}
        measurement = against_best(f"Start, {name}", "s", sides_once, target, lower_is_better=True)
        yield replace(measurement, rounds={TERCET: seconds, **peer})


def _compile_sources() -> None:
    """Writes bytecode as an install does. A checkout may have none, which would slow the start."""
    for package in (distribution("tercet").read_text("top_level.txt") or "").split():
        if (spec := find_spec(package)) and spec.origin:
            compileall.compile_dir(Path(spec.origin).parent, quiet=2)


def _seconds_to_ready(run: BenchRun, spec: Mapping[str, Any]) -> float:
    """The hub accepts connections and never answers, so a start that waits for it shows."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        variables = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with servers.tercet(run, spec, env=variables) as pool:
            return pool.ready_seconds


def _memory_and_idleness(run: BenchRun) -> Iterator[Measurement]:
    size, tokens = run.size, _QUICK_KV_TOKENS if run.quick else _KV_TOKENS
    kv_bytes = tokens * size.kv_bytes_per_token
    worker = {"threads": 1, "kvCache": {"hot": {"size": str(kv_bytes)}}}
    with servers.tercet(run, {"prefill": worker, "decode": worker}) as pool:
        _exercise(pool, tokens)
        processes = {role_of(process): process for process in pool.processes()}
        for role in ("prefill", "decode"):
            extra = (peak_bytes(processes[role]) - size.weight_bytes - kv_bytes) / 1e6
            work = f"Peak memory of {role}, less weights and KV"
            yield Measurement(work, "MB", extra, at_most(150))
        idle = _cpu_percent(processes, 1 if run.quick else _IDLE_SECONDS)
    target = at_most(1)
    yield Measurement("Idle, the busiest process", "% of a core", max(idle.values()), target, details=idle)


def _exercise(pool: Server, tokens: int) -> None:
    """Fills the KV, runs a wide batch that evicts it from decode, and hands it off again at full speed."""

    async def streams() -> list[RequestRecord]:
        sampling = {"temperature": 1, "top_p": 0.9}
        requests = [BenchRequest(random_tokens(i, 2), 8, sampling=sampling) for i in range(_STREAMS)]
        async with pool.client() as sender:
            return await run_concurrent(sender, requests, _STREAMS)

    prompt = random_tokens("footprint", tokens - 1)
    complete(pool, prompt)
    require_success(uvloop.run(streams()))
    complete(pool, prompt)


def _cpu_percent(processes: Mapping[str, psutil.Process], seconds: float) -> dict[str, float]:
    time.sleep(1)
    for process in processes.values():
        process.cpu_percent()
    time.sleep(seconds)
    return {role: process.cpu_percent() for role, process in processes.items()}
