"""Every size and index of a step is checked before it runs. On a GPU, one bad index would end the process."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampling


class StepLimits(NamedTuple):
    """The bounds that a step's sizes and indices must keep."""

    context: int
    vocabulary: int
    pages: int
    step_tokens: int
    step_samples: int


def check_step(rows: Sequence[Row], limits: StepLimits) -> None:
    try:
        for row in rows:
            _check_row(row, limits)
    except OverflowError as error:
        raise ValueError(f"a row holds a number that is out of range: {error}") from None
    if sum(row.end - row.start for row in rows) > limits.step_tokens:
        raise ValueError(f"a step has over {limits.step_tokens} tokens")
    if sum(row.samples for row in rows) > limits.step_samples:
        raise ValueError(f"a step has over {limits.step_samples} samples")


def is_penalised(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


def _check_row(row: Row, limits: StepLimits) -> None:
    start, end, samples, _ = array("i", (row.start, row.end, row.samples, row.prompt_length))
    if not 0 <= start < end:
        raise ValueError(f"a row runs from position {start} to {end}")
    if end > limits.context:
        raise ValueError(f"a row ends at {end}, past the context of {limits.context}")
    if not 0 <= samples <= end - start:
        raise ValueError(f"a row of {end - start} tokens has {samples} samples")
    first = 0 if samples and is_penalised(row.sampling) else start
    _check_indices(row.tokens[first:end], end - first, limits.vocabulary, "token")
    pages = math.ceil(end / PAGE_TOKENS)
    _check_indices(row.pages[:pages], pages, limits.pages, "page")
    _check_sampling(row.sampling)
    _check_indices(row.sampling.logit_bias, 0, limits.vocabulary, "logit_bias token")
    if row.masks and len(row.masks) != samples:
        raise ValueError(f"a row has {len(row.masks)} masks for {samples} samples")
    for mask in row.masks:
        if mask is not None:
            _check_mask(mask, limits.vocabulary)


def _check_indices(given: Iterable[int], count: int, limit: int, what: str) -> None:
    indices = array("i", given)
    if len(indices) < count:
        raise ValueError(f"a row has too few {what}s: {len(indices)} of {count}")
    for index in (min(indices), max(indices)) if indices else ():
        if not 0 <= index < limit:
            raise ValueError(f"{what} {index} is not between 0 and {limit - 1}")


def _check_sampling(sampling: Sampling) -> None:
    for holds, message in (
        (0 <= sampling.temperature < math.inf, "temperature must be a number from 0 up"),
        (0 <= sampling.top_p <= 1, "top_p must be between 0 and 1"),
        (0 <= sampling.min_p <= 1, "min_p must be between 0 and 1"),
        (sampling.top_k >= 0, "top_k must not be negative"),
        (math.isfinite(sampling.presence_penalty), "presence_penalty must be a number"),
        (math.isfinite(sampling.frequency_penalty), "frequency_penalty must be a number"),
        (0 < sampling.repetition_penalty < math.inf, "repetition_penalty must be above 0"),
        ((sampling.top_logprobs or 0) >= 0, "top_logprobs must not be negative"),
    ):
        if not holds:
            raise ValueError(message)


def _check_mask(mask: bytes, vocabulary: int) -> None:
    if len(mask) < (size := math.ceil(vocabulary / 8)):
        raise ValueError(f"a mask has {len(mask)} bytes, but needs {size}")
    if not int.from_bytes(mask, "little") & ((1 << vocabulary) - 1):
        raise ValueError("a mask allows no token")
