"""From logits to tokens, for a whole step at once, on the device that holds them.

The draw is that of `fused`: it walks the tokens that pass the filters in order of id, with a random number
that is a hash of the seed, the choice and the position. Only tokens and reported logprobs reach the host.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet_workers.backends.base import Row, Sampled, Sampling
from tercet_workers.backends.torch.batch import upload
from tercet_workers.backends.torch.checks import is_penalised

_F32 = torch.finfo(torch.float32)


class _SampleRequest(NamedTuple):
    """What is needed to sample one token of a row."""

    row: Row
    sampling: Sampling
    position: int
    """The position of the new token."""
    mask: bytes | None


def sample(logits: Tensor, rows: Sequence[Row]) -> list[Sampled]:
    """`logits` has a line for each of the rows' samples, in order."""
    samples = [
        _SampleRequest(row, row.sampling, position, row.masks[index] if row.masks else None)
        for row in rows
        for index, position in enumerate(range(row.end - row.samples + 1, row.end + 1))
    ]
    scores = logits.clone()
    _add_bias(scores, samples)
    _penalise(scores, samples)
    scores.nan_to_num_(nan=_F32.min)  # All are now finite, so any allowed token beats a masked one.
    _mask(scores, samples)
    tokens = scores.argmax(dim=1)
    if drawn := [line for line, each in enumerate(samples) if each.sampling.temperature]:
        lines = upload(np.array(drawn), logits.device)
        tokens[lines] = _draw(scores[lines], tokens[lines], [samples[line] for line in drawn])
    return _report(logits, tokens, [each.sampling.top_logprobs for each in samples])


def _add_bias(scores: Tensor, samples: Sequence[_SampleRequest]) -> None:
    entries = [(line, *bias) for line, it in enumerate(samples) for bias in it.sampling.logit_bias.items()]
    if entries:
        lines, tokens, biases = upload(np.array(entries, np.float64), scores.device).T
        scores[lines.long(), tokens.long()] += biases.float()


def _penalise(scores: Tensor, samples: Sequence[_SampleRequest]) -> None:
    entries = []
    for line, (row, sampling, position, _) in enumerate(samples):
        if is_penalised(sampling):
            seen, which = np.unique(row.tokens[:position], return_inverse=True)
            outputs = np.bincount(which[max(row.prompt_length, 0) :], minlength=len(seen))
            cost = (outputs > 0) * sampling.presence_penalty + outputs * sampling.frequency_penalty
            entries.append(np.stack(np.broadcast_arrays(line, seen, sampling.repetition_penalty, cost)))
    if entries:
        lines, tokens, factors, costs = upload(np.hstack(entries).astype(np.float64), scores.device)
        at = lines.long(), tokens.long()
        old = scores[at].double()
        scores[at] = (torch.where(old > 0, old / factors, old * factors) - costs).float()


def _mask(scores: Tensor, samples: Sequence[_SampleRequest]) -> None:
    if all(each.mask is None for each in samples):
        return
    vocabulary = scores.shape[1]
    masks = np.full((len(samples), math.ceil(vocabulary / 8)), 0xFF, np.uint8)
    for line, each in zip(masks, samples, strict=True):
        if each.mask is not None:
            line[:] = np.frombuffer(each.mask, np.uint8, len(line))
    shifts = torch.arange(8, dtype=torch.uint8, device=scores.device)
    allowed = (upload(masks, scores.device)[:, :, None] >> shifts & 1).flatten(1)[:, :vocabulary]
    scores.masked_fill_(allowed == 0, -math.inf)


def _draw(scores: Tensor, best: Tensor, samples: Sequence[_SampleRequest]) -> Tensor:
    vocabulary, best = scores.shape[1], best[:, None]
    settings = [
        (
            min(max(1 / sampling.temperature, 1e-30), _F32.max),
            min(sampling.top_k or vocabulary, vocabulary),
            sampling.top_p,
            max(sampling.min_p, _F32.tiny),
            _uniform(sampling.seed, sampling.choice, position),
        )
        for _, sampling, position, _ in samples
    ]
    scale, top_k, top_p, floor, random = upload(np.array(settings, np.float64), scores.device).T[:, :, None]
    weights = ((scores - scores.gather(1, best)) * scale.float()).exp_()
    if any(each.sampling.top_k or each.sampling.top_p < 1 for each in samples):
        order = scores.argsort(dim=1, descending=True, stable=True)
        rank = torch.arange(vocabulary, device=scores.device)
        ranked = weights.gather(1, order) * (rank < top_k)
        mass = ranked.cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:])
        weights.scatter_(1, order, ranked * (rank <= last))
    weights *= weights >= floor.float()
    mass = weights.cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(mass, random * mass[:, -1:], right=True).clamp_(max=vocabulary - 1)
    # A parallel sum can round so that the walk ends on a token that was filtered out.
    return torch.where(weights.gather(1, tokens) > 0, tokens, best)[:, 0]


def _uniform(*parts: int) -> float:
    """SplitMix64's step, applied to each part in turn."""
    state = 0
    for part in parts:
        state = ((state ^ part) + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return (state >> 11) * 2.0**-53


def _report(logits: Tensor, tokens: Tensor, counts: Sequence[int | None]) -> list[Sampled]:
    if all(count is None for count in counts):
        return [Sampled(token) for token in tokens.tolist()]
    logprobs = logits.log_softmax(dim=1).nan_to_num_(nan=-math.inf, neginf=-math.inf)
    top = logprobs.topk(min(max(count or 0 for count in counts), logits.shape[1]))
    own = logprobs.gather(1, tokens[:, None])[:, 0]
    lines = zip(counts, tokens.tolist(), own.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [
        Sampled(token)
        if count is None
        else Sampled(token, logprob, tuple(zip(ids, values, strict=True))[:count])
        for count, token, logprob, ids, values in lines
    ]
