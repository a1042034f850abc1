"""The plan for replicas of several pods, played out on a cluster that does as each example says."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_operator.controller.replica_plan import Member, Plan, plan
from tercet_operator.status.replicas import Phase

STOPPING, STUCK, UNPLACED, STARTING, READY = Phase
quick = settings(max_examples=300, deadline=None, derandomize=True)
groups = st.lists(st.tuples(st.sampled_from(Phase), st.booleans()), max_size=8).map(
    lambda found: [Member(f"r{n}", *it) for n, it in enumerate(found)]
)
sizes, flags = st.integers(0, 6), st.booleans()


def old(count, phase=READY):
    return [Member(f"old{n}", phase, False) for n in range(count)]


def count(members, *phases):
    return sum(it.phase in phases for it in members)


def after(members, step, name):
    members = [it._replace(phase=STOPPING) if it.name in step.delete else it for it in members]
    current = step.like is None or next(it.current for it in members if it.name == step.like)
    return members + [Member(name, UNPLACED, current)] * step.create


def play(members, wanted, *, broken=False, **options):
    """Each state until nothing changes. With `broken`, the spec's template never becomes ready."""
    for turn in itertools.count():
        assert turn < 200
        yield members
        if (step := plan(members, wanted, **options)) != Plan([]):
            members = after(members, step, f"new{turn}")
            continue
        moving = [
            it for it in members if it.phase != READY and not (broken and it.current and it.phase == STARTING)
        ]
        if not moving:
            return
        it = moving[turn % len(moving)]
        moved = [] if it.phase == STOPPING else [it._replace(phase=Phase(it.phase + 1))]
        members = [each for other in members for each in (moved if other == it else [other])]


@quick
@given(groups, sizes, flags)
def test_any_group_ends_with_the_wanted_replicas_of_the_template(members, wanted, surge):
    *_, last = play(members, wanted, surge=surge)
    assert [it[1:] for it in last] == [(READY, True)] * wanted


@quick
@given(groups, sizes, flags, flags)
def test_no_step_takes_down_a_replica_that_is_needed(members, wanted, surge, held):
    least = wanted if surge or held else wanted - 1
    for before, now in itertools.pairwise(play(members, wanted, surge=surge, held=held)):
        assert count(now, READY) >= min(count(before, READY), least)


@quick
@given(groups, sizes, flags, flags)
def test_no_step_creates_more_than_there_is_room_for(members, wanted, surge, held):
    step = plan(members, wanted, surge=surge, held=held)
    live = count(after(members, step, "new"), UNPLACED, STARTING, READY)
    assert live <= wanted + (math.ceil(wanted / 4) if surge and not held else 0)
    assert all(it.name in step.delete for it in members if it.phase == STUCK)


@quick
@given(groups, sizes, flags, flags)
def test_a_step_that_was_cut_short_loses_no_ready_replica_more(members, wanted, surge, held):
    """The operator may stop after it has created a replica, and before it deletes any."""
    step = plan(members, wanted, surge=surge, held=held)
    half = after(members, step._replace(delete=()), "new")
    whole = after(half, plan(half, wanted, surge=surge, held=held), "newer")
    assert count(whole, READY) == count(after(members, step, "new"), READY)


@quick
@given(groups, sizes, flags)
def test_a_held_group_gets_no_template_that_it_lacks(members, wanted, surge):
    step = plan(members, wanted, surge=surge, held=True)
    assert not step.create or step.like in {it.name for it in members if it.phase != STOPPING}


@quick
@given(st.integers(0, 6), sizes, flags)
def test_only_one_replica_at_a_time_waits_for_nodes(present, wanted, surge):
    assert all(count(members, UNPLACED) <= 1 for members in play(old(present), wanted, surge=surge))


@pytest.mark.parametrize("wanted", range(1, 7))
@pytest.mark.parametrize("surge", [True, False])
def test_a_template_that_never_becomes_ready_costs_one_replica_at_most(wanted, surge):
    *_, last = play(old(wanted), wanted, surge=surge, broken=True)
    assert count(last, READY) == (wanted if surge else wanted - 1)

    reverted = [it._replace(current=not it.current) for it in last]
    *_, last = play(reverted, wanted, surge=surge)
    assert sum(it.name.startswith("old") for it in last) == (wanted if surge else wanted - 1)


def test_without_surge_a_replica_waits_for_the_devices_of_the_one_that_stops():
    assert plan(old(1), 1, surge=False) == Plan(["old0"])
    assert plan(old(1, STOPPING), 1, surge=False) == Plan([])
    assert plan([], 1, surge=False) == Plan([], create=True)


@pytest.mark.parametrize("surge", [True, False])
def test_a_replica_that_is_lost_in_a_stuck_rollout_comes_back_as_it_was(surge):
    members = [*old(1, STUCK), Member("broken", STARTING, True)]
    assert plan(members, 2, surge=surge) == Plan(["old0"], create=True, like="old0")


def test_scaling_down_keeps_the_ready_replicas_and_of_those_the_oldest():
    members = [Member(name, phase, True) for name, phase in zip("abc", (STARTING, READY, READY), strict=True)]
    assert plan(members, 1, surge=True) == Plan(["c", "a"])
