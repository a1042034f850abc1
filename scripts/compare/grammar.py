"""What a schema costs each token, and what compiling a large one costs another stream."""

import asyncio
import json
import time
from collections.abc import Iterator
from functools import partial
from statistics import mean, median
from typing import Any

import httpx
import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.probes import longest_gap
from compare.rounds import interleave
from compare.run import BenchRun, RowError

SHORT_PROMPTS = (
    "{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.content[:80] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
"""A chat template that cuts each message short. A schema is in the prompt too, which would hide its cost."""
_TOKENS = 96
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["baker", "pilot", "nurse"]},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "about"],
}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}
_STRINGS = {f"text{size}": {"type": "string", "maxLength": size} for size in range(1, 11)}
_LARGE = {"type": "object", "properties": {f"part{it}": {"properties": _STRINGS} for it in range(500)}}
_ASK = {
    "model": servers.MODEL,
    "messages": [{"role": "user", "content": "Invent twenty people, as JSON."}],
    "max_tokens": _TOKENS,
    "temperature": 0,
}
_FREE = {"ignore_eos": True}


def measure(run: BenchRun) -> Iterator[Measurement]:
    with servers.tercet(run, chatTemplate=SHORT_PROMPTS) as pool:
        for streams in (1, 16):
            sides = {
                name: partial(_tpot, pool, streams, fields)
                for name, fields in {TERCET: _format(_PEOPLE), "no schema": _FREE}.items()
            }
            times = interleave(sides, run.rounds(15))
            work = f"With a schema, {streams} at once: TPOT"
            yield against_best(work, "ms", times, Target(round(1 / 1.1, 2)), lower_is_better=True)
        trials = [uvloop.run(_compile_beside_a_stream(pool)) for _ in range(run.rounds(3))]
    took, gaps = zip(*trials, strict=True)
    yield Measurement("A schema of 5,000 fields: TTFT", "ms", median(took))
    yield Measurement("A schema of 5,000 fields: another stream's longest gap", "ms", median(gaps))


def _format(schema: object) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _client(pool: servers.Server) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=f"{pool.url}/v1/chat", trust_env=False, verify=False, timeout=300)


def _tpot(pool: servers.Server, streams: int, fields: dict[str, Any]) -> float:
    async def ask() -> list[Any]:
        async with _client(pool) as http:
            posts = (http.post("/completions", json=_ASK | fields) for _ in range(streams))
            return [reply.json() for reply in await asyncio.gather(*posts)]

    replies = uvloop.run(ask())
    if any(reply.get("usage", {}).get("completion_tokens") != _TOKENS for reply in replies):
        raise RowError(f"a reply is not {_TOKENS} tokens long: {json.dumps(replies)[:300]}")
    return float(mean(reply["timings"]["tpot_ms"] for reply in replies))


async def _compile_beside_a_stream(pool: servers.Server) -> tuple[float, float]:
    large, arrivals = json.dumps(_ASK | _format(_LARGE) | {"max_tokens": 1}), list[float]()
    endless = _ASK | _FREE | {"max_tokens": 3000, "stream": True}
    async with _client(pool) as http, http.stream("POST", "/completions", json=endless) as stream:
        asking = asyncio.create_task(http.post("/completions", content=large))
        async for _ in stream.aiter_raw():
            arrivals.append(time.monotonic())
            if asking.done():
                break
        reply = (await asking).raise_for_status().json()
    return reply["timings"]["ttft_ms"], 1000 * longest_gap(arrivals)
