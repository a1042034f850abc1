"""A scheduler with no worker around it."""

from tercet_workers.pages import PagePool
from tercet_workers.places import Places
from tercet_workers.scheduler import Scheduler


def scheduler_of(pages, limits, pacer):
    return Scheduler(Places(PagePool(pages), limits.sequences), limits, pacer)
