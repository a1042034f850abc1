"""Synthetic workloads. The same seed gives the same prompts, and different seeds share no prefix.

Prompts are made as they are needed, so a long run holds only those in flight.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tercet.bench.prompts import random_tokens, tokens_to_words
from tercet.bench.request import BenchRequest
from tercet.bench.senders import ScriptedTurn
from tercet.bench.settings import BenchSettings
from tercet.common.traces.trace import TrafficTrace


def uniform_requests(
    seed: object, count: int, prompt_tokens: int, output_tokens: int
) -> Iterator[BenchRequest]:
    return (BenchRequest(random_tokens((seed, i), prompt_tokens), output_tokens) for i in range(count))


def trace_requests(trace: TrafficTrace, seed: object, speed: float = 1.0) -> Iterator[BenchRequest]:
    """The trace's requests, with its shared prefixes. For a given mean rate, pass `rate / trace.rate`."""
    for index, entry in enumerate(trace.entries):
        prompt: list[int] = []
        for place, block in enumerate(entry.blocks, 1):
            end = min(int(place * trace.block_tokens), entry.prompt_tokens)
            if end > len(prompt):
                prompt += random_tokens((seed, "block", block), end - len(prompt))
        prompt += random_tokens((seed, index), entry.prompt_tokens - len(prompt))
        yield BenchRequest(prompt, entry.output_tokens, entry.arrival / speed)


def poisson(
    seed: object, requests: Iterable[BenchRequest], count: int, rate: float
) -> Iterator[BenchRequest]:
    """Gives `count` requests the arrivals of a Poisson process, the first at once.

    The gaps are scaled so that their mean is exactly 1 / rate: a short run would be off by tens of percent.
    """
    draw = random.Random(repr(seed))
    times = [0.0, *sorted(draw.random() for _ in range(count - 2)), 1.0][:count]
    return (replace(r, arrival=t * (count - 1) / rate) for t, r in zip(times, requests, strict=False))


def agent_turns(seed: object, settings: BenchSettings, tokens_per_word: float) -> Iterator[ScriptedTurn]:
    """A task, and then tools' results. The first pause is shorter, which staggers the agents."""
    draw = random.Random(repr(seed))
    for turn in range(settings.turns):
        tokens = random_tokens((seed, turn), settings.tool_tokens if turn else settings.prompt_tokens)
        pause = settings.pause * (draw.random() + (0.5 if turn else 0.0))
        yield ScriptedTurn(pause, tokens_to_words(tokens, tokens_per_word), settings.output_tokens)
