"""A scheduler with no worker around it, and checks that every KV page is accounted for."""

from collections import Counter
from itertools import chain

from tercet_workers.scheduling.admission import SequenceAdmission
from tercet_workers.scheduling.page_pool import PagePool
from tercet_workers.scheduling.scheduler import Scheduler


def scheduler_of(pages, limits, budget):
    return Scheduler(SequenceAdmission(PagePool(pages), limits.sequences), limits, budget)


def check_pool(pool, held, pinned=()):
    """`held` has the pages of every sequence, and `pinned` those of every copy."""
    cached = [*pool._evictable, *pool._dirty, *pool._retained]
    assert pool._holders == Counter(held), "the pages held are not those of the sequences"
    assert pool._pins == Counter(pinned), "the pages pinned are not those being copied"
    states = sorted([*pool._free, *cached, *pool._holders])
    assert states == list(range(pool.size)), "a page is lost, or in two states"
    assert pool._page_of == {key: page for page, key in pool._key_of.items()}, "keys and pages disagree"
    assert set(cached) <= pool._key_of.keys(), "a cached page has no key"
    assert pool._key_of.keys().isdisjoint(pool._free), "a free page has a key"


def check_pages(scheduler):
    check_pool(scheduler.admission.pool, _held(scheduler.admission))


def check_hot_tier(engine):
    hot = engine.cache.hot
    with hot.lock:
        check_pool(hot.pool, _held(engine.admission), chain(*hot._copies.values()))


def _held(admission):
    return (page for sequence in admission.active for page in sequence.pages)
