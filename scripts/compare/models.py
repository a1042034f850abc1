"""Two models on a worker that has room for one: what a switch costs, and what taking turns does."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from statistics import median

import uvloop

from compare import MODELS, servers
from compare.measurement import TERCET, Measurement, Target, against_best, at_most
from compare.probes import complete, drop_page_cache, metrics_url, require_success, totals
from compare.run import BenchRun
from tercet.bench.prompts import random_tokens
from tercet.bench.request import RequestRecord
from tercet.bench.senders import run_concurrent
from tercet.bench.workloads import uniform_requests
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from tercet_core.models.sizing import ModelSize
from tercet_core.settings.process import ModelSettings

_PROMPT, _OUTPUT = 8, 32
_USERS, _REQUESTS = 4, 24
"""For each model."""
_READ_BYTES = 1 << 24


def measure(run: BenchRun) -> Iterator[Measurement]:
    folders = [fetch_model(ModelSettings(name=it, source=MODELS[it]), weights=False) for it in MODELS]
    room = max(ModelSize.of(read_shape(folder)).weight_bytes for folder in folders)
    with _pool(run, {"weightMemory": str(room)}) as (pool, state):
        files = sorted(state.rglob("?" * 64), key=lambda path: path.stat().st_size)
        for name, other, file in zip(MODELS, reversed(MODELS), files, strict=True):
            yield from _switching(run, pool, name, other, file)
        url = metrics_url(pool, "decode")
        before = totals(url)
        tight, records = uvloop.run(_interleaved(run, pool))
        loads = (totals(url) - before)["tercet_weights_loads_total"]
    with _pool(run, {}) as (pool, _):
        roomy, _ = uvloop.run(_interleaved(run, pool))
    work, details = "Two models in room for one", {"loads": loads, "requests": len(records)}
    yield against_best(
        f"{work}: output", "tokens/s", {TERCET: [tight], "room for both": [roomy]}, details=details
    )
    yield Measurement(f"{work}: the longest TTFT", "ms", 1000 * max(it.ttft or 0 for it in records))


def _switching(
    run: BenchRun, pool: servers.Server, name: str, other: str, file: Path
) -> Iterator[Measurement]:
    def ttft(model: str) -> float:
        return float(complete(pool, random_tokens(model, _PROMPT), model=model)["timings"]["ttft_ms"])

    def added(*, from_disk: bool) -> float:
        ttft(other)
        if from_disk:
            drop_page_cache(file.parent)
        return ttft(name) - ttft(name)

    rounds = {TERCET: list[float](), "reading the file": []}
    for _ in range(run.rounds(7)):
        rounds[TERCET].append(added(from_disk=True))
        ttft(other)
        drop_page_cache(file.parent)
        rounds["reading the file"].append(_reading_ms(file))
    ttft(name)
    mapped = [added(from_disk=False) for _ in range(run.rounds(15))]
    work, target = f"Switching to {name}", at_most(50)
    yield Measurement(
        f"{work} from host memory: added TTFT", "ms", median(mapped), target, rounds={TERCET: mapped}
    )
    yield against_best(f"{work} from disk: added TTFT", "ms", rounds, Target(0.67), lower_is_better=True)


def _reading_ms(path: Path) -> float:
    buffer, began = bytearray(_READ_BYTES), time.monotonic()
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        while file.readinto(buffer):
            pass
    return 1000 * (time.monotonic() - began)


async def _interleaved(run: BenchRun, pool: servers.Server) -> tuple[float, list[RequestRecord]]:
    """Output tokens a second, and the records."""
    count = _USERS if run.quick else _REQUESTS
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(pool.client(name)) for name in MODELS]
        began = time.monotonic()
        shares = await asyncio.gather(
            *(run_concurrent(it, uniform_requests(0, count, _PROMPT, _OUTPUT), _USERS) for it in clients)
        )
        seconds = time.monotonic() - began
    records = [record for share in shares for record in share]
    require_success(records)
    return len(records) * _OUTPUT / seconds, records


@contextmanager
def _pool(run: BenchRun, decode: dict[str, str]) -> Iterator[tuple[servers.Server, Path]]:
    models = [{"name": name, "source": source, "maxContext": 1024} for name, source in MODELS.items()]
    spec = {**servers.TOGETHER, "models": models, "decode": {"threads": 2, **decode}}
    with run.state_folder() as folder, servers.tercet(run, spec, state_dir=folder) as pool:
        yield pool, folder
