"""Reads the state of replicas of several pods from their StatefulSets and pods. No I/O.

A pod that fails or is evicted needs nothing from the operator: the launchers restart together, and the
StatefulSet replaces the pod. A replica is stuck only when that cannot happen.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum, auto

from tercet_core.resources.accelerator import AcceleratorClass
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import STATEFUL_SET, Object, condition_of, has_terminated, is_pod_ready
from tercet_operator.render.budgets import STALL_TIMEOUT
from tercet_operator.status.diagnosis import diagnose, most_urgent
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts

_REMOVAL_TIME = timedelta(seconds=15)
"""How long after its grace period a pod may remain, before its node counts as lost."""
_REGROUP_TIME = timedelta(minutes=2)
"""How long a replaced pod waits for room beside its peers, while there is room elsewhere."""
_PLACEMENT_TIME = STALL_TIMEOUT + timedelta(minutes=5)
"""How long a replica may hold some nodes while it waits for the rest. A node drain is let through first."""
_PEER_LOST = "of this replica was lost"
"""Part of a launcher's last line when another pod has failed."""
_UNREADY = 4, "is not ready"


class Phase(IntEnum):
    """How far a replica is from serving. When some must go, the lowest go first."""

    STOPPING = auto()
    """Its StatefulSet is deleted, and some pods still drain."""
    STUCK = auto()
    """It must be replaced as a whole."""
    UNPLACED = auto()
    """Some pod does not exist, or waits for the scheduler."""
    STARTING = auto()
    """Each pod has a node, or is gated by a queue that admits the replica whole."""
    READY = auto()


@dataclass(frozen=True)
class Replica:
    """A StatefulSet and its pods. Either may be gone while the other remains."""

    name: str
    stateful_set: CachedObject | None
    """None once it is being deleted."""
    pods: Sequence[Object]

    @property
    def size(self) -> int:
        size: int = self.stateful_set.body["spec"]["replicas"] if self.stateful_set else 0
        return size

    @property
    def created(self) -> str:
        return str(self.stateful_set.metadata.get("creationTimestamp", "")) if self.stateful_set else ""

    @property
    def missing(self) -> list[str]:
        """The names of the pods that the StatefulSet has yet to create."""
        present = {_name(pod) for pod in self.pods}
        return [name for index in range(self.size) if (name := f"{self.name}-{index}") not in present]

    @property
    def is_placed(self) -> bool:
        return not self.missing and all(map(_is_placed, self.pods))

    def phase(self, now: datetime) -> Phase | None:
        """None if all that remains of it is pods that no longer run, or are on a lost node."""
        if not self.stateful_set:
            return Phase.STOPPING if any(_still_runs(pod, now) for pod in self.pods) else None
        if self.why_stuck(now):
            return Phase.STUCK
        if not self.is_placed:
            return Phase.UNPLACED
        return Phase.READY if all(map(_serves, self.pods)) else Phase.STARTING

    def why_stuck(self, now: datetime) -> str | None:
        for pod in self.pods:
            if _is_lost(pod, now):  # A StatefulSet replaces a pod only once its node confirms its end.
                return f"the node of the pod {_name(pod)} is lost"
        holds_nodes = any(condition_of(pod, "PodScheduled").get("status") == "True" for pod in self.pods)
        for pod in self.pods if holds_nodes else ():
            scheduled = condition_of(pod, "PodScheduled")
            if scheduled.get("reason") == "Unschedulable":
                since = datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
                replaced = since - datetime.fromisoformat(self.created) > _REGROUP_TIME
                regroups = replaced and "pod affinity" in scheduled.get("message", "")
                if now - since > (_REGROUP_TIME if regroups else _PLACEMENT_TIME):
                    return f"the pod {_name(pod)} finds no node beside its peers"
        return None

    def fault(self, group: str, accelerator: AcceleratorClass | None) -> ReadyCondition | None:
        """What is wrong with a pod. One pod's failure ends them all, and the others' exits say little."""
        faults = [diagnose(f"{group}: pod {_name(pod)}", [pod], accelerator) for pod in self.pods]
        own = [it for it in faults if it and _PEER_LOST not in it.message]
        all_run = not self.missing and min(_progress(pod) for pod in self.pods) >= _UNREADY
        return most_urgent(own or (faults if all_run else ()))

    def waits_for(self) -> str:
        """The pod that is furthest from ready. Followers are ready only after the leader, which is first."""
        if self.missing:
            return f"pod {self.missing[0]} does not exist yet"
        states = [(_progress(pod), _name(pod)) for pod in self.pods]
        (_, state), name = min(states, key=lambda it: it[0])
        return f"pod {name} {state}"


@dataclass(frozen=True)
class GroupState:
    """A worker group's replicas at one moment, with its Deployment while `nodes` changes from or to 1."""

    replicas: Sequence[Replica]
    deployment: CachedObject | None
    single_pods: Sequence[CachedObject]
    """The Deployment's pods, each of which is a replica."""
    now: datetime
    wanted: int = 0
    revision: str | None = None
    """What the names of StatefulSets with the spec's template start with. None if the spec has `nodes: 1`."""

    def is_current(self, replica: Replica) -> bool:
        return names.revision_of(replica.name) == self.revision

    @property
    def phases(self) -> list[tuple[Replica, Phase]]:
        return [(it, phase) for it in self.replicas if (phase := it.phase(self.now))]

    @property
    def single_phases(self) -> list[Phase]:
        """The phase of each of the Deployment's replicas, and of its pods that are stopping."""
        size, ready = (self.deployment and self.deployment.replicas) or 0, self.ready_single_pods
        running = sum(_still_runs(it.body, self.now) for it in self.single_pods)
        return [Phase.READY] * ready + [Phase.STARTING] * (size - ready) + [Phase.STOPPING] * (running - size)

    @property
    def ready_single_pods(self) -> int:
        """Without those that the Deployment is about to stop."""
        size = (self.deployment and self.deployment.replicas) or 0
        return min(size, sum(_serves(it.body) for it in self.single_pods))

    @property
    def pod_count(self) -> int:
        return sum(it.size for it in self.replicas) + ((self.deployment and self.deployment.replicas) or 0)

    @property
    def counts(self) -> ReplicaCounts:
        ready = sum(phase is Phase.READY for _, phase in self.phases) + self.ready_single_pods
        old = any(it.stateful_set and not self.is_current(it) for it in self.replicas)
        if self.deployment:
            own = ReplicaCounts.of(self.deployment.body)
            old |= self.revision is not None or own.outdated
        return ReplicaCounts(self.wanted, ready, outdated=old)

    def cause(self, group: str, accelerator: AcceleratorClass | None) -> ReadyCondition | None:
        """The pod that holds the group up, and why. In a rollout, that is a pod of the spec's template."""
        unready = [it for it, phase in self.phases if Phase.STOPPING < phase < Phase.READY]
        if not (unready := list(filter(self.is_current, unready))):
            return None
        # A replica that is stopping may be about to make the room that another waits for.
        making_room = Phase.STOPPING in (*(phase for _, phase in self.phases), *self.single_phases)
        faults = (it.fault(group, accelerator) for it in unready if not making_room or it.is_placed)
        return most_urgent(
            [*faults, ReadyCondition(Reason.PODS_NOT_READY, f"{group}: {unready[0].waits_for()}")]
        )


def replicas_of(group: str, objects: Iterable[CachedObject]) -> list[Replica]:
    """A group's replicas, oldest first, out of a pool's StatefulSets and pods."""
    sets: dict[str, CachedObject] = {}
    pods: defaultdict[str, list[Object]] = defaultdict(list)
    for it in sorted(objects, key=lambda it: (len(it.ref.name), it.ref.name)):
        if names.workload_of(it.body) != group:
            continue
        if it.ref.kind == STATEFUL_SET and not it.is_deleting:
            sets[it.ref.name] = it
        elif replica := it.metadata["labels"].get(names.REPLICA_LABEL):
            pods[replica].append(it.body)
    found = (Replica(name, sets.get(name), pods[name]) for name in sets.keys() | pods.keys())
    return sorted(found, key=lambda it: (it.created, len(it.name), it.name))


def _name(pod: Object) -> str:
    return str(pod["metadata"]["name"])


def _is_lost(pod: Object, now: datetime) -> bool:
    """Kubernetes decides when a silent node counts as lost, and then deletes its pods."""
    if not (deadline := pod["metadata"].get("deletionTimestamp")):
        return False
    evicted = condition_of(pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager"
    return evicted or now > datetime.fromisoformat(deadline) + _REMOVAL_TIME


def _still_runs(pod: Object, now: datetime) -> bool:
    return not has_terminated(pod) and not _is_lost(pod, now)


def _serves(pod: Object) -> bool:
    return is_pod_ready(pod) and "deletionTimestamp" not in pod["metadata"]


def _is_placed(pod: Object) -> bool:
    scheduled = condition_of(pod, "PodScheduled")
    return scheduled.get("status") == "True" or scheduled.get("reason") == "SchedulingGated"


def _progress(pod: Object) -> tuple[int, str]:
    if "deletionTimestamp" in pod["metadata"]:
        return 0, "is stopping"
    if condition_of(pod, "PodScheduled").get("status") != "True":
        return 1, "has no node yet"
    if pod.get("status", {}).get("phase") != "Running":
        return 2, "has not started"
    if is_pod_ready(pod):
        return 5, "is ready"
    # Only the node's controller marks a pod unready without its containers.
    silent = condition_of(pod, "ContainersReady").get("status") == "True"
    gated = condition_of(pod, "Ready").get("reason") == "ReadinessGatesNotReady"
    return (3, "is on a node that does not answer") if silent and not gated else _UNREADY
