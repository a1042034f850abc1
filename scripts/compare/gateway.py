"""What a gateway spends on a streamed chunk, with 256 streams from a stub worker (stub_worker.py).

The client counts the chunks. The CPU time is the gateway's alone, in user space and the kernel, and includes
accepting each request.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import uvloop

from compare.measurement import TERCET, Measurement, Target, against_best
from compare.probes import peak_bytes
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from compare.servers import MODEL, Server, free_port, serving
from tercet.bench.request import BenchChat, BenchRequest, RequestRecord
from tercet.bench.senders import run_concurrent
from tercet_core.runtime.open_files import raise_open_file_limit
from tercet_core.settings.process import SETTINGS_VARIABLE, GatewaySettings, ModelSettings, StaticWorkers

STREAMS = 256
TOKENS = 200
SECONDS_PER_TOKEN = 0.025
CROWD = 2000
_CROWD_SECONDS_PER_TOKEN = 0.1
_FEW_TOKENS = 8
_QUESTION = BenchChat(("Tell me about the people who keep lighthouses.",))


def measure(run: BenchRun) -> Iterator[Measurement]:
    grpc_port = free_port()
    with ExitStack() as stack:
        worker = stack.enter_context(_stub_worker(run, grpc_port, SECONDS_PER_TOKEN))
        starts = [_gateway(run, grpc_port)]
        if run.has("router"):
            starts += [_router(run, worker, threads) for threads in (1, 2)]
        gateways = [stack.enter_context(start) for start in starts]
        for gateway in gateways:
            _chunks_per_cpu_second(gateway, _FEW_TOKENS)
        tokens = _FEW_TOKENS if run.quick else TOKENS
        sides = {gateway.name: partial(_chunks_per_cpu_second, gateway, tokens) for gateway in gateways}
        rounds = interleave(sides, run.rounds(5), warm_up=False)
    yield against_best(f"Gateway, {STREAMS} streams", "chunks/CPU-s", rounds, Target(1))


def crowd(run: BenchRun) -> Iterator[Measurement]:
    """Each stream lasts long enough for all to be open at once."""
    grpc_port, streams, tokens = free_port(), *((100, _FEW_TOKENS) if run.quick else (CROWD, TOKENS))
    raise_open_file_limit()
    with _stub_worker(run, grpc_port, _CROWD_SECONDS_PER_TOKEN), _gateway(run, grpc_port) as gateway:
        before, records = gateway.cpu_seconds(), _stream(gateway, streams, tokens)
        if max(it.chunks[0] for it in records) > min(it.chunks[-1] for it in records):
            raise RowError("the streams were never all open at once")
        work, seconds = f"Gateway, {streams:,} streams", tokens * _CROWD_SECONDS_PER_TOKEN
        gaps = sorted(1000 * (later - at) for it in records for at, later in pairwise(it.chunks))
        yield Measurement(f"{work}: p99 gap, at a token each 100 ms", "ms", gaps[len(gaps) * 99 // 100])
        yield Measurement(f"{work}: CPU", "% of a core", 100 * (gateway.cpu_seconds() - before) / seconds)
        yield Measurement(f"{work}: peak memory", "MB", peak_bytes(gateway.processes()[0]) / 1e6)


def _stub_worker(run: BenchRun, grpc_port: int, seconds_per_token: float) -> AbstractContextManager[Server]:
    script, port = Path(__file__).with_name("stub_worker.py"), free_port()
    command = [sys.executable, "-P", script, run.folder, grpc_port, port, seconds_per_token]
    return serving(run, "stub worker", command, port)


def _gateway(
    run: BenchRun, worker_port: int, name: str = TERCET, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Server]:
    settings = GatewaySettings(
        pool="bench",
        models=(ModelSettings(name=MODEL, source=str(run.folder)),),
        workers=StaticWorkers(decode=(f"127.0.0.1:{worker_port}",)),
        port=free_port(),
        metrics_port=free_port(),
    )
    command = [sys.executable, "-P", "-m", "tercet", "run", "gateway"]
    env = {SETTINGS_VARIABLE: settings.to_json(), **(env or {})}
    return serving(run, name, command, settings.port, ready="/readyz", env=env)


def _router(run: BenchRun, worker: Server, threads: int) -> AbstractContextManager[Server]:
    """With its cheapest policy, and no log line for each request."""
    program, port = run.peer("router"), free_port()
    command = [
        *(program.with_name("python"), "-m", "sglang_router.launch_router", "--worker-urls", worker.url),
        *("--host", "127.0.0.1", "--port", port, "--policy", "round_robin", "--log-level", "warn"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
    ]
    name, env = f"sglang-router, threads: {threads}", {"TOKIO_WORKER_THREADS": str(threads)}
    return serving(run, name, command, port, ready="/readiness", env=env)


def _chunks_per_cpu_second(gateway: Server, tokens: int) -> float:
    before, records = gateway.cpu_seconds(), _stream(gateway, STREAMS, tokens)
    return sum(len(record.chunks) for record in records) / (gateway.cpu_seconds() - before)


def _stream(gateway: Server, streams: int, tokens: int) -> list[RequestRecord]:
    async def load() -> list[RequestRecord]:
        async with gateway.client(chat=True) as sender:
            return await run_concurrent(sender, [BenchRequest(_QUESTION, tokens)] * streams, streams)

    records = uvloop.run(load())
    for record in records:
        if record.error or record.output_tokens != tokens:
            raise RowError(f"{gateway.name}: {record.error or f'{record.output_tokens} of {tokens} tokens'}")
    return records
