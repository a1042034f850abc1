"""Rules for sliding-window layers. The suite lists them only for a model that has such layers.

One position more or less in a window changes the numbers by less than the tolerances allow for rounding. So
these rules do not use the tolerances to find a window's edge.
"""

from asyncio import to_thread
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tercet.conform.errors import NotTestedError, ViolationError, require
from tercet.conform.expected import TOP_LOGPROBS
from tercet.conform.kv import PLAIN, ROTATED, Floats, Kv
from tercet.conform.model_faults import window_faults, wrong_window
from tercet.conform.pages import joined_kv
from tercet.conform.rules.base import RuleList
from tercet.conform.session import SessionClient, new_tenant
from tercet.conform.tolerances import KV_TOLERANCE, LOGPROB_TOLERANCE, kv_errors
from tercet.conform.worker import WorkerUnderTest
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb

PREFILL, DECODE = RuleList(), RuleList()

_Likeliest = dict[int, float]
"""The likeliest tokens at one position, with their logprobs."""

_TELLING_TOKENS = 20
"""How many tokens are compared: those that a wrong window changes most."""
_SURELY_WRONG, _SURELY_RIGHT = 18, 5
"""At how many a worker is nearer to the wrong window. Where rounding decides, it is at about half."""
_LOST = 0.5
"""Zeros or stale numbers are off by 1 or more."""
_KEY_FACTORS, _VALUE_FACTOR, _LARGEST = (16, -16), 1000, 1000
"""One of the two keys draws a head's attention, and its value then outweighs the rest. Both fit in f16."""
_CHANGE = 0.1
"""The mean change in logprobs which shows that a spike was read."""


@PREFILL.add("describe", "frames")
@DECODE.add("describe", "events")
async def window_pages(worker: WorkerUnderTest) -> None:
    """A page that has left the window still has its sliding layers."""
    layers = _layers(worker, sliding=True)
    kv, right = await _own_kv(worker), await worker.expected.kv()
    first, last = (
        kv_errors(worker.expected.shape, kv[tokens], right[tokens]).max((1, 2)) > _LOST
        for tokens in (slice(PAGE_TOKENS), slice(-PAGE_TOKENS, None))
    )
    for layer in layers:
        message = f"layer {layer} is right in the last page but not in the first, which has left the window"
        require(last[layer] or not first[layer], f"{message}: a page is sent whole or not at all")


@PREFILL.add("describe", "frames", "page-layout", "page-rope", "window-pages")
@DECODE.add("describe", "events", "window-pages")
async def window_size(worker: WorkerUnderTest) -> None:
    """The pages that it computes fit the model's window better than a longer or a shorter one."""
    _window(worker)
    expected, kv = worker.expected, await _own_kv(worker)
    right, votes, distances = await expected.kv(), {}, {}
    for name, shape in window_faults(expected.shape):
        changed = [
            it for it in range(shape.layers - 1) if shape.window_of(it) != expected.shape.window_of(it)
        ]
        if not changed:
            continue
        layer = changed[0] + 1
        wrong = await to_thread(replace(expected.reference, shape=shape).kv, expected.paged, layer + 1)
        telling = np.argsort(_distances(wrong, right, layer))[-_TELLING_TOKENS:]
        to_wrong, to_right = (_distances(kv, other, layer) for other in (wrong, right))
        votes[name], distances[name] = int((to_wrong < to_right)[telling].sum()), to_wrong.sum()
    if not votes:
        raise NotTestedError("only the last layer has a window, so no page depends on it")
    if found := [name for name in votes if votes[name] >= _SURELY_WRONG]:
        raise ViolationError(min(found, key=distances.__getitem__))
    if max(votes.values()) > _SURELY_RIGHT:
        raise NotTestedError("rounding hides one position of this window; test a model with a shorter one")


@PREFILL.add("describe", "frames", "window-size")
@DECODE.add("describe", "events", "answers")
async def window_prefix(worker: WorkerUnderTest) -> None:
    """A page that has left the window serves as a cached prefix only with its sliding layers."""
    _window(worker)
    expected, tenant = worker.expected, new_tenant()
    try:
        await worker.compute(tenant, expected.pages)
        if worker.info.role == pb.ROLE_PREFILL:
            branch = expected.paged[:PAGE_TOKENS] + expected.random_tokens(PAGE_TOKENS, seed=3)
            cached, fresh = [await worker.prefill(tenant=it, tokens=branch) for it in (tenant, new_tenant())]
            error = expected.kv_error(joined_kv(cached), joined_kv(fresh))
            require(error <= KV_TOLERANCE, f"its pages are off by {error:.0%}")
        else:
            fields = expected.scored(4) | {"prompt": expected.paged[:PAGE_TOKENS] + expected.paged[10:14]}
            async with worker.session() as session:
                error = await expected.logprob_error(await session.generate(tenant=tenant, **fields), pages=1)
            require(error <= LOGPROB_TOLERANCE, f"logprobs are off by {error:.2f}")
    except ViolationError as violation:
        raise ViolationError(f"from a cached page that had left the window, {violation}") from None


@DECODE.add("describe", "events", "handoff-call", "handoff-pages")
async def window_edge(worker: WorkerUnderTest) -> None:
    """In pages that it is sent, a sliding layer reads exactly its window, and a full layer reads further."""
    window = _window(worker)
    async with worker.session() as session:
        probe = _WindowProbe(worker, session, await worker.expected.kv())
        sliding, full = _layers(worker, sliding=True), _layers(worker, sliding=False)
        if await probe.reads(sliding, window) or await probe.misses(sliding, window - 1):
            found = await probe.window(sliding)
            if found == 1:
                raise NotTestedError("its answers do not depend on the pages that it is sent")
            raise ViolationError(wrong_window(found, window) if found else "it ignores the sliding window")
        require(not (full and await probe.misses(full, window)), "it applies the window to full layers too")


class _WindowProbe:
    """Finds how far back the token after the pages attends, by making distant keys and values huge."""

    def __init__(self, worker: WorkerUnderTest, session: SessionClient, kv: Kv) -> None:
        self._worker, self._session, self._kv = worker, session, kv
        self._tail = worker.expected.prompt[kv.tokens :][:1]
        self._usual: _Likeliest | None = None

    async def reads(self, layers: list[int], distance: int) -> bool:
        """Whether the worker reads any position that is at least this far back."""
        if self._usual is None:
            self._usual = await self._answer(self._kv)
        for kv in self._spiked(layers, distance):
            if not _change(self._usual, await self._answer(kv)) <= _CHANGE:
                return True
        return False

    async def misses(self, layers: list[int], distance: int) -> bool:
        """Whether it reads none of them, although the reference's answer clearly depends on them."""
        if await self.reads(layers, distance):
            return False
        logprobs = self._worker.expected.reference.logprobs
        usual, *spiked = [
            _likeliest((await to_thread(logprobs, self._tail, 1, kv))[0])
            for kv in (self._kv, *self._spiked(layers, distance))
        ]
        if max(_change(usual, it) for it in spiked) <= 3 * _CHANGE:
            raise NotTestedError("the model's answer hardly depends on the edge of its window")
        return True

    async def window(self, layers: list[int]) -> int | None:
        """The worker's window, by bisection. None if it reads the first token."""
        read, unread = 0, self._kv.tokens
        if await self.reads(layers, unread):
            return None
        while unread - read > 1:
            middle = (read + unread) // 2
            read, unread = (middle, unread) if await self.reads(layers, middle) else (read, middle)
        return unread

    def _spiked(self, layers: list[int], distance: int) -> Iterator[Kv]:
        far = np.arange(self._kv.tokens)[:, None] <= self._kv.tokens - distance

        def scaled(factor: int, part: Floats) -> Floats:
            return np.where(far, (part * factor).clip(-_LARGEST, _LARGEST), part)

        kv = self._kv.with_part(PLAIN, layers, partial(scaled, _VALUE_FACTOR))
        return (kv.with_part(ROTATED, layers, partial(scaled, factor)) for factor in _KEY_FACTORS)

    async def _answer(self, kv: Kv) -> _Likeliest:
        run = await self._worker.run_on_pages(self._session, kv, tail=1, max_tokens=1)
        self._worker.expected.require_scored(run)
        return dict(zip(run.logprobs[0].top_tokens, run.logprobs[0].top_logprobs, strict=True))


def _likeliest(logprobs: Floats) -> _Likeliest:
    return {token: float(logprobs[token]) for token in np.argsort(logprobs)[-TOP_LOGPROBS:].tolist()}


def _change(before: _Likeliest, after: _Likeliest) -> float:
    """A token that is no longer among the likeliest counts as the last of them."""
    least = min(after.values())
    return float(np.mean([abs(logprob - after.get(token, least)) for token, logprob in before.items()]))


def _window(worker: WorkerUnderTest) -> int:
    if (window := worker.expected.shape.sliding_window) is None:
        raise NotTestedError("no window of the model is shorter than the worker's max_tokens")
    return window


def _layers(worker: WorkerUnderTest, *, sliding: bool) -> list[int]:
    shape, window = worker.expected.shape, _window(worker) if sliding else None
    return [layer for layer in range(shape.layers) if shape.window_of(layer) == window]


def _distances(kv: Kv, other: Kv, layer: int) -> Floats:
    """For each token."""
    pairs = zip(kv.layers[layer], other.layers[layer], strict=True)
    distances: Floats = np.sum([np.square(ours - theirs).sum((0, 2)) for ours, theirs in pairs], axis=0)
    return distances


async def _own_kv(worker: WorkerUnderTest) -> Kv:
    """The prompt's pages as the worker computes them. A decode worker shows them only through Fetch."""
    if worker.info.role == pb.ROLE_PREFILL:
        return joined_kv(await worker.prefill())
    sent = await worker.fetch(tenant=await worker.cached(worker.expected.pages))
    if len({frame.page for frame in sent}) < worker.expected.pages:
        raise NotTestedError("it does not keep whole pages after their use")
    return joined_kv(worker.assemble(sent, range(worker.expected.pages)))
