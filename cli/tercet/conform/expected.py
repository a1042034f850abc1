"""The prompt that rules send, what the reference gives for it, and comparisons that name a likely cause.

The reference runs on a thread, so that sessions and the scripted peer go on meanwhile.
"""

import random
from asyncio import to_thread
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tercet.conform.errors import ViolationError, require
from tercet.conform.kv import PLAIN, ROTATED, Floats, Kv
from tercet.conform.layout_faults import layout_faults
from tercet.conform.model_faults import model_faults
from tercet.conform.reference.model import ReferenceModel
from tercet.conform.session import SequenceRecord
from tercet.conform.tolerances import (
    KV_TOLERANCE,
    LOGPROB_TOLERANCE,
    ROUTED_POSITIONS,
    kv_errors,
    logprob_error,
)
from tercet_proto.keys import PAGE_TOKENS

TOP_LOGPROBS = 16
_LEAST_PAGES = 3


class Expected:
    """A prompt of full pages and a tail, and what a right worker gives for it."""

    def __init__(self, reference: ReferenceModel, max_tokens: int) -> None:
        """`max_tokens` is the worker's. A window that holds that many cannot be tested, and is left out."""
        self.shape = reference.shape.for_context(max_tokens)
        self.reference = replace(reference, shape=self.shape)
        self.pages = max(_LEAST_PAGES, -(-(self.shape.sliding_window or 0) // PAGE_TOKENS) + 2)
        """Two more than a window, so that some pages have left it."""
        self.paged = self.random_tokens(self.pages * PAGE_TOKENS, seed=0)
        self.prompt = self.paged + self.paged[-_LEAST_PAGES * PAGE_TOKENS :][10:14]
        """The tail repeats part of a page, so that the output depends on the pages."""
        self._kv: Kv | None = None
        self._logprobs: dict[tuple[tuple[int, ...], int], Floats] = {}

    def random_tokens(self, count: int, seed: int) -> list[int]:
        """Avoids both ends of the vocabulary, where special and untrained tokens are."""
        size = self.shape.vocabulary_size
        return random.Random(seed).choices(range(size // 32, size // 2), k=count)

    def scored(self, max_tokens: int = 1) -> dict[str, Any]:
        """The fields of a Start whose logprobs will be compared."""
        count = ROUTED_POSITIONS if self.shape.experts else max_tokens
        return {"prompt": self.prompt, "max_tokens": count, "sampling": {"top_logprobs": TOP_LOGPROBS}}

    async def kv(self) -> Kv:
        """The KV of the prompt's full pages."""
        if self._kv is None:
            self._kv = await to_thread(self.reference.kv, self.paged)
        return self._kv

    async def layout_faults(self) -> Iterator[tuple[str, Kv]]:
        raw_latents = await to_thread(self.reference.raw_latents, self.paged) if self.shape.latent else []
        return layout_faults(await self.kv(), self.shape, raw_latents)

    def kv_error(self, kv: Kv, other: Kv) -> float:
        return float(kv_errors(self.shape, kv, other).max())

    async def require_kv(
        self,
        kv: Kv,
        first_page: int = 0,
        *,
        layers: int | None = None,
        parts: Sequence[int] = (ROTATED, PLAIN),
        tolerance: float = KV_TOLERANCE,
    ) -> str:
        """Compares the prompt's pages from `first_page` on, and returns how close they are."""
        tokens = slice(first_page * PAGE_TOKENS, first_page * PAGE_TOKENS + kv.tokens)
        errors = kv_errors(self.shape, kv, (await self.kv())[tokens])[:layers, parts]
        if errors.max() <= tolerance:
            return f"off by {errors.max():.2%} at most"
        layer, part, head = np.argwhere(errors > tolerance)[0].tolist()
        require(np.isfinite(errors[layer]).all(), f"layer {layer} has numbers that are not finite")
        name, error = kv.part_name(layer, parts[part], head), errors[layer, part, head]
        message = f"{name} are off by {error:.0%}, where {tolerance:.0%} is allowed"
        if kv.tokens == len(self.paged):
            raise ViolationError(with_cause(message, await self._kv_fits(kv, layer + 1), tolerance))
        raise ViolationError(message)

    async def logprob_error(self, run: SequenceRecord, pages: int | None = None) -> float:
        """Takes the run to have the KV of the prompt's first `pages`, or all, whatever its tokens are."""
        self.require_scored(run)
        known = (pages or self.pages) * PAGE_TOKENS
        key = tail, _ = (*run.start.prompt[known:], *run.tokens[:-1]), known
        if key not in self._logprobs:
            past = (await self.kv())[:known]
            self._logprobs[key] = await to_thread(self.reference.logprobs, tail, len(run.tokens), past)
        return self.error_from(run, self._logprobs[key])

    async def require_logprobs(self, run: SequenceRecord) -> str:
        """For a run whose worker computed the prompt itself. Returns how close it is."""
        if (error := await self.logprob_error(run)) <= LOGPROB_TOLERANCE:
            return f"logprobs are off by {error:.3f}"
        tokens, fits = self.prompt + run.tokens[:-1], {}
        for name, shape in model_faults(self.shape):
            logprobs = await to_thread(replace(self.reference, shape=shape).logprobs, tokens, len(run.tokens))
            fits[name] = self.error_from(run, logprobs)
        message = f"logprobs are off by {error:.2f}, where {LOGPROB_TOLERANCE} is allowed"
        raise ViolationError(with_cause(message, fits, LOGPROB_TOLERANCE))

    async def _kv_fits(self, kv: Kv, layers: int) -> dict[str, float]:
        """How far the first layers are from those of each known fault."""
        faults = await self.layout_faults()
        fits = {name: float(kv_errors(self.shape, kv, wrong)[:layers].max()) for name, wrong in faults}
        for name, shape in model_faults(self.shape):
            wrong = await to_thread(replace(self.reference, shape=shape).kv, self.paged, layers)
            fits[name] = self.kv_error(kv, wrong)
        return fits

    def require_scored(self, run: SequenceRecord) -> None:
        require(run.tokens and len(run.logprobs) == len(run.tokens), "logprobs must come one for each token")
        named = [*run.tokens, *(token for entry in run.logprobs for token in entry.top_tokens)]
        require(max(named) < self.shape.vocabulary_size, f"token {max(named)} is not in the vocabulary")
        counts = {len(it) for entry in run.logprobs for it in (entry.top_tokens, entry.top_logprobs)}
        require(counts == {TOP_LOGPROBS}, "top_logprobs must give as many tokens as asked for")

    def error_from(self, run: SequenceRecord, expected: Floats) -> float:
        errors = []
        for token, entry, right in zip(run.tokens, run.logprobs, expected, strict=True):
            top = np.abs(right[list(entry.top_tokens)] - list(entry.top_logprobs)).mean()
            errors.append(float(np.maximum(top, abs(right[token] - entry.logprob))))
        return logprob_error(self.shape, errors)


def with_cause(message: str, fits: Mapping[str, float], tolerance: float) -> str:
    """Adds the fault that explains a failure best, if a worker with it would be within the tolerance."""
    best = min(fits, key=fits.__getitem__, default=None)
    return f"{message}: {best}" if best and fits[best] <= tolerance else message
