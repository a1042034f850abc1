"""The worker groups of a pool. Code that deploys workers loops over these, and not over roles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tercet_core.errors import FieldError, FieldPath
from tercet_core.models.sizing import MIB
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool, PoolSpec, WorkerSpec
from tercet_core.settings.process import EngineName, Task, WorkerRole


@dataclass(frozen=True)
class WorkerGroup:
    """Model workers that are deployed and scaled together, with one role, engine and kind of hardware."""

    name: str
    """Unique in the pool. The group's objects are named `<pool>-<name>`."""
    role: WorkerRole
    engine: EngineName
    spec: WorkerSpec
    path: FieldPath
    """Where `spec` is in the manifest, for errors."""

    @property
    def enabled(self) -> bool:
        """False if the manifest turns the group off with `replicas: 0`."""
        return self.spec.replicas != 0

    @property
    def min_replicas(self) -> int:
        """The fewest workers that the group may be scaled to."""
        return self.spec.autoscale.min if self.spec.autoscale else self.spec.initial_replicas

    @property
    def initial_pods(self) -> int:
        return self.spec.initial_replicas * self.spec.nodes

    def cap_shared_memory(self, wanted_bytes: int) -> int:
        """Caps /dev/shm at a quarter of the memory limit, because its files count towards that limit."""
        if (limit := self.spec.memory_limit) is not None:
            wanted_bytes = min(wanted_bytes, limit // 4)
        return max(wanted_bytes // MIB, 1) * MIB

    def require_devices_on_one_node(self, accelerator: AcceleratorClass) -> None:
        """Refuses pods that no node could hold, which would stay Pending."""
        devices, capacity = self.spec.devices, accelerator.spec.capabilities.devices_per_node
        if accelerator.spec.scheduling.vendor and capacity and devices > capacity:
            total = devices * self.spec.nodes
            fitting = max(count for count in range(1, capacity + 1) if total % count == 0)
            engine = "" if self.engine == "vllm" else ", which needs engine: vllm"
            raise FieldError(
                (*self.path, "devices"),
                f"is {devices}, but a node of {self.spec.accelerator} has {capacity}",
                f"set devices: {fitting} and nodes: {total // fitting}{engine}",
            )

    def require_room_for_warm_tier(self, total_bytes: int, caveat: str = "") -> None:
        """Refuses a memory limit below `total_bytes`, which is what a worker needs with its warm tier."""
        if self.spec.kv_cache.warm and (limit := self.spec.memory_limit) is not None and limit < total_bytes:
            raise FieldError(
                (*self.path, "resources", "limits", "memory"),
                "leaves no room for kvCache.warm.size",
                f"set it to {math.ceil(total_bytes / MIB)}Mi or more{caveat}",
            )


def worker_groups(spec: PoolSpec) -> list[WorkerGroup]:
    """One group for each role, prefill first. Groups that are turned off are included.

    Embeddings leave no KV to hand over, so decode makes them alone.
    """
    prefill = (
        spec.prefill.model_copy(update={"replicas": 0, "autoscale": None}) if spec.embeds else spec.prefill
    )
    sections: dict[WorkerRole, WorkerSpec] = {"prefill": prefill, "decode": spec.decode}
    return [WorkerGroup(role, role, spec.engine, it, ("spec", role)) for role, it in sections.items()]


def with_tasks(pool: InferencePool, found: Sequence[Task | None]) -> InferencePool:
    """Marks the models whose checkpoints embed, unless they name a task. It changes no other pool."""
    models = [
        model.model_copy(update={"task": task}) if task == "embed" and not model.task else model
        for model, task in zip(pool.spec.models, found, strict=True)
    ]
    return pool.model_copy(update={"spec": pool.spec.model_copy(update={"models": models})})


def with_group_specs(pool: InferencePool, specs: Mapping[str, WorkerSpec]) -> InferencePool:
    """A copy of the pool in which the named groups have these specs."""
    return pool.model_copy(update={"spec": pool.spec.model_copy(update=specs)})
