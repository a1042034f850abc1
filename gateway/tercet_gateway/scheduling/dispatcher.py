"""The queues in front of the workers.

Interactive sequences leave as prefill workers get room, and flex ones as decode workers do. One that needs no
room does not wait for those that do. Everything runs on the event loop, and nothing here awaits.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.load_report import WAKE_WAIT_SECONDS
from tercet_gateway.clients.base import WorkerClient
from tercet_gateway.clients.registry import WorkerRegistry
from tercet_gateway.routing.prefix_index import PromptKeys
from tercet_gateway.routing.router import (
    RetryHints,
    Route,
    UnschedulableReason,
    can_decode,
    keys_on,
    prefill_demand,
    route,
)
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.scheduling.fair_queue import FairQueue
from tercet_gateway.scheduling.model_check import ModelCheck
from tercet_gateway.scheduling.reservation import Reservation
from tercet_gateway.types.errors import RequestError, too_long, unsupported
from tercet_gateway.types.request import EngineRequest

WORKER_WAIT_SECONDS = 30.0
"""How long a sequence waits while there is no decode worker that could serve it, unless the pool wakes."""


class Schedulable(Protocol):
    request: EngineRequest
    prefer: WorkerState | None
    avoid: WorkerState | None
    kv_source: WorkerState | None

    @property
    def suspect(self) -> bool: ...

    @property
    def output(self) -> Sequence[int]: ...

    def placed(self, booking: Reservation, link: WorkerClient) -> None: ...

    def on_error(self, error: RequestError) -> None: ...


@dataclass(slots=True)
class _QueueEntry:
    keys: PromptKeys
    demand: int
    """The tokens that it would ask of a prefill worker."""
    queue: FairQueue[Schedulable] | None = None
    deadline: asyncio.TimerHandle | None = None


class Dispatcher:
    def __init__(self, registry: WorkerRegistry, metrics: GatewayMetrics) -> None:
        self.wakes = False
        self.arrivals = 0
        self.arriving_tokens = 0
        """Those that a prefill worker would be asked to read, if there were one. Flex work is left out."""
        self.read_tokens = 0
        self.model_check = ModelCheck(registry)
        self._registry = registry
        self._metrics = metrics
        self._places: dict[Schedulable, _QueueEntry] = {}
        # By class, and by whether they are new. One that lost its worker has a client in mid-answer.
        self._queues = {
            (flex, new): FairQueue[Schedulable]() for flex in (False, True) for new in (False, True)
        }
        self._scheduled = False
        self._workers_changed = False
        self._arrived: list[Schedulable] = []

    @property
    def waiting(self) -> int:
        return len(self._places)

    def waiting_for_prefill(self) -> list[int]:
        """The tokens of each interactive sequence that has a decode worker to go to, and so no deadline."""
        places = (place for waiter, place in self._places.items() if not waiter.request.flex)
        return [place.demand for place in places if place.deadline is None]

    def submit(self, waiter: Schedulable) -> None:
        request = waiter.request
        keys = PromptKeys(request.tenant, [*request.prompt, *waiter.output])
        demand = (
            0 if request.flex or waiter.prefer else prefill_demand(request, keys, self._registry.available)
        )
        place = self._places[waiter] = _QueueEntry(keys, demand)
        self._count(waiter, place, +1)
        self.arrivals += 1
        self.arriving_tokens += demand
        # Room that was freed a moment ago belongs to those who came first.
        if self._scheduled:
            self._arrived.append(waiter)
        else:
            self._arrive(waiter)

    def withdraw(self, waiter: Schedulable, *, served: bool = False) -> None:
        if place := self._places.pop(waiter, None):
            self._count(waiter, place, -1)
            if place.queue:
                place.queue.remove(waiter, served=served)
            if place.deadline:
                place.deadline.cancel()

    def on_prefill_done(self, booking: Reservation) -> None:
        if booking.reading:
            booking.on_prefill_done()
            if booking.route.prefill and not booking.flex:
                self.read_tokens += booking.route.tokens
            self._schedule()

    def began(self, booking: Reservation) -> None:
        """It has had a token."""
        self.on_prefill_done(booking)
        if booking.on_trial:
            booking.on_trial = False
            booking.route.decode.suspects.discard(booking.flex)
            self.workers_changed()

    def can_serve(self, request: EngineRequest) -> bool:
        return any(can_decode(worker, request) for worker in self._registry.available)

    def is_up(self, worker: WorkerState) -> bool:
        """Whether that very process serves. A vLLM server does not say which process it is."""
        same = (it for it in self._registry.available if it.instance == worker.instance)
        return worker.engine == "tercet" and any(it.address == worker.address for it in same)

    def release(self, booking: Reservation) -> None:
        self.began(booking)
        booking.end()
        self._schedule()

    def workers_changed(self) -> None:
        self._workers_changed = True
        self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled and self._places:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        everyone, self._workers_changed, self._scheduled = self._workers_changed, False, False
        arrived, self._arrived = self._arrived, []
        for (flex, _), queue in self._queues.items():
            for waiter in queue.in_order() if everyone or self._has_room(flex=flex) else ():
                if not (everyone or self._has_room(flex=flex)):
                    break
                if place := self._places.get(waiter):
                    self._try(waiter, place)
        for waiter in arrived:
            self._arrive(waiter)

    def _has_room(self, *, flex: bool) -> bool:
        return any(worker.has_flex_room if flex else worker.has_room for worker in self._registry.available)

    def _arrive(self, waiter: Schedulable) -> None:
        """Only one that has to wait counts against its tenant's share."""
        if (place := self._places.get(waiter)) and place.queue is None:
            self._try(waiter, place)
            if self._places.get(waiter) is place:
                request = waiter.request
                place.queue = self._queues[request.flex, waiter.avoid is None]
                place.queue.add(waiter, request.tenant, place.demand or place.keys.length)

    def _try(self, waiter: Schedulable, place: _QueueEntry) -> None:
        request, workers = waiter.request, self._registry.available
        past = RetryHints(waiter.avoid, waiter.kv_source, waiter.suspect)
        match route(request, place.keys, workers, prefer=waiter.prefer, past=past):
            case Route() as found:
                self.withdraw(waiter, served=True)
                self._count_route(found, request, place.keys)
                booking = Reservation(found, request, place.keys, workers, on_trial=past.suspect)
                waiter.placed(booking, self._registry.client(found.decode))
            case UnschedulableReason.TOO_LONG:
                self._refuse(waiter, too_long("the prompt and the output are more than any worker can hold"))
            case UnschedulableReason.NO_GRAMMARS:
                message = "no decode worker of this model can apply a grammar, which tools and schemas need"
                self._refuse(waiter, unsupported(message, "model"))
            case UnschedulableReason.NO_WORKER if place.deadline is None:
                seconds = WAKE_WAIT_SECONDS if self.wakes else WORKER_WAIT_SECONDS
                loop = asyncio.get_running_loop()
                place.deadline = loop.call_later(seconds, self._give_up, waiter, seconds)
            case UnschedulableReason.NO_ROOM if place.deadline:
                place.deadline.cancel()
                place.deadline = None

    def _give_up(self, waiter: Schedulable, seconds: float) -> None:
        message = f"no decode worker for {waiter.request.model} was ready within {seconds:g} s"
        self._refuse(waiter, RequestError(503, "no_worker", message))

    def _refuse(self, waiter: Schedulable, error: RequestError) -> None:
        self.withdraw(waiter)
        waiter.on_error(error)

    def _count(self, waiter: Schedulable, place: _QueueEntry, sign: int) -> None:
        metrics, model = self._metrics, waiter.request.model
        if waiter.request.flex:
            metrics.queued_flex_requests.labels(model).inc(sign)
        else:
            metrics.queued_requests.labels(model).inc(sign)
            metrics.queued_tokens.labels(model).inc(sign * place.keys.length)

    def _count_route(self, found: Route, request: EngineRequest, keys: PromptKeys) -> None:
        reader = found.prompt_worker
        local = reader.prefix_index.likely(keys_on(reader, request.model, keys))
        self._metrics.routes.labels(
            reader.role, "peer" if found.source else "local" if local else "none"
        ).inc()
