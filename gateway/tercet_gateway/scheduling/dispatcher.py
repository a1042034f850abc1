"""The queues in front of the workers, and the reservations of the sequences that have left them.

Interactive sequences leave when a prefill worker has room. Flex ones, embeddings and scored prompts leave
when a decode worker has. A sequence that needs no room does not wait behind those that do. All of this runs
on the event loop and never awaits.
"""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, get_args

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.reports import WAKE_WAIT_SECONDS
from tercet_gateway.clients.registry import WorkerRegistry
from tercet_gateway.routing.query import Route, RoutingQuery, UnschedulableReason
from tercet_gateway.routing.router import prefill_demand, route
from tercet_gateway.routing.worker_state import InflightLoad, Workers, WorkerState
from tercet_gateway.scheduling.fair_queue import FairQueue
from tercet_gateway.scheduling.model_check import ModelCheck
from tercet_gateway.types.errors import RequestError, too_long, unsupported
from tercet_gateway.types.request import Cancel
from tercet_proto.keys import PAGE_TOKENS

WORKER_WAIT_SECONDS = 30.0
"""How long a sequence waits while no decode worker could serve it, unless the pool scales from zero."""
_CACHE_WRITE_WINDOW = 32
"""`recent_cache_writes` decays over about this many requests per worker."""
_picks = itertools.count(1)
_Room = Literal["prefill", "decode_only", "flex"]
"""What a queue waits for, in the order in which the queues are served."""


class Reservation:
    """Adds a sequence's load and predicted pages to its workers at once, because their own reports lag."""

    def __init__(self, route: Route, query: RoutingQuery, workers: Workers) -> None:
        self.route = route
        self.flex = query.flex
        self.prefilling = True
        self._decode_only_tokens = query.decode_only_tokens
        self.cancel_on_worker: Cancel = lambda: None
        self.on_last_retry = query.on_last_retry
        if self.on_last_retry:
            self._load(route.decode).has_last_retry = True
        self._will_be_reported = not query.request.images  # No worker reports the pages after an image.
        self._keys = {w: query.keys_on(w) for w in (route.decode, route.prefill) if w}
        for worker, keys in self._keys.items():
            peers = [w for w in workers if w.role == worker.role]
            for peer in peers:
                peer.recent_cache_writes *= 1 - 1 / (_CACHE_WRITE_WINDOW * len(peers))
            worker.recent_cache_writes += (len(keys) - worker.prefix_index.likely(keys)) * PAGE_TOKENS
            worker.prefix_index.predict(keys)
            worker.last_picked = next(_picks)
        for chosen, rank in ((route.decode, route.decode_engine), (route.prefill, route.prefill_engine)):
            if chosen and rank is not None:
                chosen.engines[rank].sequences += 1
        self._load(route.decode).sequences += 1
        self._count_prompt(+1)

    def on_prefill_done(self) -> None:
        if self.prefilling:
            self.prefilling = False
            self._count_prompt(-1)
            for worker, keys in self._keys.items():
                if worker.capabilities.reports_cache and self._will_be_reported:
                    _drop_predictions(worker, keys)
            self._keys = {}

    def end_last_retry(self) -> None:
        self.on_last_retry = self._load(self.route.decode).has_last_retry = False

    def release(self) -> None:
        """Call it once."""
        self.on_prefill_done()
        self._load(self.route.decode).sequences -= 1

    def _count_prompt(self, sign: int) -> None:
        route = self.route
        self._load(route.decode).prefilling += sign
        self._load(route.decode).decode_only_tokens += sign * self._decode_only_tokens
        self._load(route.prompt_worker).tokens += sign * route.tokens
        if route.prefill:
            self._load(route.prefill).sequences += sign

    def _load(self, worker: WorkerState) -> InflightLoad:
        return worker.inflight_flex if self.flex else worker.inflight


def _drop_predictions(worker: WorkerState, keys: Sequence[int]) -> None:
    if lag := worker.capabilities.report_lag_seconds:
        asyncio.get_running_loop().call_later(lag, worker.prefix_index.drop_predictions, keys)
    else:
        worker.prefix_index.drop_predictions(keys)


class Schedulable(Protocol):
    """A sequence in the dispatcher's queue, which gets one of these calls as it leaves."""

    def on_scheduled(self, reservation: Reservation) -> None: ...

    def on_error(self, error: RequestError) -> None: ...


@dataclass(slots=True)
class _QueueEntry:
    """What the dispatcher keeps for a waiting sequence."""

    query: RoutingQuery
    prefill_tokens: int
    queue: FairQueue[Schedulable] | None = None
    deadline: asyncio.TimerHandle | None = None
    """Runs while no decode worker could serve the sequence."""

    @property
    def room(self) -> _Room:
        return "flex" if self.query.flex else "decode_only" if self.query.decode_only_tokens else "prefill"

    @property
    def cost(self) -> int:
        """What its tenant is charged in the queue."""
        return self.prefill_tokens or self.query.decode_only_tokens or self.query.length


class Dispatcher:
    """Holds each sequence until the router finds workers for it, and then reserves those."""

    def __init__(self, registry: WorkerRegistry, metrics: GatewayMetrics) -> None:
        self.registry = registry
        self.model_check = ModelCheck(registry)
        self.scales_from_zero = False
        # Totals for the load report. The tokens are interactive ones, as demanded of prefill and as done.
        self.arrivals = self.arriving_tokens = self.prefilled_tokens = 0
        self._metrics = metrics
        self._entries: dict[Schedulable, _QueueEntry] = {}
        # Resumed sequences go before new ones, since their clients are in the middle of a stream.
        self._queues = {
            (room, new): FairQueue[Schedulable]() for room in get_args(_Room) for new in (False, True)
        }
        self._dispatch_pending = False
        self._workers_changed = False
        self._arrived: list[Schedulable] = []

    @property
    def waiting(self) -> int:
        return len(self._entries)

    def waiting_for_prefill(self) -> list[int]:
        """The prefill tokens of each interactive sequence that has a decode worker to go to."""
        return [it.prefill_tokens for it in self._waiting_for("prefill")]

    def waiting_for_decode(self) -> int:
        """The interactive inputs to embed and prompts to score that no decode worker has room for."""
        return sum(len(it.query.request.inputs) for it in self._waiting_for("decode_only"))

    def submit(self, sequence: Schedulable, query: RoutingQuery) -> None:
        entry = self._entries[sequence] = _QueueEntry(query, prefill_demand(query, self.registry.available))
        self._count_queued(query, +1)
        self.arrivals += 1
        self.arriving_tokens += entry.prefill_tokens
        if self._dispatch_pending:  # Room that was freed a moment ago goes to those that came first.
            self._arrived.append(sequence)
        else:
            self._schedule_or_enqueue(sequence)

    def withdraw(self, sequence: Schedulable, *, served: bool = False) -> None:
        if entry := self._entries.pop(sequence, None):
            self._count_queued(entry.query, -1)
            if entry.queue:
                entry.queue.remove(sequence, served=served)
            if entry.deadline:
                entry.deadline.cancel()

    def on_prefill_done(self, reservation: Reservation) -> None:
        if reservation.prefilling:
            reservation.on_prefill_done()
            if reservation.route.prefill and not reservation.flex:
                self.prefilled_tokens += reservation.route.tokens
            self._dispatch_soon()

    def release_start(self, reservation: Reservation) -> None:
        """Frees what a sequence holds only until its first token: prefill room, and its last retry's slot."""
        self.on_prefill_done(reservation)
        if reservation.on_last_retry:
            reservation.end_last_retry()
            self.on_workers_changed()

    def release(self, reservation: Reservation) -> None:
        self.release_start(reservation)
        reservation.release()
        self._dispatch_soon()

    def on_workers_changed(self) -> None:
        self._workers_changed = True
        self._dispatch_soon()

    def _waiting_for(self, room: _Room) -> list[_QueueEntry]:
        return [it for it in self._entries.values() if it.room == room and not it.deadline]

    def _dispatch_soon(self) -> None:
        if not self._dispatch_pending and self._entries:
            self._dispatch_pending = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        try_all, self._workers_changed, self._dispatch_pending = self._workers_changed, False, False
        arrived, self._arrived = self._arrived, []
        for (room, _), queue in self._queues.items():
            for sequence in queue.in_order() if try_all or self._has_room(room) else ():
                if not (try_all or self._has_room(room)):
                    break
                if entry := self._entries.get(sequence):
                    self._try_schedule(sequence, entry)
        for sequence in arrived:
            self._schedule_or_enqueue(sequence)

    def _has_room(self, room: _Room) -> bool:
        workers = self.registry.available
        if room == "decode_only":
            return any(w.has_decode_only_room for w in workers)
        return any(w.has_flex_room if room == "flex" else w.has_prefill_room for w in workers)

    def _schedule_or_enqueue(self, sequence: Schedulable) -> None:
        """Only a sequence that has to wait counts against its tenant's fair share."""
        if (entry := self._entries.get(sequence)) and entry.queue is None:
            self._try_schedule(sequence, entry)
            if self._entries.get(sequence) is entry:
                query = entry.query
                entry.queue = self._queues[entry.room, query.avoid is None]
                entry.queue.add(sequence, query.request.tenant, entry.cost)

    def _try_schedule(self, sequence: Schedulable, entry: _QueueEntry) -> None:
        query, workers = entry.query, self.registry.available
        match route(query, workers):
            case Route() as found:
                self.withdraw(sequence, served=True)
                worker = found.prompt_worker
                cache = "peer" if found.source else "local" if query.likely_pages(worker) else "none"
                self._metrics.routes.labels(worker.role, cache).inc()
                sequence.on_scheduled(Reservation(found, query, workers))
            case UnschedulableReason.TOO_LONG:
                self._fail(sequence, too_long("the prompt and the output are more than any worker can hold"))
            case UnschedulableReason.NO_GRAMMARS:
                message = "no decode worker of this model can apply a grammar, which tools and schemas need"
                self._fail(sequence, unsupported(message, "model"))
            case UnschedulableReason.NO_PROMPT_LOGPROBS:
                message = "no decode worker of this model can score a prompt, which echo with logprobs needs"
                self._fail(sequence, unsupported(message, "echo"))
            case UnschedulableReason.NO_WORKER if entry.deadline is None:
                seconds = WAKE_WAIT_SECONDS if self.scales_from_zero else WORKER_WAIT_SECONDS
                message = f"no decode worker for {query.model} was ready within {seconds:g} s"
                error = RequestError(503, "no_worker", message)
                entry.deadline = asyncio.get_running_loop().call_later(seconds, self._fail, sequence, error)
            case UnschedulableReason.NO_ROOM if entry.deadline:
                entry.deadline.cancel()
                entry.deadline = None

    def _fail(self, sequence: Schedulable, error: RequestError) -> None:
        self.withdraw(sequence)
        sequence.on_error(error)

    def _count_queued(self, query: RoutingQuery, sign: int) -> None:
        if query.flex:
            self._metrics.queued_flex_requests.labels(query.model).inc(sign)
        else:
            self._metrics.queued_requests.labels(query.model).inc(sign)
            self._metrics.queued_tokens.labels(query.model).inc(sign * query.length)
