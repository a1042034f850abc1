"""What mutual TLS costs: a pool with it beside one without, both started as pods start their roles."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

import trustme

from compare.measurement import Measurement, Target, against_best
from compare.probes import complete, handoff_rate, totals
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from compare.servers import CONTEXT, MODEL, Server, free_port, serving
from tercet.bench.prompts import random_tokens
from tercet_core.settings.process import (
    SETTINGS_VARIABLE,
    WORKER_ROLES,
    CredentialSettings,
    GatewaySettings,
    ModelSettings,
    ServerSettings,
    StaticWorkers,
    WorkerSettings,
)
from tercet_proto.keys import PAGE_TOKENS

_NAME = "bench.default.svc"
_WITH, _WITHOUT = "mutual TLS", "no TLS"


class _TlsBenchPool(NamedTuple):
    """A running pool: its gateway, and the URL of its decode worker's metrics."""

    gateway: Server
    decode_metrics: str


def measure(run: BenchRun) -> Iterator[Measurement]:
    tokens = 256 if run.quick else 2048
    prompts = (random_tokens(("tls", number), tokens + 1) for number in count())
    with ExitStack() as stack:
        certificate = _write_certificate(stack.enter_context(run.state_folder()))
        pools = {_WITH: _start(run, stack, certificate, tokens), _WITHOUT: _start(run, stack, None, tokens)}
        cached = [next(prompts), next(prompts)]
        for pool in pools.values():
            for prompt in cached:
                complete(pool.gateway, prompt)
        rates = {name: partial(_handoff_rate, pool, cycle(cached)) for name, pool in pools.items()}
        work = f"Mutual TLS: handoff of {tokens:,} tokens"
        yield against_best(work, "GB/s", interleave(rates, run.rounds(21)), Target(0.7), ours=_WITH)
        for name, length in (("ttft_ms", 1), ("tpot_ms", 128)):
            work = f"Mutual TLS: {name[:4].upper()}"
            sides = {side: partial(_timing, pool, prompts, name, length) for side, pool in pools.items()}
            rounds = interleave(sides, run.rounds(7), warm_up=False)
            yield against_best(work, "ms", rounds, ours=_WITH, lower_is_better=True)


def _handoff_rate(pool: _TlsBenchPool, cached: Iterator[list[int]]) -> float:
    """Decode has room for one prompt, so each evicts the other."""
    before = totals(pool.decode_metrics)
    if not complete(pool.gateway, next(cached))["timings"]["transferred_tokens"]:
        raise RowError("nothing was handed off")
    grown = totals(pool.decode_metrics) - before
    return handoff_rate(grown)


def _timing(pool: _TlsBenchPool, prompts: Iterator[list[int]], name: str, length: int) -> float:
    prompt = next(prompts) if length == 1 else next(prompts)[:PAGE_TOKENS]
    return float(complete(pool.gateway, prompt, max_tokens=length, ignore_eos=True)["timings"][name])


def _write_certificate(folder: Path) -> Path:
    authority = trustme.CA()
    issued = authority.issue_cert(_NAME)
    files = {
        "ca.crt": authority.cert_pem,
        "tls.crt": issued.cert_chain_pems[0],
        "tls.key": issued.private_key_pem,
    }
    for name, content in files.items():
        (folder / name).write_bytes(content.bytes())
    return folder


def _start(run: BenchRun, stack: ExitStack, certificate: Path | None, tokens: int) -> _TlsBenchPool:
    def shared() -> dict[str, object]:
        trust = CredentialSettings(
            secret="a-secret-for-the-benchmark", tls_dir=certificate, tls_name=_NAME, health_port=free_port()
        )
        models = (ModelSettings(name=MODEL, source=str(run.folder), max_context=CONTEXT),)
        return {
            "pool": "bench",
            "models": models,
            "trust": trust,
            "port": free_port(),
            "metrics_port": free_port(),
        }

    def start(role: str, settings: ServerSettings, port: int, ready: str) -> Server:
        command, env = (
            [sys.executable, "-P", "-m", "tercet", "run", role],
            {SETTINGS_VARIABLE: settings.to_json()},
        )
        return stack.enter_context(serving(run, role, command, port, ready=ready, env=env))

    room = {"decode": (tokens + PAGE_TOKENS) * run.size.kv_bytes_per_token}
    addresses, urls = {}, {}
    for role in WORKER_ROLES:
        worker = WorkerSettings.model_validate(
            shared() | {"role": role, "threads": 1, "hot_bytes": room.get(role)}
        )
        addresses[role] = (f"127.0.0.1:{worker.port}",)
        urls[role] = start(role, worker, worker.metrics_port, "/metrics").url
    gateway = GatewaySettings.model_validate(shared() | {"workers": StaticWorkers.model_validate(addresses)})
    return _TlsBenchPool(start("gateway", gateway, gateway.port, "/readyz"), f"{urls['decode']}/metrics")
