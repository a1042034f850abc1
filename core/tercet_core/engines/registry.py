"""The table of engines, and the way from a worker group to its driver."""

from collections.abc import Mapping, Sequence

from tercet_core.engines.driver import EngineDriver, ModelSizes
from tercet_core.engines.group import with_tasks, worker_groups
from tercet_core.engines.tercet.driver import TercetDriver
from tercet_core.engines.vllm.driver import VllmDriver
from tercet_core.errors import FieldError
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import EngineName, Task

DRIVERS: Mapping[EngineName, type[EngineDriver]] = {"tercet": TercetDriver, "vllm": VllmDriver}

ENGINE_RULES = tuple(rule for driver in DRIVERS.values() for rule in driver.rules)
"""The engines' checks of a `PoolSpec`. `parse_pool` runs them, and the CRD has them as CEL."""


def drivers_for(pool: InferencePool, accelerators: Accelerators) -> list[EngineDriver]:
    """Raises a FieldError if a group names an unknown AcceleratorClass."""
    return [DRIVERS[group.engine](pool, group, accelerators) for group in worker_groups(pool.spec)]


def enabled_drivers(pool: InferencePool, accelerators: Accelerators) -> list[EngineDriver]:
    """The drivers of the groups that may have workers."""
    return [DRIVERS[it.engine](pool, it, accelerators) for it in worker_groups(pool.spec) if it.enabled]


def with_checked_tasks(pool: InferencePool, found: Sequence[Task | None]) -> InferencePool:
    """Like `with_tasks`. Raises a FieldError if the pool would be refused had it named those tasks itself."""
    completed = with_tasks(pool, found)
    for rule in ENGINE_RULES if completed.spec.embeds else ():
        if not rule.holds(completed.spec):
            message = f"a checkpoint is for embeddings, and {rule.message}"
            raise FieldError(("spec", "models"), message, rule.fix)
    return completed


def validate_workers(pool: InferencePool, accelerators: Accelerators, sizes: ModelSizes) -> None:
    """Runs the checks that the API server cannot, because they need AcceleratorClasses or models' sizes."""
    drivers = drivers_for(pool, accelerators)
    for driver in drivers:
        if driver.group.enabled:
            driver.group.require_devices_on_one_node(driver.accelerator)
    for driver in drivers:
        if driver.group.role == "decode":
            driver.validate_handoff()
    for driver in drivers:
        driver.validate(sizes)
