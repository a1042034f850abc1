"""Infers what a trace does not state: the unit of its timestamps, and the size of its blocks.

Units are 1,000 times apart and real request rates vary less than that, so the rate usually identifies the
unit. If another reading is plausible, the result has a warning that names it and the option to choose it.
"""

from collections.abc import Sequence
from math import log
from typing import NamedTuple

from tercet.common.traces.rows import TraceRow
from tercet.common.traces.trace import BLOCK_TOKENS, describe_span

UNITS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

_LOW_RATE, _TYPICAL_RATE, _HIGH_RATE = 0.005, 1.5, 50
"""Requests a second. Nearly all recorded traffic lies between the first and the last."""
_HIGHEST_BRIEF_RATE, _BRIEF_SECONDS = 200, 60
_WEEK_SECONDS, _YEAR_SECONDS = 7 * 86_400, 366 * 86_400
_FEWEST_SPARSE_REQUESTS = 10
_SAMPLED_REQUESTS = 1000
_SHARE_THAT_FIT = 0.9
_SIZES_TRIED = 256


class InferredTimeUnit(NamedTuple):
    """The unit in which a trace's timestamps are read, with a warning if another is plausible."""

    unit: str
    since_1970: bool = False
    warning: str = ""


class InferredBlockSize(NamedTuple):
    """The tokens that each of a trace's `hash_ids` stands for, with a warning if that is uncertain."""

    tokens: int
    warning: str = ""


def unit_since_1970(times: Sequence[float]) -> str | None:
    """The unit in which all of these are dates since 2001, if there is one."""
    first, last = min(times), max(times)
    return next((u for u, n in UNITS_A_SECOND.items() if 10**9 * n <= first and last < 10**10 * n), None)


def infer_time_unit(times: Sequence[float], published: str, *, conforms: bool) -> InferredTimeUnit:
    """`published` is the format's own unit. `conforms` says that the file follows the format otherwise."""
    since_1970, span = unit_since_1970(times), max(times) - min(times)
    expected = since_1970 or published
    if not span:
        return InferredTimeUnit(expected, bool(since_1970))
    seconds = {unit: span / count for unit, count in UNITS_A_SECOND.items()}
    rates = {unit: (len(times) - 1) * count / span for unit, count in UNITS_A_SECOND.items()}
    likeliest = min(rates, key=lambda unit: abs(log(rates[unit]) - log(_TYPICAL_RATE)))
    rate, unit = rates[expected], expected
    if since_1970 or published == "s":  # Only Mooncake's keys are known to be reused with other units.
        alternatives = [likeliest] * (rate < _LOW_RATE)
    else:
        too_dense = rate > _HIGH_RATE and (
            not conforms or (rate > _HIGHEST_BRIEF_RATE and seconds[expected] < _BRIEF_SECONDS)
        )
        if too_dense or (rate < _LOW_RATE and len(times) >= _FEWEST_SPARSE_REQUESTS):
            unit = likeliest
        plausible = (u for u in rates if _LOW_RATE <= rates[u] <= _HIGH_RATE and seconds[u] < _WEEK_SECONDS)
        alternatives = [likeliest, *plausible, expected]
        # A trace that departs from the format is usually in seconds, above all if it has fractions.
        lowest = 0 if any(time % 1 for time in times) else _LOW_RATE
        if not conforms and seconds["s"] < _YEAR_SECONDS and lowest <= rates["s"] <= _HIGH_RATE:
            alternatives.append("s")
    alternatives = [it for it in dict.fromkeys(alternatives) if it != unit]
    if not alternatives:
        return InferredTimeUnit(unit, bool(since_1970))
    choices = [unit, *alternatives]
    this, *others = (f"{UNIT_NAMES[it]} ({describe_span(len(times), seconds[it])})" for it in choices)
    warning = (
        f"the timestamps are read as {this}, but could be {' or '.join(others)}; "
        f"say which with --time-unit {' or '.join(choices)}"
    )
    return InferredTimeUnit(unit, bool(since_1970), warning)


def infer_block_tokens(rows: Sequence[TraceRow]) -> InferredBlockSize:
    """The size that explains how many ids the prompts have. Raises ValueError if none can.

    Some traces name a prompt's last, partial block and some do not, so both ways of rounding are tried.
    """
    named = [(row.prompt_tokens, len(row.blocks)) for row in rows if row.blocks]
    if not (sample := named[:: len(named) // _SAMPLED_REQUESTS + 1]):
        return InferredBlockSize(BLOCK_TOKENS)
    tokens, ids = max(sample, key=lambda it: it[1])
    least = tokens // (ids + 1) + 1
    # Of sizes that fit equally well, the first is taken.
    sizes = [BLOCK_TOKENS, *(2**power for power in range(17)), max(1, tokens // ids)]
    sizes += range(least, min(tokens // max(ids - 1, 1) + 1, least + _SIZES_TRIED))
    fits = {
        size: max(sum((length + up) // size == count for length, count in sample) for up in (0, size - 1))
        for size in sizes
    }
    best = max(fits, key=fits.__getitem__)
    if fits[best] >= _SHARE_THAT_FIT * len(sample):
        return InferredBlockSize(best)
    problem = "no block size explains how many hash_ids the prompts have"
    if all((count - 1) * BLOCK_TOKENS < length for length, count in sample):  # They may name only prefixes.
        warning = f"{problem}, so each is read as {BLOCK_TOKENS} tokens; give the size with --block-tokens"
        return InferredBlockSize(BLOCK_TOKENS, warning)
    raise ValueError(f"{problem}; give the tokens that each stands for with --block-tokens")
