"""What a gateway spends on a streamed chunk, with 256 streams from a paced stand-in worker (paced.py).

The client counts the chunks. The CPU time is the gateway's alone, in user space and the kernel, and includes
accepting each request.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import uvloop

from compare.findings import TERCET, Finding, Target, against_best
from compare.rounds import interleave
from compare.run import Run, Unsound
from compare.servers import MODEL, Server, free_port, serving
from tercet.bench import client
from tercet.bench.drivers import run_concurrent
from tercet.bench.request import Chat, Record, Request
from tercet_core.settings import SETTINGS_VARIABLE, GatewaySettings, ModelSettings, StaticWorkers

STREAMS = 256
TOKENS = 200
SECONDS_PER_TOKEN = 0.025
_FEW_TOKENS = 8
_QUESTION = Chat(("Tell me about the people who keep lighthouses.",))


def measure(run: Run) -> Iterator[Finding]:
    grpc_port, http_port = free_port(), free_port()
    paced = [sys.executable, "-P", Path(__file__).with_name("paced.py"), run.folder, grpc_port, http_port]
    with ExitStack() as stack:
        worker = stack.enter_context(serving(run, "paced worker", [*paced, SECONDS_PER_TOKEN], http_port))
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


def _gateway(
    run: Run, worker_port: int, name: str = TERCET, env: Mapping[str, str] | None = None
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


def _router(run: Run, worker: Server, threads: int) -> AbstractContextManager[Server]:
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
    async def load() -> list[Record]:
        async with client.Client(client.Server(gateway.url, MODEL, chat=True), timeout=60) as sender:
            return await run_concurrent(sender, [Request(_QUESTION, tokens)] * STREAMS, STREAMS)

    before = gateway.cpu_seconds()
    records = uvloop.run(load())
    seconds = gateway.cpu_seconds() - before
    for record in records:
        if record.error or record.output_tokens != tokens:
            raise Unsound(f"{gateway.name}: {record.error or f'{record.output_tokens} of {tokens} tokens'}")
    return sum(len(record.chunks) for record in records) / seconds
