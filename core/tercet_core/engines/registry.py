"""The table of engines, and the way from a worker group to its driver."""

from collections.abc import Mapping

from tercet_core.engines.driver import EngineDriver, ModelSizes
from tercet_core.engines.group import worker_groups
from tercet_core.engines.tercet.driver import TercetDriver
from tercet_core.engines.vllm.driver import VllmDriver
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import EngineName

DRIVERS: Mapping[EngineName, type[EngineDriver]] = {"tercet": TercetDriver, "vllm": VllmDriver}

ENGINE_RULES = tuple(rule for driver in DRIVERS.values() for rule in driver.rules)
"""The engines' checks of a `PoolSpec`. `parse_pool` runs them, and the CRD has them as CEL."""


def drivers_for(pool: InferencePool, accelerators: Accelerators) -> list[EngineDriver]:
    """Raises a FieldError if a group names an unknown AcceleratorClass."""
    return [DRIVERS[group.engine](pool, group, accelerators) for group in worker_groups(pool.spec)]


def enabled_drivers(pool: InferencePool, accelerators: Accelerators) -> list[EngineDriver]:
    """The drivers of the groups that may have workers."""
    return [DRIVERS[it.engine](pool, it, accelerators) for it in worker_groups(pool.spec) if it.enabled]


def validate_workers(pool: InferencePool, accelerators: Accelerators, sizes: ModelSizes) -> None:
    """Runs the checks that the API server cannot, because they need AcceleratorClasses or models' sizes."""
    drivers = drivers_for(pool, accelerators)
    for driver in drivers:
        if driver.group.role == "decode":
            driver.validate_handoff()
    for driver in drivers:
        driver.validate(sizes)
