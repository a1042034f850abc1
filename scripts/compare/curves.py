"""The chart: tokens/s in all against tokens/s for each user as streams are added, a curve per server."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

from compare import peer_settings
from compare.load import ServerSet
from compare.measurement import Measurement
from compare.rounds import interleave
from compare.run import BenchRun
from compare.servers import TOGETHER
from compare.serving import OUTPUT_TOKENS, PROMPT_TOKENS
from tercet.bench.report import draw_chart
from tercet.bench.request import RequestRecord
from tercet.bench.summary import BenchSummary, summarize, wall_time
from tercet.bench.workloads import uniform_requests
from tercet.common.charts import check_chart

STREAMS = (1, 2, 4, 8, 16, 32)
SLO_STREAMS = 8
"""`slo.tpot` is what `profile: throughput` gives this many, so that the cap shows on any machine."""
_THROUGHPUT = "Tercet, profile: throughput"
_LLAMA = "llama.cpp"
_UNREPEATING = {"temperature": 1}
"""A greedy answer to a random prompt repeats itself, which would flatter speculation."""


def measure(run: BenchRun) -> Iterator[Measurement]:
    check_chart(path := run.out / f"{run.model}.svg")
    curves: dict[str, dict[int, BenchSummary]] = defaultdict(dict)
    with ServerSet(run) as group:
        group.add_tercet(name=_THROUGHPUT)
        group.warm_up()
        milliseconds = round(1000 / _speed(summarize(_batch(group, _THROUGHPUT, SLO_STREAMS))))
        speed = f"Tercet, profile: speed, slo.tpot: {milliseconds}ms"
        group.add_tercet({**TOGETHER, "profile": "speed", "slo": {"tpot": f"{milliseconds}ms"}}, name=speed)
        group.add_vllm()
        group.warm_up()
        for streams in STREAMS[::3] if run.quick else STREAMS:
            others = [name for name in group.names if not name.startswith(_LLAMA)]
            sides = {name: partial(_batch, group, name, streams, name == speed) for name in others}
            # llama-server is fastest with just as many slots as streams.
            for name in group.add_llama(peer_settings.llama_streams(streams)[:1]):
                group.uniform(name, streams, 2, 3)
                sides[f"{_LLAMA}, a slot for each stream"] = partial(_batch, group, name, streams)
            for name, rounds in interleave(sides, run.rounds(2), warm_up=False).items():
                records = [record for records in rounds for record in records]
                curves[name][streams] = summarize(records, seconds=sum(map(wall_time, rounds)))
    lines = {name: [(str(n), it) for n, it in curve.items()] for name, curve in curves.items()}
    title = f"{run.model} on two cores, {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out"
    draw_chart(path, lines, title, "streams")
    points = {name: {n: asdict(it) for n, it in curve.items()} for name, curve in curves.items()}
    for name in (_THROUGHPUT, speed):
        streams, last = list(curves[name].items())[-1]
        work = f"{streams} streams, {name.removeprefix('Tercet, ')}"
        details = {"chart": path.name, "points": points, **group.details()} if name == _THROUGHPUT else {}
        yield Measurement(work, "tokens/s", last.tokens_per_second, details=details)
        yield Measurement(work, "tokens/s a user", _speed(last))


def _batch(group: ServerSet, name: str, streams: int, sampled: bool = False) -> list[RequestRecord]:
    requests = uniform_requests(group.seed(name), streams, PROMPT_TOKENS, OUTPUT_TOKENS)
    return group.send(name, (replace(it, sampling=_UNREPEATING if sampled else {}) for it in requests))


def _speed(summary: BenchSummary) -> float:
    assert summary.tokens_per_second_per_user
    return summary.tokens_per_second_per_user
