"""Who is let in, as a pure decision."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_core.settings.process import QueueSettings
from tercet_gateway.tenants.admission import AdmissionController, QueueSize
from tercet_gateway.types.errors import RequestError


def bounded(**bounds):
    admission = AdmissionController()
    admission.bounds = QueueSettings(**bounds)
    return admission


def let_in(admission, tenant, tokens=1, *, flex=False, now=0.0):
    ticket = None
    try:
        ticket = admission.enter(tenant, now)
        admission.reserve(ticket, QueueSize(1, tokens), now, flex=flex)
    except RequestError as error:
        assert error.status == 429 and 1 <= error.retry_seconds <= 30
        return ticket and admission.leave(ticket)
    if not flex:
        admission.admit(ticket, now)
    return ticket


def fill(admission, tenant, **request):
    return len(list(iter(lambda: let_in(admission, tenant, **request), None)))


@pytest.mark.parametrize("bounds", [{"requests": 64}, {"tokens": 640}])
def test_flex_is_refused_first_and_a_greedy_tenant_leaves_room(bounds):
    admission = bounded(**bounds)
    assert fill(admission, "night", tokens=10, flex=True) == 24
    assert fill(admission, "other night", tokens=10, flex=True) == 4
    assert fill(admission, "greedy", tokens=10) == 20
    assert fill(admission, "third night", tokens=10, flex=True) == 0
    assert [fill(admission, name, tokens=10) for name in "abcdef"] == [8, 4, 2, 1, 1, 0]


@pytest.mark.parametrize("flex", [False, True])
def test_one_request_larger_than_the_queue_is_served_and_leaves_room(flex):
    admission = bounded(tokens=100)
    ticket = let_in(admission, "a", 5000, flex=flex)
    assert ticket and let_in(admission, "b", 10) and not let_in(admission, "c", 5000, flex=flex)
    admission.release(ticket)
    assert let_in(admission, "c", 5000, flex=flex)


def test_the_tenants_under_one_key_leave_room_for_each_other_and_for_other_keys():
    admission = bounded(requests=64)
    assert fill(admission, "acme/greedy") == 48
    assert sum(fill(admission, f"acme/{number}") for number in range(20)) == 8
    assert fill(admission, "beta") == 4


def test_a_long_wait_refuses_only_that_tenant_and_not_while_the_pool_wakes():
    admission = bounded(wait_seconds=60)
    tickets = [let_in(admission, "a") for _ in range(100)]
    assert let_in(admission, "a", now=9)
    for ticket in tickets[50:60]:
        admission.release(ticket)
    assert not let_in(admission, "a", now=10) and let_in(admission, "b", now=10)
    admission.estimates_wait = False
    assert let_in(admission, "a", now=10)
    admission.estimates_wait = True
    for ticket in tickets[60:70]:
        admission.release(ticket)
    assert let_in(admission, "a", now=10)


def test_a_cap_counts_running_requests_and_every_part_of_a_keys_owner():
    admission = AdmissionController()
    admission.caps = {"acme": 2, "other/web": 1}
    first, _ = let_in(admission, "acme/web"), let_in(admission, "acme")
    admission.release(first)
    assert not let_in(admission, "acme/batch")
    assert [bool(let_in(admission, f"other/{part}")) for part in ("web", "web", "batch")] == [
        True,
        False,
        True,
    ]
    admission.leave(first)
    assert let_in(admission, "acme/batch")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "a/x", "b", "serve", "leave"]), st.integers(1, 60), st.booleans()),
        max_size=80,
    )
)
def test_the_bounds_always_hold_and_nothing_is_left(steps):
    admission, tickets = bounded(requests=8, tokens=200), []
    for action, number, flex in steps:
        if action == "serve" and tickets:
            admission.release(tickets[number % len(tickets)])
        elif action == "leave" and tickets:
            admission.leave(tickets.pop(number % len(tickets)))
        elif ticket := let_in(admission, action, number, flex=flex):
            tickets.append(ticket)
        assert admission.waiting.requests == sum(it.size.requests for it in tickets) <= 8
        assert admission.waiting.tokens == sum(it.size.tokens for it in tickets) <= 200
    for ticket in tickets:
        admission.leave(ticket)
    assert admission.waiting == QueueSize() and not admission._accounts
