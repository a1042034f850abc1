"""A scheduler with no worker around it."""

from tercet_workers.scheduling.admission import SequenceAdmission
from tercet_workers.scheduling.page_pool import PagePool
from tercet_workers.scheduling.scheduler import Scheduler


def scheduler_of(pages, limits, budget):
    return Scheduler(SequenceAdmission(PagePool(pages), limits.sequences), limits, budget)


def check_pages(scheduler):
    scheduler.admission.pool.check_integrity(scheduler.admission.held_pages())
