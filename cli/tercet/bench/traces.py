"""Recorded traffic as requests: fitted to a context, at any speed, with its shared prefixes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tercet.bench.prompts import random_tokens
from tercet.bench.request import Request

BLOCK_TOKENS = 512
_PERCENT_THAT_FIT = 99


@dataclass(frozen=True, slots=True)
class Entry:
    arrival: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Names for the prompt's blocks. Prompts that start with the same names share that prefix."""


@dataclass(frozen=True)
class Trace:
    """Entries are in order of arrival, from 0."""

    entries: Sequence[Entry]
    block_tokens: float = BLOCK_TOKENS
    scale: float = 1.0
    """What the recorded lengths have been multiplied by."""
    clipped: int = 0
    """How many entries were then cut to fit the context."""

    @property
    def rate(self) -> float | None:
        """Mean requests a second, or None if they all arrive at once."""
        span = self.entries[-1].arrival
        return (len(self.entries) - 1) / span if span else None

    def fitted(self, context: int, scale: float | None = None) -> "Trace":
        """Multiplies all lengths by `scale`, and cuts the ends off those that still exceed `context`.

        By default it is the largest, up to 1, at which 99% fit, so that a few giants do not shrink the rest.
        """
        if scale is None:
            totals = sorted(entry.prompt_tokens + entry.output_tokens for entry in self.entries)
            scale = min(1.0, context / totals[math.ceil(len(totals) * _PERCENT_THAT_FIT / 100) - 1])
        entries, clipped = [], 0
        for entry in self.entries:
            prompt = max(1, int(entry.prompt_tokens * scale))
            output = max(1, int(entry.output_tokens * scale))
            if prompt + output > context:
                clipped += 1
                output = min(output, max(context // 2, context - prompt))
                prompt = context - output
            entries.append(replace(entry, prompt_tokens=prompt, output_tokens=output))
        return Trace(entries, self.block_tokens * scale, self.scale * scale, clipped)

    def heaviest(self, count: int) -> list[Entry]:
        """Those with the most to compute, the lightest first, less the prefixes that a cache could hold."""
        seen: set[int] = set()
        entries = []
        for entry in self.entries:
            shared = sum(1 for _ in takewhile(seen.__contains__, entry.blocks))
            seen.update(entry.blocks)
            new_tokens = max(1, entry.prompt_tokens - int(shared * self.block_tokens))
            entries.append(Entry(0.0, new_tokens, entry.output_tokens))
        return sorted(entries, key=lambda entry: entry.prompt_tokens)[-count:]

    def requests(self, seed: object, speed: float = 1.0) -> Iterator[Request]:
        """For a given mean rate, `speed` is that rate over `self.rate`."""
        for index, entry in enumerate(self.entries):
            prompt: list[int] = []
            for place, block in enumerate(entry.blocks, 1):
                end = min(int(place * self.block_tokens), entry.prompt_tokens)
                if end > len(prompt):
                    prompt += random_tokens((seed, "block", block), end - len(prompt))
            prompt += random_tokens((seed, index), entry.prompt_tokens - len(prompt))
            yield Request(prompt, entry.output_tokens, entry.arrival / speed)
