"""The warm and cold tiers: restoring against recomputing, and a context larger than the hot tier."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best, at_most
from compare.probes import complete, drop_page_cache, longest_gap, peak_bytes, role_of
from compare.run import BenchRun, RowError
from tercet.bench.prompts import random_tokens
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.senders import run_arrivals

_TOKENS, _QUICK_TOKENS = 4096, 256
_ANSWER = {"max_tokens": 16, "ignore_eos": True}
_SPARE_TOKENS = 512
_TARGETS = {"warm": 20, "cold": 10}


def restore(run: BenchRun) -> Iterator[Measurement]:
    """Each prompt evicts the one before, so a restore must also offload a full hot tier."""
    tokens = _QUICK_TOKENS if run.quick else _TOKENS
    for tier, target in _TARGETS.items():
        with _pool(run, tokens + tokens // 8, {tier: 8 * tokens}) as (pool, folder):
            rounds: dict[str, list[float]] = {TERCET: [], "recomputing": []}
            for number in range(run.rounds(3)):
                prompt, other = (random_tokens((tier, number, it), tokens + 1) for it in range(2))
                first = complete(pool, prompt, **_ANSWER)
                complete(pool, other)
                drop_page_cache(folder)
                again = complete(pool, prompt, **_ANSWER)
                cached = again["usage"]["prompt_tokens_details"]["cached_tokens"]
                if cached != tokens or again["choices"] != first["choices"]:
                    raise RowError(f"{cached} tokens came from the {tier} tier, or they gave another answer")
                rounds[TERCET].append(again["timings"]["ttft_ms"])
                rounds["recomputing"].append(first["timings"]["ttft_ms"])
            work = f"Restoring {tokens:,} tokens from {tier}"
            yield against_best(f"{work}: TTFT", "ms", rounds, Target(target), lower_is_better=True)
            drop_page_cache(folder)
            yield Measurement(f"{work}: another stream's longest gap", "ms", _longest_gap(pool, other))


def overflow(run: BenchRun) -> Iterator[Measurement]:
    tokens = _QUICK_TOKENS * 2 if run.quick else _TOKENS
    prompt, size = random_tokens("overflow", tokens - 32), run.size
    ask = {"max_tokens": 32, "ignore_eos": True, "service_tier": "flex"}
    with _pool(run, tokens, {}) as (pool, _):
        roomy = complete(pool, prompt, **ask)
    for tier in _TARGETS:
        with _pool(run, tokens // 4, {tier: 2 * tokens}) as (pool, _):
            reply = complete(pool, prompt, **ask)
            (peak,) = (peak_bytes(it) for it in pool.processes() if role_of(it) == "decode")
        if reply["choices"] != roomy["choices"]:
            raise RowError(f"a context in the {tier} tier gave another answer")
        work = f"{tokens:,} tokens, 4 times the hot tier, in {tier}"
        for part, count, timing in (("decode", 1, "tpot_ms"), ("prefill", len(prompt), "ttft_ms")):
            rates = [[1000 * count / it["timings"][timing]] for it in (reply, roomy)]
            yield against_best(
                f"{work}: {part}", "tokens/s", dict(zip((TERCET, "all hot"), rates, strict=True))
            )
        held = (tokens // 4 + (tokens if tier == "warm" else 0)) * size.kv_bytes_per_token
        extra = (peak - size.weight_bytes - held) / 1e6
        yield Measurement(f"{work}: peak memory less weights and KV", "MB", extra, at_most(150))


@contextmanager
def _pool(
    run: BenchRun, hot_tokens: int, lower_tokens: dict[str, int]
) -> Iterator[tuple[servers.Server, Path]]:
    token_bytes = run.size.kv_bytes_per_token
    sizes = {"hot": hot_tokens, **lower_tokens}
    cache = {tier: {"size": str(tokens * token_bytes)} for tier, tokens in sizes.items()}
    spec: dict[str, Any] = {**servers.TOGETHER, "decode": {"threads": 2, "kvCache": cache}}
    context = _TOKENS + _SPARE_TOKENS
    with (
        run.state_folder() as folder,
        servers.tercet(run, spec, state_dir=folder, maxContext=context) as pool,
    ):
        yield pool, folder


def _longest_gap(pool: servers.Server, stored: list[int]) -> float:
    async def both() -> list[RequestRecord]:
        requests = [
            BenchRequest(random_tokens("stream", 8), len(stored) // 10),
            BenchRequest(stored, 1, arrival=0.05),
        ]
        async with pool.client() as sender:
            return await run_arrivals(sender, requests)

    stream, restored = uvloop.run(both())
    if not (stream.ok and restored.cached_tokens == len(stored) - 1):
        raise RowError(f"a restore beside a stream failed: {stream.error or restored.error}")
    return 1000 * longest_gap(stream.chunks)
