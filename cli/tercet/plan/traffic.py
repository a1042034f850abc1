"""The traffic that a search simulates: a trace or Poisson arrivals, optionally as multi-turn agent jobs."""

import math
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from tercet.common.arguments import Arguments, UsageError, parse_seconds
from tercet.common.traces.reader import load_trace
from tercet.common.traces.trace import TraceEntry, TrafficTrace
from tercet.plan import options

Floats = NDArray[np.float64]
PromptSegment = tuple[Hashable, int]
"""The name of a segment of a prompt, and its length in tokens."""

_TRACE_REQUESTS = 20_000
_MIN_POISSON_REQUESTS, _MAX_POISSON_REQUESTS = 5000, 100_000
_LIFETIMES = 5
"""Jobs must keep arriving for this many times the length of one job."""
_SLOWEST_TPOT = 0.05


@dataclass(frozen=True)
class PrefixReuse:
    """The LRU reuse distances of the segments that requests share with earlier ones, as parallel arrays."""

    requests: NDArray[np.int64]
    tokens: Floats
    distances: Floats
    """The distinct tokens used since the segment's last use, including its own."""
    count: int

    def within(self, capacity: float) -> Floats:
        """Each request's cached tokens, in an LRU cache of `capacity` tokens."""
        hits = np.bincount(self.requests, self.tokens * (self.distances <= capacity), self.count)
        return hits.astype(np.float64)


@dataclass(frozen=True)
class JobTurns:
    """The turns of an agent's job, and the tool call between two turns."""

    count: int = 1
    tool_seconds: float = 0.0
    tool_tokens: int = 0


@dataclass(frozen=True)
class Traffic:
    """All requests as parallel arrays, in order of arrival from time 0."""

    arrivals: Floats
    prompts: Floats
    outputs: Floats
    reuse: PrefixReuse
    seconds: float
    """How long jobs arrive for."""
    turns: JobTurns

    @property
    def rate(self) -> float:
        return len(self.arrivals) / self.seconds

    @property
    def tokens_per_second(self) -> float:
        """Output tokens only."""
        return float(self.outputs.sum()) / self.seconds

    @property
    def tool_calls_at_once(self) -> float:
        return self.rate * (1 - 1 / self.turns.count) * self.turns.tool_seconds


def poisson_trace(rate: float, prompt: int, output: int, count: int) -> TrafficTrace:
    chance = random.Random(0)
    arrivals = accumulate((chance.expovariate(rate) for _ in range(count - 1)), initial=0.0)
    return TrafficTrace([TraceEntry(arrival, prompt, output) for arrival in arrivals])


def traffic_of(trace: TrafficTrace, rate: float, turns: JobTurns, tpot: float) -> Traffic:
    """Jobs arrive at the mean `rate`. A later turn starts after an answer at `tpot` and a tool call."""
    stretch, block_tokens = (trace.rate or rate) / rate, round(trace.block_tokens)
    jobs = (_turns(job, entry, block_tokens, stretch, turns, tpot) for job, entry in enumerate(trace.entries))
    requests = sorted(chain.from_iterable(jobs), key=lambda it: it[0])
    arrivals, prompts, outputs = np.array([it[:3] for it in requests], np.float64).T
    reuse = find_reuse([it[3] for it in requests])
    return Traffic(arrivals, prompts, outputs, reuse, len(trace.entries) / rate, turns)


def _turns(
    job: int, entry: TraceEntry, block_tokens: int, stretch: float, turns: JobTurns, tpot: float
) -> Iterator[tuple[float, int, int, Sequence[PromptSegment]]]:
    """An answer counts as new tokens in the next prompt, since its KV is on decode and not on prefill."""
    prompt, output = entry.prompt_tokens, entry.output_tokens
    starts = range(0, prompt, block_tokens)
    blocks = {name: min(block_tokens, prompt - at) for name, at in zip(entry.blocks, starts, strict=False)}
    pieces: list[PromptSegment] = [*blocks.items()]
    for turn in range(turns.count):
        pieces = [*pieces, ((job, turn), prompt - sum(tokens for _, tokens in pieces))]
        yield entry.arrival * stretch + turn * (output * tpot + turns.tool_seconds), prompt, output, pieces
        prompt += output + turns.tool_tokens


def read_traffic(arguments: Arguments, tpot: float, notes: list[str]) -> Traffic:
    """Builds the traffic from the arguments, long enough for the load to reach a steady state."""
    pause = parse_seconds("--tool-time", arguments["tool_time"], may_be_zero=True)
    turns = JobTurns(arguments["turns"], pause, arguments["tool_tokens"])
    rate = None if arguments["rate"] is None else options.number("--rate", arguments["rate"])
    if arguments["trace"]:
        trace = _recorded(arguments, turns, notes)
    elif arguments["time_unit"] or arguments["block_tokens"]:
        raise UsageError("--time-unit and --block-tokens need --trace")
    elif rate:
        trace = _poisson(arguments, rate, turns, tpot)
    else:
        raise UsageError("give --trace FILE, or --rate with --input and --output")
    traffic = traffic_of(trace, rate or trace.rate or 1, turns, tpot)
    needed = _settling_seconds(fmean(it.output_tokens for it in trace.entries), turns, tpot)
    if traffic.seconds < 0.99 * needed:
        notes.append(
            f"this is a burst of {traffic.seconds:,.0f} s, and a steady load takes {needed:,.0f} s to judge; "
            "if it goes on, these layouts are too small"
        )
    return traffic


def _settling_seconds(output: float, turns: JobTurns, tpot: float) -> float:
    writing = turns.count * output * min(tpot, _SLOWEST_TPOT)
    return _LIFETIMES * (writing + (turns.count - 1) * turns.tool_seconds)


def _recorded(arguments: Arguments, turns: JobTurns, notes: list[str]) -> TrafficTrace:
    if arguments["input"] or arguments["output"]:
        raise UsageError("--input and --output cannot go with --trace, which has its own lengths")
    trace = load_trace(arguments, max((arguments["requests"] or _TRACE_REQUESTS) // turns.count, 2))
    notes += [*trace.notes, *trace.warnings]
    if not trace.rate:
        problem = "its requests all arrive at one moment, so it has no rate to plan for"
        raise UsageError(f"{arguments['trace']}: {problem}")
    return trace


def _poisson(arguments: Arguments, rate: float, turns: JobTurns, tpot: float) -> TrafficTrace:
    prompt, output = arguments["input"] or 1024, arguments["output"] or 1024
    needed = math.ceil(rate * _settling_seconds(output, turns, tpot)) * turns.count
    if not arguments["requests"] and needed > _MAX_POISSON_REQUESTS:
        parts = math.ceil(needed / _MAX_POISSON_REQUESTS)
        raise UsageError(
            f"this load takes {needed:,} requests to judge; plan for --rate {rate / parts:.3g} "
            f"and deploy {parts} times that, or give --requests"
        )
    requests = arguments["requests"] or max(needed, _MIN_POISSON_REQUESTS)
    return poisson_trace(rate, prompt, output, max(requests // turns.count, 1))


class _FenwickTree:
    """Prefix sums over the requests, of the tokens that each was the last to use."""

    def __init__(self, count: int) -> None:
        self._tree = [0] * (count + 1)
        self._total = 0

    def add(self, index: int, amount: int) -> None:
        self._total += amount
        index += 1
        while index < len(self._tree):
            self._tree[index] += amount
            index += index & -index

    def since(self, index: int) -> int:
        total = self._total
        while index:
            total -= self._tree[index]
            index &= index - 1
        return total


def find_reuse(prompts: Sequence[Sequence[PromptSegment]]) -> PrefixReuse:
    last: dict[Hashable, tuple[int, int]] = {}
    sums, found = _FenwickTree(len(prompts)), []
    for index, pieces in enumerate(prompts):
        distance, unbroken, taken = 0, True, []
        for user, run in groupby(pieces, lambda piece: last.get(piece[0], (-1, 0))[0]):
            if user < 0:
                unbroken = False
                continue
            shared = [(last[name][1], tokens) for name, tokens in run]
            taken.append((user, sum(held for held, _ in shared)))
            distance = max(distance, sums.since(user))  # A page is of no use without those before it.
            if unbroken:
                found.append((index, sum(map(min, shared)), distance))
        for user, tokens in taken:
            sums.add(user, -tokens)
        last.update((name, (index, tokens)) for name, tokens in pieces)
        sums.add(index, sum(tokens for _, tokens in pieces))
    columns = np.array(found, np.float64).reshape(-1, 3).T
    return PrefixReuse(columns[0].astype(np.int64), columns[1], columns[2], len(prompts))
