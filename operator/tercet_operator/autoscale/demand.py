"""Computes how many workers each role's load needs. No I/O and no clock.

Demand is a number of workers, not a factor on the current number, so it does not grow merely because new
pods are still starting. A worker's capacity is measured, never configured.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tercet_core.resources.scaling import ScalingReason
from tercet_core.settings.reports import WINDOW_SECONDS, PoolLoad, ToolReport

_BUSY_SHARE = 0.8
"""How full a worker should be: of work for prefill and tools, of KV pages for decode."""
_QUEUE_SHARE = 0.5
"""The part of the TTFT target that a prompt may spend in the queue. The rest is for reading it."""
_TPOT_SHARE = 0.85
"""The mean aims below the target, because half of the requests are slower than the mean."""
_HELD_SHARE = 0.3
"""For how much of the window a decode worker must have been full to be blamed for prefill's queue."""
_START_SECONDS = 60.0
_SAMPLES_KEPT = 60
_MIN_TOKENS = 5


class Demand(NamedTuple):
    """The number of workers that one role's load needs, and the evidence for it."""

    grow: float
    """Scale up if there are fewer workers than this."""
    keep: float
    """Do not scale down below this. It may be more than `grow`."""
    reason: ScalingReason
    """Which signal set `grow`."""
    message: str
    active: bool
    """Whether there is any work for the role, which then needs at least one worker."""
    serving: float
    """The workers that the figures were measured on."""
    unreachable: str = ""
    """If not empty, why more workers would not meet the target."""


def prefill_demand(load: PoolLoad, ttft: float) -> Demand:
    """Enough workers to read the queue in part of the TTFT target."""
    own, workers = load.own, load.workers
    # Until a first prompt is done, all that is known is that the prompts in hand take longer than this.
    tokens_per_second = own.read_tokens or own.reading_tokens / WINDOW_SECONDS
    backlog = 0.0
    if tokens_per_second and not _decode_holds_the_queue(load):
        backlog = own.queued_tokens * workers.prefill_busy / tokens_per_second
    # A queue that already shrinks is worth more pods only if it will still be there when they have started.
    shrinking = own.read_tokens > own.arriving_tokens
    return Demand(
        grow=backlog / (max(_START_SECONDS, ttft) if shrinking else _QUEUE_SHARE * ttft),
        keep=workers.prefill_busy / _BUSY_SHARE,
        reason=ScalingReason.QUEUED_PROMPTS,
        message=(
            f"{own.queued_tokens:.0f} queued prompt tokens take one worker {backlog:.1f} s, "
            f"and the TTFT target is {ttft:g} s"
        ),
        # With no worker nothing queues, since decode reads prompts itself, so arrivals must count.
        active=bool(own.arriving_tokens or own.queued_requests or own.reading_tokens),
        serving=workers.prefill_workers,
    )


def tools_demand(reports: Sequence[ToolReport]) -> Demand:
    """Enough workers that no call queues, and every worker that has a tenant's state."""
    running, queued = sum(it.running for it in reports), sum(it.queued for it in reports)
    needed = sum((it.running + it.queued) / max(it.capacity, 1) for it in reports)
    return Demand(
        grow=needed,
        keep=max(needed / _BUSY_SHARE, sum(it.tenants > 0 for it in reports)),
        reason=ScalingReason.QUEUED_CALLS,
        message=f"{running:.1f} running and {queued:.1f} queued calls need {needed:.1f} workers",
        active=bool(needed),
        serving=len(reports),
    )


class DecodeSample(NamedTuple):
    """Decode's batch size and time per output token at one moment."""

    at: float
    batch: float
    """Sequences on a busy worker."""
    tpot: float


def add_sample(samples: tuple[DecodeSample, ...], load: PoolLoad, now: float) -> tuple[DecodeSample, ...]:
    """Keeps one sample for each load window of the last ten minutes."""
    samples = tuple(sample for sample in samples if now - sample.at < _SAMPLES_KEPT * WINDOW_SECONDS)
    sample = _sample(load, now)
    due = not samples or now - samples[-1].at >= WINDOW_SECONDS
    return (*samples, sample) if sample and due and load.complete else samples


def decode_demand(load: PoolLoad, tpot: float, samples: Sequence[DecodeSample]) -> Demand:
    """Enough workers for the sequences' KV, and for batches small enough to meet the TPOT target."""
    demand = _kv_demand(load)
    sample = _sample(load)
    if sample is None:
        return demand
    fixed = _fixed_seconds(sample, samples, tpot)
    each = (sample.tpot - fixed) / sample.batch
    alone = fixed + each

    def workers_for(aim: float) -> float:
        # Slower streams last longer, so more of them would run at once.
        streams = load.own.streams * max(1, aim / sample.tpot)
        return min(load.own.streams, streams / max(1, (aim - fixed) / each))

    if alone > tpot:
        unreachable = (
            f"a token takes {_ms(alone)} even with one stream on a worker; the TPOT target is {_ms(tpot)}"
        )
        return demand._replace(keep=max(demand.keep, workers_for(2 * alone)), unreachable=unreachable)
    needed = workers_for(_TPOT_SHARE * tpot)
    demand = demand._replace(keep=max(demand.keep, needed))
    if sample.tpot <= _TPOT_SHARE * tpot or needed <= demand.grow:
        return demand
    message = (
        f"a token takes {_ms(sample.tpot)} with {sample.batch:.0f} streams on a worker, "
        f"and the TPOT target is {_ms(tpot)}"
    )
    return demand._replace(grow=needed, reason=ScalingReason.SLOW_TOKENS, message=message)


def _kv_demand(load: PoolLoad) -> Demand:
    own, workers = load.own, load.workers
    held = own.queued_requests if _decode_holds_the_queue(load) else 0
    waiting = workers.decode_waiting + own.queued_for_decode + held
    filled = workers.decode_fullness * (1 + waiting / max(1, workers.decode_running))
    # A sequence cannot be split, so one that fills a worker alone is no reason for a second.
    needed = min(filled / _BUSY_SHARE, workers.decode_running + waiting)
    return Demand(
        grow=needed,
        keep=needed,
        reason=ScalingReason.KV_PRESSURE,
        message=(
            f"{workers.decode_running:.0f} running and {waiting:.0f} waiting sequences "
            f"need the KV memory or the batches of {filled:.1f} workers"
        ),
        active=bool(own.arrivals or own.requests or workers.decode_running),
        serving=workers.decode_workers,
    )


def _decode_holds_the_queue(load: PoolLoad) -> bool:
    """Whether prefill's queue is caused by decode, so that more prefill workers would not shorten it.

    A sequence that waits for decode's pages keeps its prefill slot, and prefill is then idle. Prefill's mean
    load is also low at the start of a burst, so decode must have been the busier of the two.
    """
    workers, fullness = load.workers, load.workers.decode_fullness
    idle = workers.prefill_busy < _BUSY_SHARE * workers.prefill_workers
    fuller = fullness * workers.prefill_workers >= workers.prefill_busy * workers.decode_workers
    return workers.decode_waiting > 0 and idle and fuller and fullness >= _HELD_SHARE


def _sample(load: PoolLoad, now: float = 0.0) -> DecodeSample | None:
    own, busy = load.own, load.workers.decode_busy
    if own.output_tokens * WINDOW_SECONDS < _MIN_TOKENS or not (own.streams and busy):
        return None
    return DecodeSample(now, max(1, own.streams / busy), own.streams / own.output_tokens)


def _fixed_seconds(sample: DecodeSample, samples: Sequence[DecodeSample], target: float) -> float:
    """The part of a step that no smaller batch saves: fitted if batches have varied, or else guessed."""
    _, batches, tpots = zip(sample, *samples, strict=True)
    if max(batches) < 1.5 * min(batches):
        return min(sample.tpot, target) / 2
    fitted = statistics.linear_regression(batches, tpots).intercept
    return max(0, min(fitted, *tpots, 0.95 * sample.tpot))


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
