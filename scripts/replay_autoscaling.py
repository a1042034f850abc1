"""Replay a request trace through the real autoscaling policy, against modelled workers.

    python scripts/replay_autoscaling.py TRACE [--copies N]

TRACE is any trace that `tercet bench` reads. docs/reference/performance.md has the method and the results.
"""

import argparse
import bisect
import functools
import heapq
import itertools
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from tercet.common.arguments import UsageError
from tercet.common.traces import reader
from tercet_core.resources.quantity import to_seconds
from tercet_core.resources.scaling import AutoscaleSpec, ScalableRole, SloSpec
from tercet_core.settings.process import WORKER_ROLES, WorkerRole
from tercet_core.settings.reports import POLL_SECONDS, WINDOW_SECONDS
from tercet_gateway.scheduling.load_report import SAMPLE_SECONDS, LoadSample, summarise
from tercet_operator.autoscale.policy import ScaleTarget, ScalingDecision, ScalingState, decide

TICK = 0.1
WARM_UP_SECONDS = 600
PEAK_SECONDS = 300
TOLERANCE = 0.005
"""A fixed size counts as equally good if its share within the SLO is at most this much lower."""


class TraceArrival(NamedTuple):
    """One request of a trace: its arrival in seconds, and its token counts."""

    at: float
    prompt: int
    output: int


@dataclass(frozen=True)
class ModelledHardware:
    """The speeds of the modelled workers. The defaults are round figures for an 8B model on an H100."""

    prefill_tokens_per_second: float = 25_000
    prefill_room_tokens: float = 4096
    step_ms: float = 7.0
    step_ms_per_sequence: float = 0.03
    step_ms_per_1000_kv_tokens: float = 0.04
    kv_tokens: float = 400_000
    start_seconds: float = 60


@dataclass(eq=False, slots=True)
class ModelledRequest:
    """A request that has been dispatched to modelled workers."""

    request: TraceArrival
    unread: float
    decode: "ModelledWorker"
    admitted: bool = False
    first_at: float = 0.0

    @property
    def kv(self) -> int:
        return self.request.prompt + self.request.output


@dataclass(eq=False, slots=True)
class ModelledWorker:
    """A modelled prefill or decode pod."""

    ready_at: float
    jobs: deque[ModelledRequest] = field(default_factory=deque)
    """Prefill: those that hold its room. Decode: those that wait for its pages."""
    held: int = 0
    """Prefill: prompt tokens. Decode: KV tokens."""
    busy_share: float = 0.0
    """Prefill: of the last tick."""
    running: int = 0
    steps: float = 0.0
    streams: list[tuple[float, int, ModelledRequest]] = field(default_factory=list)
    """A heap, by the step that ends each."""


class AutoscalingReplay:
    """Runs requests through modelled workers, and resizes them with the operator's policy.

    Each role has a fixed size or bounds. Requests before time 0 are a warm-up, and are not counted.
    """

    def __init__(
        self, sizes: Mapping[WorkerRole, int | AutoscaleSpec], slo: SloSpec, hardware: ModelledHardware
    ) -> None:
        self.met: list[TraceArrival] = []
        self.seconds = dict.fromkeys(WORKER_ROLES, 0.0)
        self.changes: list[tuple[float, WorkerRole, ScalingDecision]] = []
        self.pods = {
            role: [ModelledWorker(-float("inf")) for _ in range(size if isinstance(size, int) else size.min)]
            for role, size in sizes.items()
        }
        self._bounds = {role: size for role, size in sizes.items() if isinstance(size, AutoscaleSpec)}
        self._slo, self._hardware = slo, hardware
        self._ttft, self._tpot = to_seconds(slo.ttft), to_seconds(slo.tpot)
        self._stopping: dict[WorkerRole, list[ModelledWorker]] = {role: [] for role in WORKER_ROLES}
        self._queue: deque[TraceArrival] = deque()
        self._samples: deque[LoadSample] = deque(maxlen=round(WINDOW_SECONDS / SAMPLE_SECONDS))
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._chance = random.Random(0)  # A sample sees a worker at one instant: busy or not.
        self._memory, self._order, self._now = ScalingState(), itertools.count(), 0.0

    def run(self, requests: Sequence[TraceArrival], linger: float = 120) -> "AutoscalingReplay":
        """What has not finished `linger` seconds after the last arrival has missed the SLO."""
        pending, end = deque(requests), requests[-1].at
        for tick in range(round(min(0, requests[0].at) / TICK), round((end + linger) / TICK)):
            self._now = tick * TICK
            while pending and pending[0].at <= self._now:
                self._counts["arrivals"] += 1
                self._counts["arriving_tokens"] += pending[0].prompt
                self._queue.append(pending.popleft())
            self._dispatch()
            for role, work in zip(WORKER_ROLES, (self._read, self._write), strict=True):
                self._stopping[role] = [w for w in self._stopping[role] if w.jobs or w.running]
                workers = self.pods[role] + self._stopping[role]
                self.seconds[role] += len(workers) * TICK if 0 <= self._now < end else 0
                for worker in workers:
                    work(worker)
            if self._bounds and tick % round(SAMPLE_SECONDS / TICK) == 0:
                self._sample()
            if self._bounds and tick % round(POLL_SECONDS / TICK) == 0:
                self._autoscale()
        return self

    def _ready(self, role: WorkerRole) -> list[ModelledWorker]:
        return [worker for worker in self.pods[role] if worker.ready_at <= self._now]

    def _dispatch(self) -> None:
        """As at a gateway, a sequence takes prefill room first, and then waits for decode's pages."""
        if not self._queue:
            return
        prefills, decodes = self._ready("prefill"), self._ready("decode")
        while self._queue and prefills and decodes:
            prefill = min(prefills, key=lambda worker: worker.held)
            if prefill.held >= self._hardware.prefill_room_tokens:
                return
            request, decode = self._queue.popleft(), max(decodes, key=self._score)
            job = ModelledRequest(request, request.prompt, decode)
            prefill.held += request.prompt
            prefill.jobs.append(job)
            decode.jobs.append(job)
            self._admit(decode)

    def _score(self, decode: ModelledWorker) -> float:
        spare = min(1, 4 * (1 - decode.held / self._hardware.kv_tokens))
        return spare + 1 / (1 + decode.running + len(decode.jobs))

    def _admit(self, decode: ModelledWorker) -> None:
        while decode.jobs and (
            decode.held + decode.jobs[0].kv <= self._hardware.kv_tokens or not decode.held
        ):
            job = decode.jobs.popleft()
            job.admitted = True
            decode.held += job.kv
            decode.running += 1

    def _read(self, prefill: ModelledWorker) -> None:
        budget = capacity = self._hardware.prefill_tokens_per_second * TICK
        for job in [job for job in prefill.jobs if job.admitted]:
            job.unread, budget = job.unread - budget, budget - job.unread
            if job.unread > 0:
                break
            prefill.jobs.remove(job)
            prefill.held -= job.request.prompt
            self._counts["read_tokens"] += job.request.prompt
            job.first_at, decode = self._now + TICK, job.decode
            heapq.heappush(decode.streams, (decode.steps + job.request.output - 1, next(self._order), job))
        prefill.busy_share = 1 - max(0, budget) / capacity

    def _write(self, decode: ModelledWorker) -> None:
        if not (batch := len(decode.streams)):
            return
        model = self._hardware
        step = model.step_ms + model.step_ms_per_sequence * batch
        step = (step + model.step_ms_per_1000_kv_tokens * decode.held / 1000) / 1000
        decode.steps += TICK / step
        self._counts["streams"] += batch * TICK
        self._counts["output_tokens"] += batch * TICK / step
        while decode.streams and decode.streams[0][0] <= decode.steps:
            last_step, _, job = heapq.heappop(decode.streams)
            decode.held -= job.kv
            decode.running -= 1
            request = job.request
            seconds = self._now + 2 * TICK - (decode.steps - last_step) * step - job.first_at
            in_time = job.first_at - request.at <= self._ttft
            if request.at >= 0 and in_time and seconds <= self._tpot * (request.output - 1) + 1e-9:
                self.met.append(request)
        self._admit(decode)

    def _sample(self) -> None:
        prefills, decodes = self._ready("prefill"), self._ready("decode")
        queued = self._queue if prefills and decodes else ()
        levels = {
            "requests": len(self._queue) + sum(w.running + len(w.jobs) for w in decodes),
            "queued_requests": len(queued),
            "queued_tokens": sum(request.prompt for request in queued),
            "reading_tokens": sum(w.held for w in prefills),
            "prefill_workers": len(prefills),
            "prefill_busy": sum(self._chance.random() < w.busy_share for w in prefills),
            "decode_workers": len(decodes),
            "decode_busy": sum(w.running > 0 for w in decodes),
            "decode_running": sum(w.running for w in decodes),
            "decode_waiting": sum(len(w.jobs) for w in decodes),
            "decode_fullness": sum(1 if w.jobs else w.held / self._hardware.kv_tokens for w in decodes),
        }
        self._samples.append(LoadSample(SAMPLE_SECONDS, levels, dict(self._counts)))
        self._counts.clear()

    def _autoscale(self) -> None:
        sizes: dict[ScalableRole, ScaleTarget] = {
            role: ScaleTarget(bounds, len(self.pods[role])) for role, bounds in self._bounds.items()
        }
        decisions, self._memory = decide(sizes, self._slo, summarise(self._samples), self._memory, self._now)
        for role in self._bounds:
            pods, decision = self.pods[role], decisions[role]
            if decision.replicas != len(pods):
                self.changes.append((self._now, role, decision))
            pods += [
                ModelledWorker(self._now + self._hardware.start_seconds)
                for _ in range(len(pods), decision.replicas)
            ]
            while len(pods) > decision.replicas:
                self._stopping[role].append(pods.pop())


def read_trace(path: Path) -> list[TraceArrival]:
    """In order, from time 0."""
    trace = reader.read_trace(path)
    if not trace.rate:
        raise UsageError(f"{path} must have requests at two or more times")
    print(*trace.notes, *trace.warnings, sep="\n", file=sys.stderr)
    return sorted(TraceArrival(it.arrival, it.prompt_tokens, it.output_tokens) for it in trace.entries)


def prepared(trace: Sequence[TraceArrival], copies: int) -> list[TraceArrival]:
    """Each further copy of a request comes up to 10 s later. The start is played twice, once to warm up."""
    chance = random.Random(0)
    requests = [r._replace(at=r.at + 10 * chance.random() * bool(n)) for n in range(copies) for r in trace]
    warm_up = [r._replace(at=r.at - WARM_UP_SECONDS) for r in requests if r.at < WARM_UP_SECONDS]
    return sorted(warm_up + requests)


def compare(
    requests: Sequence[TraceArrival], bounds: AutoscaleSpec, slo: SloSpec, hardware: ModelledHardware
) -> None:
    counted = [request for request in requests if request.at >= 0]
    tokens: Counter[float] = Counter()
    for request in counted:
        tokens[request.at // PEAK_SECONDS] += request.prompt + request.output
    peak = max(tokens, key=tokens.__getitem__)

    def shares(run: AutoscalingReplay) -> tuple[float, float]:
        met, sent = (sum(r.at // PEAK_SECONDS == peak for r in these) for these in (run.met, counted))
        return len(run.met) / len(counted), met / sent

    @functools.cache
    def fixed(prefill: int, decode: int) -> AutoscalingReplay:
        return AutoscalingReplay({"prefill": prefill, "decode": decode}, slo, hardware).run(requests)

    def as_good(prefill: int, decode: int) -> bool:
        pairs = zip(shares(fixed(prefill, decode)), shares(scaled), strict=True)
        return all(share >= wanted - TOLERANCE for share, wanted in pairs)

    def show(name: str, run: AutoscalingReplay) -> None:
        hours = " + ".join(f"{run.seconds[role] / 3600:.2f}" for role in WORKER_ROLES)
        overall, at_peak = shares(run)
        print(f"{name}: {overall:.1%} within the SLO, {at_peak:.1%} at the peak, {hours} replica-hours")

    scaled = AutoscalingReplay(dict.fromkeys(WORKER_ROLES, bounds), slo, hardware).run(requests)
    mean = sum(tokens.values()) * PEAK_SECONDS / max(PEAK_SECONDS, counted[-1].at)
    print(f"{len(counted)} requests; the peak has {tokens[peak] / mean:.2f} times the mean tokens")
    show(f"autoscaled, {sum(at >= 0 for at, _, _ in scaled.changes)} changes", scaled)
    # No fixed size needs more than the autoscaler's largest.
    most = {
        role: max([1, bounds.min, *(d.replicas for _, changed, d in scaled.changes if changed == role)])
        for role in WORKER_ROLES
    }
    fewest = (
        1 + bisect.bisect(range(1, most["prefill"]), False, key=lambda n: as_good(n, most["decode"])),
        1 + bisect.bisect(range(1, most["decode"]), False, key=lambda n: as_good(most["prefill"], n)),
    )
    sizes = itertools.product(range(fewest[0], most["prefill"] + 1), range(fewest[1], most["decode"] + 1))
    best = next((size for size in sorted(sizes, key=sum) if as_good(*size)), tuple(most.values()))
    show(f"fixed at {best[0]} prefill + {best[1]} decode", fixed(*best))


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise ValueError(text)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--copies", type=positive, default=1, help="play each request this many times")
    parser.add_argument("--ttft", default="2s")
    parser.add_argument("--tpot", default="20ms")
    parser.add_argument("--max", type=int, default=32)
    parser.add_argument("--scale-down-after", default="5m")
    for item in fields(ModelledHardware):
        parser.add_argument(f"--{item.name.replace('_', '-')}", type=positive, default=item.default)
    options = parser.parse_args()
    try:
        slo = SloSpec(ttft=options.ttft, tpot=options.tpot)
        bounds = AutoscaleSpec(min=1, max=options.max, scale_down_after=options.scale_down_after)
    except ValidationError as error:
        parser.error("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()))
    try:
        trace = read_trace(options.trace)
    except UsageError as error:
        sys.exit(str(error))
    hardware = ModelledHardware(
        **{item.name: getattr(options, item.name) for item in fields(ModelledHardware)}
    )
    compare(prepared(trace, max(1, round(options.copies))), bounds, slo, hardware)


if __name__ == "__main__":
    main()
