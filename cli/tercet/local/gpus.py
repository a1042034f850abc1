"""Divides this machine's NVIDIA GPUs between a pool's workers. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

from tercet_core.engines.driver import EngineDriver
from tercet_core.resources.accelerator import NVIDIA

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"


def gpus_of(driver: EngineDriver) -> int:
    """How many NVIDIA GPUs each of the group's processes uses."""
    return driver.group.spec.devices if driver.accelerator.spec.scheduling.vendor == NVIDIA else 0


def assign_gpus(
    drivers: Sequence[EngineDriver], found: int, environment: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """The variables of each driver's process. Processes share GPUs only once all `found` are taken."""
    visible = environment.get(VISIBLE_VARIABLE)
    gpus = cycle(map(str, range(found)) if visible is None else visible.split(",")[:found])
    for driver in drivers:
        own = ",".join(islice(gpus, gpus_of(driver)))
        yield {VISIBLE_VARIABLE: own} if own else {}
