"""Decides which of a group's replicas to delete, and whether to create one. No I/O, clock or memory.

The limits are a Deployment's. With `surge`, a quarter more replicas may exist, and none that is ready goes
until another can take its place. Without it, no extra one exists, and one may be missing.

A replica is created only when the scheduler has placed every pod of the one before. Otherwise two replicas
could each get some of the last free nodes, and wait for each other for ever.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tercet_operator.status.replicas import Phase

_SURGE_SHARE = 0.25


class Member(NamedTuple):
    """What the plan needs to know of one replica."""

    name: str
    phase: Phase
    current: bool
    """Whether it runs the template that the spec gives."""


class Plan(NamedTuple):
    """One step toward the wanted replicas. Create first, since a replica to be deleted may be the model."""

    delete: Sequence[str] = ()
    create: bool = False
    like: str | None = None
    """The replica whose template the new one gets. None: the spec's."""


def plan(members: Sequence[Member], wanted: int, *, surge: bool, held: bool = False) -> Plan:
    """`members` are in order of age, oldest first. While `held`, no pod may get the spec's template."""
    stuck = [it for it in members if it.phase is Phase.STUCK]
    stopping = sum(it.phase is Phase.STOPPING for it in members)
    live = sorted((it for it in members if it.phase > Phase.STUCK), key=lambda it: -it.phase)
    new = [it for it in live if it.current or held][:wanted]
    old = [it for it in live if not (it.current or held)]
    room = wanted + (math.ceil(wanted * _SURGE_SHARE) if surge and not held else 0)
    kept = sorted(new + old, key=lambda it: (-it.phase, not it.current))[:room]

    new, old = [it for it in kept if it.current or held], [it for it in kept if not (it.current or held)]
    needed = old_to_keep(wanted, sum(it.phase is Phase.READY for it in new), surge=surge)
    kept = new + old[:needed]
    staying = {it.name for it in kept}
    delete = [it.name for it in stuck + live if it.name not in staying]

    # A failure takes no step of a rollout, whose template may never become ready.
    lost = next((it for it in stuck if not (it.current or held)), None)
    if lost and len(old) < needed and len(kept) < room:
        return Plan(delete, create=True, like=lost.name)
    # Without surge, the devices of a replica that is stopping are those that the next one needs.
    occupied = len(kept) if surge else len(live) + stopping
    create = len(new) < wanted and occupied < room and all(it.phase > Phase.UNPLACED for it in new)
    if create and held:
        like = next((it.name for it in new + stuck), None)
        return Plan(delete, like is not None, like)
    return Plan(delete, create)


def old_to_keep(wanted: int, ready: int, *, surge: bool) -> int:
    """How many replicas of earlier templates must stay, while `ready` of the spec's template are ready."""
    return max(wanted - ready - (0 if surge else 1), 0)
