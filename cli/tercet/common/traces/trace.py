"""A trace in memory: its requests' times, lengths and shared prefixes, and fitting them to a context."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

BLOCK_TOKENS = 512
"""The block size of Mooncake's own traces."""
_PERCENT_THAT_FIT = 99
_DURATIONS = ((86_400, "days"), (3600, "hours"), (60, "min"))


@dataclass(frozen=True, slots=True)
class TraceEntry:
    """One recorded request. `arrival` is in seconds from the start of the trace."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Names for the prompt's blocks. Prompts that start with the same names share that prefix."""


@dataclass(frozen=True)
class TrafficTrace:
    """Recorded requests in order of arrival, the first at time 0."""

    entries: Sequence[TraceEntry]
    block_tokens: float = BLOCK_TOKENS
    scale: float = 1.0
    """The factor by which the recorded lengths were multiplied."""
    clipped: int = 0
    """How many entries were then cut to fit the context."""
    notes: tuple[str, ...] = ()
    """Sentences that say how the file was read."""
    warnings: tuple[str, ...] = ()
    """Warnings that the file could be read in another way."""

    @property
    def rate(self) -> float | None:
        """Mean requests a second, or None if they all arrive at once."""
        span = self.entries[-1].arrival
        return (len(self.entries) - 1) / span if span else None

    @property
    def shared_share(self) -> float:
        """The share of prompt tokens that a cache without limit would hold."""
        return sum(self._shared_tokens()) / sum(entry.prompt_tokens for entry in self.entries)

    def fitted(self, context: int, scale: float | None = None) -> "TrafficTrace":
        """Multiplies all lengths by `scale`, and truncates the requests that still exceed `context`.

        The default scale is the largest, up to 1, at which 99% fit, so that a few outliers do not shrink the
        rest.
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
        block, scale = self.block_tokens * scale, self.scale * scale
        return replace(self, entries=entries, block_tokens=block, scale=scale, clipped=clipped)

    def heaviest(self, count: int) -> list[TraceEntry]:
        """The `count` requests with the most uncached tokens, shortest first, less their shared prefixes."""
        pairs = zip(self.entries, self._shared_tokens(), strict=True)
        uncached = (TraceEntry(0.0, max(1, it.prompt_tokens - hit), it.output_tokens) for it, hit in pairs)
        return sorted(uncached, key=lambda entry: entry.prompt_tokens)[-count:]

    def _shared_tokens(self) -> Iterator[int]:
        """For each entry, the length of the prefix that an earlier one had too."""
        seen: set[int] = set()
        for entry in self.entries:
            shared = sum(1 for _ in takewhile(seen.__contains__, entry.blocks))
            seen.update(entry.blocks)
            yield min(entry.prompt_tokens, int(shared * self.block_tokens))


def describe_span(requests: int, seconds: float) -> str:
    """Such as "40 requests in 18.5 s, 2.11 a second"."""
    if not seconds:
        return f"{requests:,} requests at one moment" if requests > 1 else "1 request"
    size, unit = next((it for it in _DURATIONS if seconds >= 2 * it[0]), (1, "s"))
    figures = (seconds / size, (requests - 1) / seconds)
    length, rate = (f"{it:,.0f}" if it >= 100 else f"{it:.3g}" for it in figures)
    return f"{requests:,} requests in {length} {unit}, {rate} a second"
