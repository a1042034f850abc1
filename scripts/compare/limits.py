"""What large input costs a gateway: at ten times the usual size, and far past each limit."""

import asyncio
import gzip
import json
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import psutil
import uvloop

from compare import servers
from compare.grammar import SHORT_PROMPTS
from compare.measurement import TERCET, Measurement, against_best
from compare.probes import longest_gap, peak_bytes
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from tercet.bench.request import RequestRecord
from tercet.bench.senders import run_concurrent
from tercet.bench.workloads import uniform_requests
from tercet_core.resources.documents import read_documents
from tercet_gateway.http.common.body import MAX_BODY_BYTES, MAX_BRACKETS, MAX_COLONS, MAX_COMMAS

Json = dict[str, Any]

_CONTEXT = 131_072
_CHAT, _COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"
_WORDS = "Some ordinary words, as people write them. "
_HI = {"role": "user", "content": "Hi"}
_fresh = count()


def _schema(fields: int) -> Json:
    """Never the same twice, since small ones are remembered."""
    return {"type": "object", "properties": {f"f{next(_fresh)}": {"type": "string"} for _ in range(fields)}}


_USUAL: dict[str, tuple[int, str, Callable[[int], Json]]] = {
    "sentences": (1000, _COUNT, lambda n: {"messages": [_HI | {"content": _WORDS * n}]}),
    "messages": (
        200,
        _COUNT,
        lambda n: {"messages": [_HI, {"role": "assistant", "content": "Hi"}] * (n // 2)},
    ),
    "tools": (
        30,
        _COUNT,
        lambda n: {"tools": [{"name": f"t{i}", "input_schema": _schema(5)} for i in range(n)]},
    ),
    "stops": (3, _CHAT, lambda n: {"stop": [f"stop {i}" for i in range(n)]}),
    "choices": (4, _CHAT, lambda n: {"n": n}),
}


def _response_schema(fields: int) -> Json:
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _schema(fields)}}
    }


def _body(**fields: object) -> bytes:
    return json.dumps({"model": servers.MODEL, "messages": [_HI], **fields}, separators=(",", ":")).encode()


_PAST: dict[str, Callable[[], bytes]] = {
    "a body of 64 MiB": lambda: b" " * 4 * MAX_BODY_BYTES,
    "1 GiB in gzip": lambda: gzip.compress(b" " * (1 << 30)),
    "5 million arrays": lambda: _body(messages=[[]] * 5_000_000),
    "a million levels": lambda: b"[" * 1_000_000,
    "as many messages as are parsed": lambda: _body(messages=[{"role": "user"}] * (MAX_BRACKETS - 10)),
    "as many fields as are parsed": lambda: _body(**{f"{n:x}": 0 for n in range(MAX_COLONS - 10)}),
    "as many strings as are parsed": lambda: _body(stop=[f"{n:x}" for n in range(MAX_COMMAS - 10)]),
    "a prompt of 8 MiB": lambda: _body(messages=[_HI | {"content": _WORDS * 190_000}]),
}


def measure(run: BenchRun) -> Iterator[Measurement]:
    """With the model's context declared as long as a large model's."""
    with run.state_folder() as folder:
        model = _with_long_context(run.folder, folder / "model")
        spec = {"prefill": {"replicas": 0}, "decode": {"threads": 1}}
        with servers.tercet(run, spec, source=str(model), maxContext=_CONTEXT) as pool:
            with httpx.Client(base_url=pool.url, trust_env=False, timeout=300) as http:
                for name, (usual, path, fields) in _USUAL.items():
                    yield _growth(run, name, usual, partial(_answer_ms, http, path, fields))
            for name, make in _PAST.items():
                waited, gap, grown = uvloop.run(_refusal(pool, make()))
                yield Measurement(f"Refusing {name}", "ms", waited)
                yield Measurement(f"Refusing {name}: a stream's longest gap", "ms", gap)
                yield Measurement(f"Refusing {name}: the gateway's peak grows by", "MB", grown)
        with (
            servers.tercet(
                run, spec, source=str(model), maxContext=_CONTEXT, chatTemplate=SHORT_PROMPTS
            ) as pool,
            httpx.Client(base_url=pool.url, trust_env=False, timeout=300) as http,
        ):
            yield _growth(run, "fields in a schema", 200, partial(_answer_ms, http, _CHAT, _response_schema))
    yield _growth(run, "lines of YAML", 200, _manifest_ms)


def _with_long_context(source: Path, target: Path) -> Path:
    shutil.copytree(source, target)
    config = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": _CONTEXT}
    (target / "config.json").write_text(json.dumps(config))
    return target


def _growth(run: BenchRun, name: str, usual: int, cost: Callable[[int], float]) -> Measurement:
    sides = {TERCET: partial(cost, 10 * usual), f"{usual:,} {name}": partial(cost, usual)}
    return against_best(f"{10 * usual:,} {name}", "ms", interleave(sides, run.rounds(7)))


def _answer_ms(http: httpx.Client, path: str, fields: Callable[[int], Json], size: int) -> float:
    body = _body(**fields(size), **({"max_tokens": 1} if path == _CHAT else {}))
    reply = http.post(path, content=body)
    if not reply.is_success:
        raise RowError(reply.text)
    return 1000 * reply.elapsed.total_seconds()


def _manifest_ms(lines: int) -> float:
    text, began = "".join(f"- {{name: tenant-{n}}}\n" for n in range(lines)), time.perf_counter()
    read_documents(text.encode())[0].value()
    return 1000 * (time.perf_counter() - began)


async def _refusal(pool: servers.Server, body: bytes) -> tuple[float, float, float]:
    gateway = next(it for it in pool.processes() if "gateway" in it.cmdline())
    records: list[RequestRecord] = []
    headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
    async with pool.client() as client:
        streaming = asyncio.create_task(run_concurrent(client, uniform_requests("by", 1, 8, 300), 1, records))
        while not (streaming.done() or (records and len(records[0].chunks) > 10)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        _reset_peak(gateway)
        before = peak_bytes(gateway)
        post = partial(
            httpx.post, pool.url + _CHAT, content=body, headers=headers, trust_env=False, timeout=300
        )
        reply = await asyncio.to_thread(post)
        (record,) = await streaming
    if not reply.is_client_error or not record.ok:
        raise RowError(f"{reply.status_code} {reply.text[:200]} {record.error}")
    gap = longest_gap(record.chunks)
    return 1000 * reply.elapsed.total_seconds(), 1000 * gap, (peak_bytes(gateway) - before) / 1e6


def _reset_peak(process: psutil.Process) -> None:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
