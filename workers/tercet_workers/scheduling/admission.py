"""Decides which sequences hold hot pages and which wait: admission, growth and preemption.

A preempted sequence's full pages stay cached and are offloaded like any others. It finds them again by key.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.scheduling.fairness import StarvationGuard, TenantQueue, preemption_victim
from tercet_workers.scheduling.model_scheduler import ModelPriority
from tercet_workers.scheduling.overflow import OverflowLayout, OverflowPlanner
from tercet_workers.scheduling.page_pool import PagePool
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus

_RESERVE_PAGES = 16


@dataclass(slots=True)
class AdmissionChanges:
    """The sequences that gained or lost their pages. None is admitted and then preempted in one step."""

    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class SequenceAdmission:
    """The waiting queues and the active sequences of one model, for interactive and for flex work."""

    def __init__(
        self, pool: PagePool, max_active: int, offloaded: Container[bytes] = (), layers: int = 1
    ) -> None:
        """`offloaded` has the keys in the lower tiers. The model's `layers` decide the overflow layout."""
        self.pool = pool
        self.overflow = OverflowPlanner(OverflowLayout(pool.size, layers))
        self.waiting = TenantQueue()
        self.flex_waiting = TenantQueue()
        self.active: list[Sequence] = []  # Oldest first.
        self._max_active = max_active
        self._offloaded = offloaded
        self._starvation = StarvationGuard()
        self.flex_count = 0
        self._demand = 0
        """How many ready pages the next waiting sequence needs, if that is all that keeps it out."""

    @property
    def interactive(self) -> list[Sequence]:
        return [it for it in self.active if not it.preemptible]

    @property
    def steady(self) -> bool:
        """True if the next step will admit nobody, preempt nobody, and not be an overflow step."""
        changing = self.waiting or self.flex_waiting or self.overflow.sequence
        return not changing and self.pool.ready >= len(self.active)

    @property
    def priority(self) -> ModelPriority:
        """The most urgent work that needs the model's weights."""
        kinds = {it.preemptible for it in self.active if it.status is SequenceStatus.RUNNING and it.pending}
        if self.waiting or False in kinds:
            return ModelPriority.INTERACTIVE
        if self.flex_waiting or kinds:
            return ModelPriority.FLEX
        return ModelPriority.SOON if any(it.waiting_for_kv for it in self.active) else ModelPriority.NONE

    def wanted_ready(self) -> int:
        """How many ready pages offloading should provide."""
        return self._demand + max(min(self.pool.size // 8, _RESERVE_PAGES), 2 * len(self.active))

    def flex_pages(self) -> int:
        """How many pages preempting all flex work would make available."""
        held = set[int]().union(*(it.pages for it in self.active if it.preemptible))
        return len(held.difference(*(it.pages for it in self.interactive)))

    def runnable(self, *, preemptible: bool) -> list[Sequence]:
        return [it for it in self.active if it.preemptible is preemptible and it.runnable]

    def add(self, sequence: Sequence, now: float) -> None:
        """Queue a sequence. At its longest it must fit in the pool alone, with overflow if it is flex."""
        sequence.preemptible, sequence.progress_time = sequence.flex, now
        self.flex_count += sequence.flex
        self._queue(sequence).add(sequence)

    def remove(self, sequence: Sequence, status: SequenceStatus = SequenceStatus.FINISHED_ABORTED) -> None:
        """Finish a sequence and free its pages. Safe in any status, and more than once."""
        if sequence.status is SequenceStatus.WAITING:
            self._queue(sequence).remove(sequence)
        elif sequence.status in (SequenceStatus.WAITING_FOR_KV, SequenceStatus.RUNNING):
            self._deactivate(sequence)
        else:
            return
        sequence.status = status
        self.flex_count -= sequence.flex
        self._starvation.forget(sequence)

    def begin_step(self, changes: AdmissionChanges, now: float) -> None:
        """Give a page to each sequence that has filled its last. If none is ready yet, it skips the step."""
        self._demand = 0
        if self.flex_count:
            self._promote_starving(now)
        for sequence in sorted((it for it in self.active if it.missing_pages), key=lambda it: it.preemptible):
            while sequence.status is SequenceStatus.RUNNING and not self.pool.available:
                self.preempt(changes, preemption_victim(self.active))
            if sequence.status is SequenceStatus.RUNNING and self.pool.ready:
                sequence.pages.append(self.pool.allocate())

    def next(self, *, preemptible: bool) -> Sequence | None:
        """The waiting sequence of that class to admit next."""
        if not (queue := self.flex_waiting if preemptible else self.waiting):
            return None
        peers = (it for it in self.active if it.preemptible is preemptible)
        return queue.next(peers, self.overflow.can_admit)

    def admit(self, changes: AdmissionChanges, sequence: Sequence, *, can_run: bool) -> bool:
        """Reserve its pages, if that leaves every stream room for one more. This may preempt flex work.

        Without `can_run`, a prompt with no KV to load keeps waiting: another may be computing its prefix.
        """
        pool, keys = self.pool, sequence.keys(sequence.reusable_pages)
        overflows = self.overflow.applies_to(sequence)
        found = [] if overflows else pool.find(keys)
        lacks = len(found) < len(keys)
        offered = sequence.wants_handoff or len(found) < sequence.source_pages
        loads = overflows or (lacks and (offered or keys[len(found)] in self._offloaded))
        if not (can_run or loads):
            return False
        fresh = self.overflow.layout.pages_for(sequence) if overflows else sequence.missing_pages - len(found)
        if not self._make_room(changes, sequence, fresh, found):
            return False
        self._queue(sequence).remove(sequence, served=True)
        pool.hold(found)
        sequence.pages = found + [pool.allocate() for _ in range(fresh)]
        sequence.computed = len(found) * PAGE_TOKENS
        sequence.wants_handoff &= lacks
        sequence.status = SequenceStatus.WAITING_FOR_KV if loads else SequenceStatus.RUNNING
        if overflows:
            self.overflow.admit(sequence)
        self.active.append(sequence)
        changes.admitted.append(sequence)
        return True

    def preempt(self, changes: AdmissionChanges, sequence: Sequence) -> None:
        self._deactivate(sequence)
        sequence.status = SequenceStatus.WAITING
        self._queue(sequence).add(sequence, first=True)
        changes.preempted.append(sequence)

    def on_page_loaded(self, sequence: Sequence) -> None:
        """Record that the next page of a sequence that waits for KV has been verified and written."""
        self._advance(sequence, sequence.computed + PAGE_TOKENS)

    def on_load_done(self, sequence: Sequence) -> None:
        """Let the sequence run. It computes whatever was not loaded."""
        sequence.status = SequenceStatus.RUNNING
        sequence.wants_handoff, sequence.source_pages = False, 0
        sequence.handoff_tail = sequence.pending

    def on_computed(self, sequence: Sequence, end: int, now: float) -> None:
        if sequence.flex:
            self._starvation.on_computed(sequence, sequence.computed, end, now)
        self._advance(sequence, end)

    def trim(self, sequence: Sequence) -> None:
        """Free the pages that a rejected draft took."""
        if (unused := sequence.missing_pages) < 0:
            self.pool.free(sequence.pages[unused:])
            sequence.pages = sequence.pages[:unused]

    def _queue(self, sequence: Sequence) -> TenantQueue:
        return self.flex_waiting if sequence.preemptible else self.waiting

    def _make_room(self, changes: AdmissionChanges, sequence: Sequence, fresh: int, found: list[int]) -> bool:
        """Preempt flex work as needed. Returns whether `fresh` pages can be allocated beside the `found`."""
        pool, streams = self.pool, self.active if sequence.preemptible else self.interactive
        needed = fresh + sum(it.generates for it in streams)
        while len(self.active) >= self._max_active or needed + pool.available_among(found) > pool.available:
            if sequence.preemptible or not (victim := preemption_victim(self.active)).preemptible:
                return False
            self.preempt(changes, victim)
        if (demand := needed + pool.ready_among(found)) > pool.ready:
            self._demand = demand
            return False
        return True

    def _promote_starving(self, now: float) -> None:
        flex = [it for it in self.active if it.preemptible]
        running = [it for it in flex if it.status is SequenceStatus.RUNNING and it.pending]
        if sequence := self._starvation.starving(running, None if flex else self.next(preemptible=True), now):
            if sequence.status is SequenceStatus.WAITING:
                self.flex_waiting.remove(sequence, served=True)
                self.waiting.add(sequence)
            self._starvation.promote(sequence)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        start, stop = sequence.computed // PAGE_TOKENS, computed // PAGE_TOKENS
        sequence.computed = computed
        if start < stop and not sequence.overflows:
            for page, key in zip(sequence.pages[start:stop], sequence.keys(stop, start), strict=True):
                self.pool.set_key(page, key)

    def _deactivate(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        self.pool.free(sequence.pages)
        self.overflow.release(sequence)
        sequence.pages = []  # A new list: a step may still be reading the old one.
        sequence.computed = sequence.handoff_tail = 0
        sequence.token_deadline = 0.0
