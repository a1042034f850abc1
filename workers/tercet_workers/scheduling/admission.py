"""Which sequences hold hot pages and which wait: admission, growth and parking, for both classes of work.

A parked sequence's full pages stay cached, and move down like any others. It finds them again by their keys.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.scheduling.model_scheduler import ModelPriority
from tercet_workers.scheduling.overflow import OverflowLayout
from tercet_workers.scheduling.page_pool import PagePool
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus
from tercet_workers.scheduling.starvation import StarvationGuard
from tercet_workers.scheduling.tenant_queue import TenantQueue, preemption_victim

_RESERVE_PAGES = 16


@dataclass(slots=True)
class AdmissionChanges:
    """No sequence is admitted and then preempted in one step."""

    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class SequenceAdmission:
    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        stored: Container[bytes] = (),
        folding: OverflowLayout | None = None,
    ) -> None:
        """At most `seats` sequences hold pages. `stored` has the keys in the tiers below."""
        self.pool = pool
        self.folding = folding
        self.waiting = TenantQueue()
        self.flex_waiting = TenantQueue()
        self.active: list[Sequence] = []  # Oldest first.
        self.folded: Sequence | None = None
        self._max_sequences = max_sequences
        self._stored = stored
        self._starvation = StarvationGuard()
        self._flex = 0
        self._demand = 0

    @property
    def has_flex(self) -> bool:
        return self._flex > 0

    @property
    def interactive(self) -> list[Sequence]:
        return [it for it in self.active if not it.preemptible]

    @property
    def steady(self) -> bool:
        """The next step will admit nobody, preempt nobody, and not be a folded one."""
        return not (self.waiting or self.flex_waiting or self.folded) and self.pool.ready >= len(self.active)

    @property
    def priority(self) -> ModelPriority:
        """The most urgent thing that the model's weights are wanted for."""
        preemptible = {
            it.preemptible for it in self.active if it.status is SequenceStatus.RUNNING and it.pending
        }
        if self.waiting or False in preemptible:
            return ModelPriority.INTERACTIVE
        if self.flex_waiting or preemptible:
            return ModelPriority.FLEX
        return ModelPriority.SOON if any(it.waiting_for_kv for it in self.active) else ModelPriority.NONE

    @property
    def wanted_ready(self) -> int:
        """Cached pages should move down until the pool has this many ready."""
        return self._demand + max(min(self.pool.size // 8, _RESERVE_PAGES), 2 * len(self.active))

    def flex_pages(self) -> int:
        """How many pages parking all flex work would make available."""
        held = set[int]().union(*(it.pages for it in self.active if it.preemptible))
        return len(held.difference(*(it.pages for it in self.interactive)))

    def runnable(self, *, preemptible: bool) -> list[Sequence]:
        return [it for it in self.active if it.preemptible is preemptible and it.runnable]

    def add(self, sequence: Sequence, now: float) -> None:
        """At its longest, the sequence must fit in the pool alone: folded, if it is flex."""
        sequence.preemptible, sequence.progress_time = sequence.flex, now
        self._flex += sequence.flex
        self._queue(sequence).add(sequence)

    def remove(self, sequence: Sequence, status: SequenceStatus = SequenceStatus.FINISHED_ABORTED) -> None:
        """Safe in any stage, and more than once."""
        if sequence.status is SequenceStatus.WAITING:
            self._queue(sequence).remove(sequence)
        elif sequence.status in (SequenceStatus.WAITING_FOR_KV, SequenceStatus.RUNNING):
            self._deactivate(sequence)
        else:
            return
        sequence.status = status
        self._flex -= sequence.flex
        self._starvation.forget(sequence)

    def begin(self, changes: AdmissionChanges, now: float) -> None:
        """Give a page to each stream that has filled its last. If none is ready yet, it sits out a step."""
        self._demand = 0
        if self._flex:
            self._promote(now)
        for sequence in sorted((it for it in self.active if it.missing_pages), key=lambda it: it.preemptible):
            while sequence.status is SequenceStatus.RUNNING and not self.pool.available:
                self.preempt(changes, preemption_victim(self.active))
            if sequence.status is SequenceStatus.RUNNING and self.pool.ready:
                sequence.pages.append(self.pool.allocate())

    def next(self, *, preemptible: bool) -> Sequence | None:
        """Whose turn it is in a class. Only one sequence is folded at a time."""
        if not (line := self.flex_waiting if preemptible else self.waiting):
            return None
        peers = (it for it in self.active if it.preemptible is preemptible)
        return line.next(peers, lambda it: not (self.folded and self._overflows(it)))

    def admit(self, changes: AdmissionChanges, sequence: Sequence, *, can_run: bool) -> bool:
        """Reserve its pages, if that leaves every stream room for one more. Flex work makes way for others.

        Without `can_run`, a prompt with nothing to receive stays out: another may be computing its prefix.
        """
        pool, keys = self.pool, sequence.keys(sequence.reusable_pages)
        folding = self.folding if self._overflows(sequence) else None
        found = [] if folding else pool.find(keys)
        lacks = len(found) < len(keys)
        offered = sequence.wants_handoff or len(found) < sequence.source_pages
        receives = bool(folding) or (lacks and (offered or keys[len(found)] in self._stored))
        if not (can_run or receives):
            return False
        fresh = folding.pages_for(sequence) if folding else sequence.missing_pages - len(found)
        needed = fresh + sum(
            it.generates for it in (self.active if sequence.preemptible else self.interactive)
        )
        while len(self.active) >= self._max_sequences or needed + pool.cost(found) > pool.available:
            if sequence.preemptible or not (victim := preemption_victim(self.active)).preemptible:
                return False
            self.preempt(changes, victim)
        if (demand := needed + pool.ready_cost(found)) > pool.ready:
            self._demand = demand
            return False
        self._queue(sequence).remove(sequence, served=True)
        pool.hold(found)
        sequence.pages = found + [pool.allocate() for _ in range(fresh)]
        sequence.computed = len(found) * PAGE_TOKENS
        sequence.wants_handoff &= lacks
        sequence.status = SequenceStatus.WAITING_FOR_KV if receives else SequenceStatus.RUNNING
        if folding:
            self.folded, sequence.folded = sequence, True
        self.active.append(sequence)
        changes.admitted.append(sequence)
        return True

    def preempt(self, changes: AdmissionChanges, sequence: Sequence) -> None:
        self._deactivate(sequence)
        sequence.status = SequenceStatus.WAITING
        self._queue(sequence).add(sequence, first=True)
        changes.preempted.append(sequence)

    def on_page_loaded(self, sequence: Sequence) -> None:
        """The next page of a receiving sequence has been verified and written."""
        self._advance(sequence, sequence.computed + PAGE_TOKENS)

    def on_load_done(self, sequence: Sequence) -> None:
        """Whatever has not arrived is computed here."""
        sequence.status = SequenceStatus.RUNNING
        sequence.wants_handoff, sequence.source_pages = False, 0
        sequence.handoff_tail = sequence.pending

    def computed(self, sequence: Sequence, end: int, now: float) -> None:
        if sequence.flex:
            self._starvation.ran(sequence, sequence.computed, end, now)
        self._advance(sequence, end)

    def trim(self, sequence: Sequence) -> None:
        """Give back the pages that a rejected draft took."""
        if (unused := sequence.missing_pages) < 0:
            self.pool.free(sequence.pages[unused:])
            sequence.pages = sequence.pages[:unused]

    def check(self) -> None:
        self.pool.check(page for sequence in self.active for page in sequence.pages)

    def _queue(self, sequence: Sequence) -> TenantQueue:
        return self.flex_waiting if sequence.preemptible else self.waiting

    def _overflows(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > self.pool.size * PAGE_TOKENS

    def _promote(self, now: float) -> None:
        running = [
            it for it in self.active if it.preemptible and it.status is SequenceStatus.RUNNING and it.pending
        ]
        holding = any(it.preemptible for it in self.active)
        sequence = self._starvation.starving(running, None if holding else self.next(preemptible=True), now)
        if sequence and sequence.status is SequenceStatus.WAITING:
            self.flex_waiting.remove(sequence, served=True)
            self.waiting.add(sequence)
        if sequence:
            self._starvation.promote(sequence)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        start, stop = sequence.computed // PAGE_TOKENS, computed // PAGE_TOKENS
        sequence.computed = computed
        if start < stop and not sequence.folded:
            for page, key in zip(sequence.pages[start:stop], sequence.keys(stop, start), strict=True):
                self.pool.set_key(page, key)

    def _deactivate(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        self.pool.free(sequence.pages)
        sequence.pages = []  # A new list: a step may still be reading the old one.
        sequence.computed = sequence.handoff_tail = 0
        sequence.token_deadline = 0.0
        if sequence.folded:
            self.folded, sequence.folded = None, False
