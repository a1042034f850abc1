"""The traffic that a search simulates: a trace or Poisson arrivals, optionally as multi-turn agent jobs."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tercet.common.traces.trace import TraceEntry, TrafficTrace
from tercet.plan.prefix_reuse import Floats, PrefixReuse, PromptSegment, find_reuse


@dataclass(frozen=True)
class AgentJob:
    """The turns of an agent's job, and the tool call between two turns."""

    count: int = 1
    tool_seconds: float = 0.0
    tool_tokens: int = 0


@dataclass(frozen=True)
class SimulatedTraffic:
    """All requests as parallel arrays, in order of arrival from time 0."""

    arrivals: Floats
    prompts: Floats
    outputs: Floats
    reuse: PrefixReuse
    seconds: float
    """How long jobs arrive for."""
    turns: AgentJob

    @property
    def rate(self) -> float:
        return len(self.arrivals) / self.seconds

    @property
    def tokens_per_second(self) -> float:
        """Of output."""
        return float(self.outputs.sum()) / self.seconds

    @property
    def tool_calls_at_once(self) -> float:
        return self.rate * (1 - 1 / self.turns.count) * self.turns.tool_seconds


def poisson_trace(rate: float, prompt: int, output: int, count: int) -> TrafficTrace:
    chance = random.Random(0)
    arrivals = accumulate((chance.expovariate(rate) for _ in range(count - 1)), initial=0.0)
    return TrafficTrace([TraceEntry(arrival, prompt, output) for arrival in arrivals])


def traffic_of(trace: TrafficTrace, rate: float, turns: AgentJob, tpot: float) -> SimulatedTraffic:
    """Jobs arrive at the mean `rate`. A later turn starts after an answer at `tpot` and a tool call."""
    stretch, block_tokens = (trace.rate or rate) / rate, round(trace.block_tokens)
    requests = [
        turn
        for job, entry in enumerate(trace.entries)
        for turn in _turns(job, entry, block_tokens, stretch, turns, tpot)
    ]
    requests.sort(key=lambda it: it[0])
    arrivals, prompts, outputs = np.array([it[:3] for it in requests], np.float64).T
    reuse = find_reuse([it[3] for it in requests])
    return SimulatedTraffic(arrivals, prompts, outputs, reuse, len(trace.entries) / rate, turns)


def _turns(
    job: int, entry: TraceEntry, block_tokens: int, stretch: float, turns: AgentJob, tpot: float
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
