"""The handoff of 2,048 tokens between two real workers: its rate, and how much of it a cold prompt waits for.

For the rate, prefill has the pages cached and decode has none of them. Each side's own metrics time it.
Ours run from decode's call to the last page's import, checksums included. vLLM's cover NIXL's read alone.
"""

import json
import shlex
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import cycle

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best, at_most
from compare.probes import complete, handoff_rate, metrics_url, totals
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from compare.servers import Server
from tercet.bench.prompts import random_tokens
from tercet_proto.keys import PAGE_TOKENS

TOKENS = 2048
_QUICK_TOKENS = 256
_VLLM = "vLLM, NIXL over TCP"
_METRICS_POLLS = 100

Pair = tuple[Server, Server]


def measure(run: BenchRun) -> Iterator[Measurement]:
    tokens = _QUICK_TOKENS if run.quick else TOKENS
    token_bytes = run.size.kv_bytes_per_token
    # Decode computes the last token itself, and has room for one prompt, so each evicts the one before.
    prompts = [random_tokens(("handoff", i), tokens + 1) for i in range(max(2, run.rounds(3)))]
    decode = {"threads": 1, "kvCache": {"hot": {"size": str((tokens + PAGE_TOKENS) * token_bytes)}}}
    with servers.tercet(run, {**servers.SPLIT, "decode": decode}) as pool:
        shares = [_exposed_percent(pool, prompt, tokens) for prompt in prompts]
        work = f"Handoff of {tokens:,} tokens"
        yield against_best(f"{work}, not hidden behind compute", "% of TTFT", {TERCET: shares}, at_most(5))
        cached = cycle(prompts[-2:])
        sides: dict[str, Callable[[], float]] = {TERCET: lambda: _our_rate(pool, next(cached), tokens)}
        if run.has("vllm"):
            pair = run.keep("vllm pair", partial(_vllm_pair, run))
            sides[_VLLM] = partial(_vllm_rate, pair, prompts[0], tokens * token_bytes)
        yield against_best(work, "GB/s", interleave(sides, run.rounds(7)), Target(2))


def _hand_off(pool: Server, prompt: list[int], tokens: int) -> tuple[float, Counter[str], Counter[str]]:
    """The time to the first token, and what it added to prefill's and decode's metrics."""
    urls = [metrics_url(pool, role) for role in ("prefill", "decode")]
    before = [totals(url) for url in urls]
    timings = complete(pool, prompt)["timings"]
    if timings["transferred_tokens"] != tokens:
        raise RowError(f"{timings['transferred_tokens']} tokens were handed off, not {tokens}")
    prefill, decode = (totals(url) - old for url, old in zip(urls, before, strict=True))
    return timings["ttft_ms"] / 1000, prefill, decode


def _exposed_percent(pool: Server, prompt: list[int], tokens: int) -> float:
    """All the time of a cold handoff in which prefill ran no step."""
    ttft, prefill, decode = _hand_off(pool, prompt, tokens)
    return 100 * (decode["tercet_handoff_seconds_sum"] - prefill["tercet_worker_step_seconds_sum"]) / ttft


def _our_rate(pool: Server, prompt: list[int], tokens: int) -> float:
    _, prefill, decode = _hand_off(pool, prompt, tokens)
    if prefill["tercet_worker_step_seconds_count"]:
        raise RowError("prefill computed pages that it should have had cached")
    return handoff_rate(decode)


@contextmanager
def _vllm_pair(run: BenchRun) -> Iterator[Pair]:
    """Stopped between its turns, since its threads poll."""
    with _vllm(run, "kv_producer") as producer, _vllm(run, "kv_consumer") as consumer:
        for server in (producer, consumer):
            server.send(signal.SIGSTOP)
        yield producer, consumer


def _vllm(run: BenchRun, role: str) -> AbstractContextManager[Server]:
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    caching = "--enable-prefix-caching" if role == "kv_producer" else "--no-enable-prefix-caching"
    env = {
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(servers.free_port()),
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
    settings = f"--enforce-eager {caching} --kv-transfer-config {shlex.quote(json.dumps(transfer))}"
    return servers.vllm(run, settings, env=env)


def _vllm_rate(pair: Pair, prompt: list[int], least_bytes: int) -> float:
    producer, consumer = pair
    url = f"{consumer.url}/metrics"
    with _resumed(pair):
        before = totals(url)
        offer = complete(producer, prompt, kv_transfer_params={"do_remote_decode": True})
        complete(consumer, prompt, kv_transfer_params=offer["kv_transfer_params"])
        for _ in range(_METRICS_POLLS):
            grown = totals(url) - before
            if (moved := grown["vllm:nixl_bytes_transferred_sum"]) >= least_bytes:
                return moved / grown["vllm:nixl_xfer_time_seconds_sum"] / 1e9
            time.sleep(0.05)
    raise RowError(f"vLLM moved {moved:,.0f} bytes, not {least_bytes:,}; see {consumer.log}")


@contextmanager
def _resumed(pair: Pair) -> Iterator[None]:
    for server in pair:
        server.send(signal.SIGCONT)
    try:
        yield
    finally:
        for server in pair:
            server.send(signal.SIGSTOP)
