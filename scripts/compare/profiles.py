"""`profile: speed` against `throughput`: what speculation gains and costs, and TPOT under overload."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from compare import probes
from compare.load import ServerSet
from compare.measurement import Measurement, Target, against_best, at_most
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from compare.servers import TOGETHER
from tercet.bench.client import BenchClient
from tercet.bench.request import BenchChat, BenchRequest, RequestRecord
from tercet.bench.senders import run_concurrent
from tercet.bench.summary import wall_time
from tercet.bench.workloads import uniform_requests

SPEED, THROUGHPUT = "Tercet, profile: speed", "Tercet, profile: throughput"

_STOCK = """class Stock:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough {name} in stock")
        self.items[name] -= count

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "\\n".join(lines)
"""
_CONFIG = """def read_settings(path):
    result = {}
    with open(path) as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            if "=" not in line:
                raise ValueError(f"line {number} has no equals sign")
            key, value = line.split("=", 1)
            result[key.strip()] = value.strip()
    return result
"""
_RETRY = """async function fetchWithRetry(url, options) {
  let lastError = null;
  for (let attempt = 0; attempt < 3; attempt++) {
    try {
      const response = await fetch(url, options);
      if (response.ok) {
        return await response.json();
      }
      lastError = new Error("status " + response.status);
    } catch (error) {
      lastError = error;
    }
    await sleep(100 * 2 ** attempt);
  }
  throw lastError;
}
"""
EDITS = [
    f"```{language}\n{code}```\n\nRewrite the code above, but {change}. Reply with the complete code only."
    for language, code, change in [
        ("python", _STOCK, "rename the class Stock to Inventory"),
        ("python", _CONFIG, "rename the variable result to settings"),
        ("javascript", _RETRY, "make 5 attempts instead of 3"),
    ]
]
QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a short story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
    "Explain what a hash table is to a beginner.",
]
_SAMPLED = {"temperature": 0.8, "top_p": 0.95}
_USERS = 48


def measure(run: BenchRun) -> Iterator[Measurement]:
    with ServerSet(run) as group:
        _start_profiles(group, "1m")
        yield from _editing(run, group)
        yield from _elsewhere(run, group)
        alone = median(group.uniform(THROUGHPUT, 1, 8, 16)[0].tpot or 0 for _ in range(3))
    milliseconds = round(3000 * alone)
    with ServerSet(run) as group:
        _start_profiles(group, f"{milliseconds}ms")
        yield from _overload(run, group, milliseconds)


def _start_profiles(group: ServerSet, tpot: str) -> None:
    for name in (SPEED, THROUGHPUT):
        group.add_tercet({**TOGETHER, "profile": name.split()[-1], "slo": {"tpot": tpot}}, name=name)
    group.warm_up()


def _editing(run: BenchRun, group: ServerSet) -> Iterator[Measurement]:
    """The model adds remarks to its code, unless it is stopped. Rates leave out each first token."""
    for work, stop in [("the code alone", ["\n```\n"]), ("with the model's remarks", [])]:
        requests = [
            BenchRequest(BenchChat((it,)), 256, sampling={"ignore_eos": False, "stop": stop}) for it in EDITS
        ]
        rounds, drafts = _compare(group, [requests] * run.rounds(3))
        yield against_best(f"Code editing, {work}", "tokens/s", rounds, Target(2), ours=SPEED, details=drafts)


def _elsewhere(run: BenchRun, group: ServerSet) -> Iterator[Measurement]:
    def chat(number: int, count: int, tokens: int, sampled: bool) -> list[BenchRequest]:
        return [
            BenchRequest(
                BenchChat((QUESTIONS[at % len(QUESTIONS)],)),
                tokens,
                sampling=_SAMPLED | {"seed": at} if sampled else {},
            )
            for at in range(number * count, (number + 1) * count)
        ]

    workloads: dict[str, tuple[Callable[[int], list[BenchRequest]], int]] = {
        "Chat, 1 stream": (partial(chat, count=1, tokens=48, sampled=False), 1),
        "Sampled chat, 1 stream": (partial(chat, count=1, tokens=48, sampled=True), 1),
        "Sampled chat, 16 streams": (partial(chat, count=16, tokens=24, sampled=True), 16),
        "Misleading repeats, 1 stream": (partial(_misleading, depth=128), 1),
        "Misleading repeats at depth 2,048": (partial(_misleading, depth=128 if run.quick else 2048), 1),
    }
    for work, (requests, streams) in workloads.items():
        rounds, drafts = _compare(group, [*map(requests, range(run.rounds(12)))], streams)
        yield against_best(work, "tokens/s", rounds, Target(0.97), ours=SPEED, details=drafts)


def _misleading(number: int, depth: int) -> list[BenchRequest]:
    """Prompt and answer are draws from three tokens, so there is always a match and it says nothing."""
    tokens = (1000, 2000, 3000)
    sampling = {"temperature": 2, "seed": number, "logit_bias": dict.fromkeys(map(str, tokens), 100)}
    return [BenchRequest(random.Random(0).choices(tokens, k=depth + 1), 48, sampling=sampling)]


def _compare(
    group: ServerSet, rounds: Sequence[Sequence[BenchRequest]], streams: int = 1
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each side's rates for the same requests, and what was drafted. The answers must be equal."""
    answers: dict[str, list[tuple[str, int]]] = {name: [] for name in group.names}
    turns: Counter[str] = Counter()

    def turn(name: str) -> float:
        batch = rounds[turns[name]]
        turns[name] += 1
        records = _send(group, name, batch, streams)
        answers[name] += [(record.text, record.output_tokens) for record in records]
        if streams > 1:
            return sum(record.output_tokens for record in records) / wall_time(records)
        later = [record.output_tokens - 1 for record in records]
        return sum(later) / sum(count * (it.tpot or 0) for count, it in zip(later, records, strict=True))

    metrics = probes.metrics_url(group.server(SPEED), "decode")
    before = _drafts(metrics)
    rates = interleave({name: partial(turn, name) for name in group.names}, len(rounds), warm_up=False)
    if answers[SPEED] != answers[THROUGHPUT]:
        raise RowError("the two profiles gave different answers")
    drafts = {kind: count - before[kind] for kind, count in _drafts(metrics).items()}
    return rates, {"tokens": sum(count for _, count in answers[SPEED]), **drafts}


def _drafts(url: str) -> dict[str, float]:
    name = "tercet_worker_draft_tokens_total"
    return {kind: probes.totals(url, kind=kind)[name] for kind in ("drafted", "accepted")}


def _overload(run: BenchRun, group: ServerSet, target_ms: int) -> Iterator[Measurement]:
    """The target is three times a lone stream's TPOT. Sampling keeps answers from repeating."""
    users = 12 if run.quick else _USERS
    for name in group.names:
        requests = [replace(it, sampling={"temperature": 1}) for it in uniform_requests(0, users, 16, 48)]
        records = _send(group, name, requests, users)
        tpots = sorted(1000 * (record.tpot or 0) for record in records)
        details = {
            "within_target": sum(tpot <= target_ms for tpot in tpots) / users,
            "median_tpot_ms": median(tpots),
            "tokens_per_second": sum(record.output_tokens for record in records) / wall_time(records),
            "longest_ttft_seconds": max(record.ttft or 0 for record in records),
        }
        work = f"{users} requests at once, slo.tpot {target_ms} ms{name.removeprefix('Tercet')}: p90 TPOT"
        target = at_most(target_ms) if name == SPEED else None
        yield Measurement(work, "ms", tpots[users * 9 // 10], target, details=details)


def _send(group: ServerSet, name: str, requests: Sequence[BenchRequest], streams: int) -> list[RequestRecord]:
    async def load(client: BenchClient) -> list[RequestRecord]:
        client.server = replace(client.server, chat=isinstance(requests[0].prompt, BenchChat))
        return await run_concurrent(client, requests, streams)

    records = group.turn(name, load)
    probes.require_success(records)
    return records
