"""The worker groups of a pool. Code that deploys workers loops over these, and not over roles."""

from collections.abc import Mapping
from dataclasses import dataclass

from tercet_core.errors import FieldPath
from tercet_core.resources.pool import InferencePool, PoolSpec, WorkerSpec
from tercet_core.settings.process import EngineName, WorkerRole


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


def worker_groups(spec: PoolSpec) -> list[WorkerGroup]:
    """One group for each role, prefill first. Groups that are turned off are included."""
    sections: dict[WorkerRole, WorkerSpec] = {"prefill": spec.prefill, "decode": spec.decode}
    return [WorkerGroup(role, role, spec.engine, it, ("spec", role)) for role, it in sections.items()]


def worker_group(spec: PoolSpec, name: str) -> WorkerGroup:
    return next(group for group in worker_groups(spec) if group.name == name)


def with_group_specs(pool: InferencePool, specs: Mapping[str, WorkerSpec]) -> InferencePool:
    """A copy of the pool in which the named groups have these specs."""
    return pool.model_copy(update={"spec": pool.spec.model_copy(update=specs)})
