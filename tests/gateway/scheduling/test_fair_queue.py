"""The order in which tenants' sequences leave the queue."""

import random
from collections import Counter

import pytest

from tercet_gateway.scheduling.fair_queue import FairQueue


@pytest.mark.parametrize("seed", range(5))
def test_tenants_that_keep_asking_get_equal_tokens_each_in_its_own_order(seed):
    chance, queue, served, last = random.Random(seed), FairQueue(), Counter(), {}
    depths, sizes = {"flood": 200, "large": 2, "small": 2}, {"flood": 500, "large": 4000, "small": 100}
    waiting = Counter()
    for step in range(3000):
        for tenant, depth in depths.items():
            while waiting[tenant] < depth:
                waiting[tenant] += 1
                cost = chance.randint(1, sizes[tenant])
                queue.add((tenant, (step, waiting[tenant]), cost), tenant, cost)
        tenant, order, cost = item = next(queue.in_order())
        queue.remove(item, served=True)
        assert order > last.get(tenant, (0, 0))
        last[tenant] = order
        waiting[tenant] -= 1
        served[tenant] += cost
    assert max(served.values()) - min(served.values()) <= 4000


@pytest.mark.parametrize("upset", ["its own backlog is cancelled", "the other's last is served early"])
def test_a_tenant_waits_for_no_tokens_that_were_never_served(upset):
    queue = FairQueue()
    for number in range(100):
        queue.add(("other", number), "other", 10)
    if "cancelled" in upset:
        for number in range(100):
            queue.add(number, "ours", 10)
        for number in range(100):
            queue.remove(number)
    else:
        queue.remove(("other", 99), served=True)
    queue.add("again", "ours", 10)
    assert list(queue.in_order()).index("again") <= 1


def test_a_tenant_that_asks_for_one_thing_at_a_time_still_pays_for_it():
    queue = FairQueue()
    for number in range(100):
        queue.add(number, "other", 10)
    queue.add("large", "ours", 500)
    queue.remove("large", served=True)
    queue.add("next", "ours", 500)
    assert list(queue.in_order()).index("next") == 51
