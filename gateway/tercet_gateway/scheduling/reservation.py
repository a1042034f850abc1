"""Counts a routed sequence against its workers, before they can report it themselves."""

import itertools
from collections.abc import Sequence

from tercet_gateway.routing.prefix_index import PromptKeys
from tercet_gateway.routing.router import Route, keys_on
from tercet_gateway.routing.worker_state import InflightLoad, WorkerState
from tercet_gateway.types.request import EngineRequest
from tercet_proto.keys import PAGE_TOKENS

_WEAR_TURNS = 32
"""Wear is remembered for about so many requests a worker."""
_turns = itertools.count(1)


class Reservation:
    def __init__(
        self,
        route: Route,
        request: EngineRequest,
        keys: PromptKeys,
        workers: Sequence[WorkerState],
        *,
        on_trial: bool = False,
    ) -> None:
        self.on_trial = on_trial
        route.decode.suspects |= {request.flex} if on_trial else set()
        self.route = route
        self.flex = request.flex
        self.reading = True
        self._keys = {w: keys_on(w, request.model, keys) for w in (route.decode, route.prefill) if w}
        for worker, wanted in self._keys.items():
            peers = [w for w in workers if w.role == worker.role]
            for peer in peers:
                peer.recent_cache_writes *= 1 - 1 / (_WEAR_TURNS * len(peers))
            worker.recent_cache_writes += (len(wanted) - worker.prefix_index.likely(wanted)) * PAGE_TOKENS
            worker.prefix_index.expect(wanted)
            worker.last_picked = next(_turns)
        self._share(route.decode).sequences += 1
        self._count_prompt(+1)

    def on_prefill_done(self) -> None:
        if self.reading:
            self.reading = False
            self._count_prompt(-1)
            for worker, keys in self._keys.items():
                if worker.engine == "tercet":
                    worker.prefix_index.settle(keys)
            self._keys = {}

    def end(self) -> None:
        """Call it once."""
        self.on_prefill_done()
        self._share(self.route.decode).sequences -= 1

    def _count_prompt(self, sign: int) -> None:
        route = self.route
        self._share(route.decode).unread += sign
        self._share(route.prompt_worker).tokens += sign * route.tokens
        if route.prefill:
            self._share(route.prefill).sequences += sign

    def _share(self, worker: WorkerState) -> InflightLoad:
        return worker.inflight_flex if self.flex else worker.inflight
