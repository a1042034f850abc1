"""Pins in the page pool, under a random mix of everything else that happens to pages."""

import copy
import random
from itertools import chain

import pytest

from support.scheduling import check_pool
from tercet_workers.scheduling.page_pool import PagePool

SIZE = 10


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_ready_page_can_be_allocated_and_none_of_them_is_pinned(seed, offloads):
    chance, pool, held, pinned = random.Random(seed), PagePool(SIZE, offloads=offloads), [], []
    for _ in range(300):
        key = bytes([chance.randrange(2 * SIZE)])
        match chance.randrange(8):
            case 0 if pool.ready:
                held.append(pool.allocate())
                if chance.random() < 0.7:
                    pool.set_key(held[-1], key)
            case 1:
                pool.hold(found := pool.find([key]))
                held += found
            case 2 if held:
                pool.free([held.pop(chance.randrange(len(held)))])
            case 3 if len(pinned) < 3:
                pinned.append(chance.sample(range(SIZE), 2))
                pool.pin(pinned[-1])
            case 4 if pinned:
                pool.unpin(pinned.pop(0))
            case 5:
                pool.retain([key])
            case 6:
                pool.end_retention([key], offload_first=chance.random() < 0.5)
            case 7:
                assert all(map(pool.mark_offloaded, pool.next_to_offload(2)))
        check_pool(pool, held, chain(*pinned))
        trial = copy.deepcopy(pool)
        allocated = {trial.allocate() for _ in range(pool.ready)}
        assert len(allocated) == pool.ready == pool.ready_among(range(SIZE))
        assert allocated.isdisjoint([*held, *chain(*pinned)])


def test_a_page_that_is_wanted_again_during_its_offload_stays():
    pool, keys = PagePool(3, offloads=True), [b"a", b"b", b"c"]
    for key in keys:
        pool.set_key(page := pool.allocate(), key)
        pool.free([page])
    assert pool.next_to_offload(3) == keys
    pool.hold(pool.find([b"a"]))
    pool.retain([b"b"])
    assert [pool.mark_offloaded(key) for key in keys] == [False, False, True]
