"""Counts a routed sequence against its workers at once, because their own load reports lag."""

import itertools
from collections.abc import Sequence

from tercet_gateway.routing.query import Route, RoutingQuery
from tercet_gateway.routing.worker_state import InflightLoad, WorkerState
from tercet_proto.keys import PAGE_TOKENS

_CACHE_WRITE_WINDOW = 32
"""`recent_cache_writes` decays over about this many requests per worker."""
_picks = itertools.count(1)


class Reservation:
    """The load and the predicted pages that one sequence adds to the workers of its route."""

    def __init__(self, route: Route, query: RoutingQuery, workers: Sequence[WorkerState]) -> None:
        self.route = route
        self.flex = query.flex
        self.prefilling = True
        self.on_last_retry = query.retry.on_last_retry
        if self.on_last_retry:
            route.decode.last_retries.add(self.flex)
        self._keys = {w: query.keys_on(w) for w in (route.decode, route.prefill) if w}
        for worker, keys in self._keys.items():
            peers = [w for w in workers if w.role == worker.role]
            for peer in peers:
                peer.recent_cache_writes *= 1 - 1 / (_CACHE_WRITE_WINDOW * len(peers))
            worker.recent_cache_writes += (len(keys) - worker.prefix_index.likely(keys)) * PAGE_TOKENS
            worker.prefix_index.predict(keys)
            worker.last_picked = next(_picks)
        self._load(route.decode).sequences += 1
        self._count_prompt(+1)

    def on_prefill_done(self) -> None:
        if self.prefilling:
            self.prefilling = False
            self._count_prompt(-1)
            for worker, keys in self._keys.items():
                if worker.capabilities.reports_cache:
                    worker.prefix_index.drop_predictions(keys)
            self._keys = {}

    def release(self) -> None:
        """Call it once."""
        self.on_prefill_done()
        self._load(self.route.decode).sequences -= 1

    def _count_prompt(self, sign: int) -> None:
        route = self.route
        self._load(route.decode).prefilling += sign
        self._load(route.prompt_worker).tokens += sign * route.tokens
        if route.prefill:
            self._load(route.prefill).sequences += sign

    def _load(self, worker: WorkerState) -> InflightLoad:
        return worker.inflight_flex if self.flex else worker.inflight
