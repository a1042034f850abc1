"""Simulates traffic on a layout, with queues, batches, cache hits and handoffs."""

import heapq
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet.plan.layout import CandidateLayout, KvStorage, RoleLayout
from tercet.plan.models import DEFAULT_CONTEXT
from tercet.plan.replica import CHUNK_TOKENS, Replica
from tercet.plan.traffic import Floats, Traffic


class Latencies(NamedTuple):
    """Each request's TTFT and TPOT. They are infinite for a request that is too long for the layout."""

    ttft: Floats
    tpot: Floats
    hits: tuple[float, ...] = (0, 0, 0)
    """The share of prompt tokens from each tier."""


class _PromptCacheHits(NamedTuple):
    """Each prompt's new and cached tokens and its time to restore KV, and each tier's share of hits."""

    new: Floats
    cached: Floats
    restoring: Floats
    hits: tuple[float, ...]


def simulate(layout: CandidateLayout, traffic: Traffic, storage: KvStorage) -> Latencies:
    if layout.prefill:
        read = prefill_alone(layout.prefill, traffic, storage)
        ready, delays, hits = traffic.arrivals + read.ttft, np.zeros_like(traffic.prompts), read.hits
    else:
        cache = _cache_hits(layout.decode, traffic, storage)
        ready, hits = traffic.arrivals + cache.restoring, cache.hits
        delays = layout.decode.replica.prompt_work(cache.new, cache.cached)
    return Latencies(*_decode(layout.decode, traffic, ready, delays), hits)


def prefill_alone(role: RoleLayout, traffic: Traffic, storage: KvStorage) -> Latencies:
    """The time until the KV is at decode. Prompts share one queue, and a transfer overlaps the next one."""
    cache, fitting = _cache_hits(role, traffic, storage), _fitting(role.replica, traffic.prompts)
    computing = role.replica.prompt_seconds(cache.new, cache.cached) + cache.restoring
    share = role.replica.prompt_share(cache.new, cache.cached) + cache.restoring
    sending = role.replica.sent_bytes.of(traffic.prompts) / storage.link
    _, starts = _assign(traffic.arrivals, np.maximum(share, sending) * fitting, role.replicas)
    waits = np.where(fitting, starts - traffic.arrivals + computing + sending, math.inf)
    return Latencies(waits, np.zeros_like(waits), cache.hits)


def decode_alone(role: RoleLayout, traffic: Traffic) -> Latencies:
    """The latencies if prefill took no time."""
    return Latencies(*_decode(role, traffic, traffic.arrivals, np.zeros_like(traffic.prompts)))


def unloaded(replica: Replica, traffic: Traffic, *, reads: bool, decodes: bool) -> Latencies:
    """The latencies on an idle replica with every possible cache hit, which no layout can beat."""
    cached = np.minimum(traffic.reuse.within(math.inf), traffic.prompts - 1)
    reading = reads * replica.prompt_seconds(traffic.prompts - cached, cached)
    tpot = decodes * replica.step(1, traffic.prompts + traffic.outputs / 2).seconds * (traffic.outputs > 1)
    fitting = _fitting(replica, traffic.prompts + decodes * traffic.outputs)
    return Latencies(np.where(fitting, replica.constants.request_seconds + reading, math.inf), tpot)


def _fitting(replica: Replica, tokens: Floats) -> NDArray[np.bool_]:
    return tokens <= min(replica.longest_sequence, replica.model.max_context(DEFAULT_CONTEXT))


def _cache_hits(role: RoleLayout, traffic: Traffic, storage: KvStorage) -> _PromptCacheHits:
    """Routing by cache makes the replicas' tiers act as one of their total size."""
    replica, prompts = role.replica, traffic.prompts
    recomputing = replica.prompt_seconds(CHUNK_TOKENS, prompts.mean() / 2) / CHUNK_TOKENS
    cached, restoring, capacity, hits = np.zeros_like(prompts), np.zeros_like(prompts), 0.0, []
    for tokens, seconds in storage.tiers(replica):
        capacity += tokens * role.replicas * (seconds < recomputing)
        found = np.minimum(traffic.reuse.within(capacity), prompts - 1) - cached
        cached, restoring = cached + found, restoring + found * seconds
        hits.append(float(found.sum() / prompts.sum()))
    return _PromptCacheHits(prompts - cached, cached, restoring, tuple(hits))


def _assign(arrivals: Floats, work: Floats, replicas: int) -> tuple[NDArray[np.int64], Floats]:
    """Gives each request to the replica that is free first. Returns the replicas and the start times."""
    free = [(0.0, number) for number in range(replicas)]
    chosen, starts = [], []
    for arrival, seconds in zip(arrivals.tolist(), work.tolist(), strict=True):
        start, number = free[0]
        start = max(start, arrival)
        heapq.heapreplace(free, (start + seconds, number))
        chosen.append(number)
        starts.append(start)
    return np.array(chosen, np.int64), np.array(starts)


def _decode(role: RoleLayout, traffic: Traffic, ready: Floats, delays: Floats) -> tuple[Floats, Floats]:
    replica, prompts, outputs = role.replica, traffic.prompts, traffic.outputs
    served = np.flatnonzero(_fitting(replica, prompts + outputs) & np.isfinite(ready))
    served = served[np.argsort(ready[served], kind="stable")]
    batches = _BatchSimulator(role)
    attending = replica.context_seconds(prompts + outputs / 2) / replica.data
    each = (batches.step_seconds[-1] / role.rows + attending) * outputs
    chosen, _ = _assign(ready[served], (delays + each)[served], role.replicas)
    ttft, tpot = np.full(len(prompts), math.inf), np.full(len(prompts), math.inf)
    needs, reads = replica.held_bytes.of(prompts + outputs // 2), replica.context_seconds(prompts)
    growths = (replica.context_seconds(prompts + outputs) - reads) / outputs
    columns = ready, delays, outputs, needs, reads, growths
    for number in range(role.replicas):
        own = served[chosen == number]
        first, last = map(np.array, batches.run(*(it[own].tolist() for it in columns)))
        ttft[own] = first - traffic.arrivals[own] + replica.constants.request_seconds
        tpot[own] = (last - first) / np.maximum(outputs[own] - 1, 1)
    return ttft, tpot


class _BatchSimulator:
    """Runs one replica's batches. It keeps step times as plain numbers, which are faster in the loop."""

    def __init__(self, role: RoleLayout) -> None:
        self.role, replica = role, role.replica
        by_rows = replica.step(np.arange(role.rows + 1), context=0)
        self.step_seconds, self.weights = by_rows.seconds.tolist(), by_rows.weights.tolist()
        self.all_weights = replica.step(CHUNK_TOKENS, 0).weights  # A step with a prompt reads every expert.
        self.max_prompt_work = float(replica.prompt_work(CHUNK_TOKENS)) * replica.data
        self.min_prompt_seconds = replica.least_prompt_seconds

    def run(
        self,
        ready: list[float],
        delays: list[float],
        outputs: list[float],
        needs: list[float],
        reads: list[float],
        growths: list[float],
    ) -> tuple[list[float], list[float]]:
        """When each request gets its first token and its last. Steps between two events are taken at once.

        A request holds `needs` bytes. Attention takes `reads` seconds of its first step, and `growths` more
        in each after that. The attention groups share that work, but all wait while any reads a prompt.
        """
        count, batch, capacity = len(ready), self.role.rows, self.role.replica.kv_bytes
        groups = self.role.replica.data
        first, last = [0.0] * count, [0.0] * count
        running: list[tuple[float, int]] = []
        now = steps = room = reading = growth = 0.0
        head = 0
        while head < count or running:
            if not running:  # The sums start afresh, or rounding could keep out a request that just fits.
                now, room, reading, growth = max(now, ready[head]), max(capacity, needs[head]), 0.0, 0.0
            began, delay = head, 0.0
            while head < count and ready[head] <= now and needs[head] <= room and len(running) < batch:
                heapq.heappush(running, (steps + outputs[head], head))
                delay += delays[head]
                room -= needs[head]
                reading, growth = reading + reads[head], growth + growths[head]
                head += 1
                if delay >= self.max_prompt_work:
                    break
            rows = len(running)
            busy = min(rows, groups)
            seconds, ahead = self.step_seconds[rows] + reading / busy, running[0][0] - steps
            if head > began:
                if delay:
                    delay *= groups / min(head - began, groups)
                    seconds = seconds - self.weights[rows] + math.hypot(self.all_weights, delay)
                    seconds = max(seconds, self.min_prompt_seconds)
                ahead, now = 1, now + seconds
                first[began:head] = [now] * (head - began)
            else:
                if head < count and ready[head] > now:
                    ahead = min(ahead, math.ceil((ready[head] - now) / seconds))
                now += ahead * (seconds + growth / busy * (ahead - 1) / 2)
            steps += ahead
            reading += ahead * growth
            while running and running[0][0] <= steps:
                done = heapq.heappop(running)[1]
                last[done] = now
                room += needs[done]
                reading -= reads[done] + growths[done] * outputs[done]
                growth -= growths[done]
        return first, last
