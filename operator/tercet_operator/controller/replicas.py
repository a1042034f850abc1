"""Does for a group of StatefulSets what a Deployment does for pods: keeps their number, and rolls them.

Everything that it must remember is on the cluster. The number that the group should have is an annotation on
its peers' Service, which the autoscaler writes too. While `nodes` changes from or to 1, the group has both
StatefulSets and a Deployment, and its Service lists the leaders together with the Deployment's pods.
"""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from http import HTTPStatus

from tercet_core.engines.group import WorkerGroup
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.controller.replica_plan import Member, Plan, old_to_keep, plan
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import FIELD_MANAGER, KubeApiError
from tercet_operator.kube.kinds import DEPLOYMENT, EVENT, POD, SERVICE, STATEFUL_SET, Object
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render import budgets
from tercet_operator.render.replicas import first_size, of_leaders, peer_objects, renamed
from tercet_operator.render.workloads import owned_object, surges
from tercet_operator.status.diagnosis import job_refusal
from tercet_operator.status.ready import ReadyCondition
from tercet_operator.status.replicas import GroupState, Phase, Replica, replicas_of
from tercet_operator.status.writer import post_event

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AppliedGroup:
    """A group's state, and the objects that it still needs."""

    state: GroupState
    objects: Sequence[CachedObject]
    refusal: ReadyCondition | None
    """Why a StatefulSet cannot create its pods."""


def cached_state(scope: PoolScope, group: str) -> GroupState:
    """The group as the cache has it. A StatefulSet with no owner was orphaned by a pool of this name."""
    return _state(scope, group, scope.all(STATEFUL_SET, POD, DEPLOYMENT))


def _state(scope: PoolScope, group: str, objects: Sequence[CachedObject]) -> GroupState:
    ours = [it for it in objects if it.ref.kind == POD or scope.owns(it) or not it.controller]
    ref = scope.ref_to(DEPLOYMENT, names.child_name(scope.ref.name, group))
    deployment = next((it for it in ours if it.ref == ref and not it.is_deleting), None)
    pods = [it for it in ours if it.ref.kind == POD and it.deployment_name == ref.name]
    return GroupState(replicas_of(group, ours), deployment, pods, datetime.now(UTC))


@dataclass(frozen=True)
class ReplicaController:
    """Applies the objects of one worker group that has, or still has, replicas of several pods."""

    owned: OwnedObjects
    pool: InferencePool
    group: WorkerGroup
    held: bool

    @property
    def _scope(self) -> PoolScope:
        return self.owned.scope

    @property
    def is_needed(self) -> bool:
        return self.group.spec.nodes > 1 or bool(cached_state(self._scope, self.group.name).phases)

    async def apply(self, objects: Sequence[Object]) -> AppliedGroup:
        """`objects` are the group's rendered ones, with one StatefulSet or a Deployment."""
        (workload,) = (it for it in objects if it["kind"] in (STATEFUL_SET.name, DEPLOYMENT.name))
        state = cached_state(self._scope, self.group.name)
        peers = peer_objects(self.pool, self.group.name)
        applied = [await self.owned.apply(it) for it in peers]
        wanted = await self._size(applied[0], state)
        for pod in state.single_pods:  # Before the Service selects by this label.
            if not names.LEADER.items() <= pod.metadata["labels"].items():
                await self._scope.client.merge(pod.ref, {"metadata": {"labels": names.LEADER}})
        pods = max(wanted * self.group.spec.nodes, state.pod_count)
        others = (it for it in objects if it is not workload and it not in peers)
        applied += [await self.owned.apply(_for_replicas(it, pods)) for it in others]

        revision: str | None = names.revision_of(workload["metadata"]["name"])
        if workload["kind"] == DEPLOYMENT.name:
            spec = workload["spec"] | {"replicas": wanted} | ({"paused": True} if self.held else {})
            state = replace(state, deployment=await self.owned.apply(workload | {"spec": spec}))
            revision = None
        state = replace(state, wanted=wanted, revision=revision)
        if self._plan(state, workload) != Plan([]):
            state = await self._step(await self._read(state), workload)
        else:
            for replica in state.replicas:
                if replica.stateful_set and state.is_current(replica):
                    await self.owned.apply(renamed(workload, replica.name))
        if state.deployment:
            applied.append(state.deployment)
        return AppliedGroup(state, applied, await self._refusal(state))

    async def _size(self, peers: CachedObject, state: GroupState) -> int:
        """The spec's size, or else the present one. It is recorded before anything else changes."""
        wanted = self.group.spec.replicas
        if wanted is None:
            wanted = peers.replicas
        if wanted is None:
            sets = sum(it.stateful_set is not None for it in state.replicas)
            wanted = state.deployment.replicas if state.deployment else sets or first_size(self.group)
        assert wanted is not None
        if wanted != peers.replicas:
            await self._scope.scale(peers, wanted, FIELD_MANAGER)
        return wanted

    def _plan(self, state: GroupState, workload: Object) -> Plan:
        members = [Member(it.name, phase, state.is_current(it)) for it, phase in state.phases]
        surge = surges(workload)
        if state.revision is None:
            # The Deployment creates the new replicas by itself, all at once.
            live = sorted((it for it in members if it.phase > Phase.STUCK), key=lambda it: -it.phase)
            kept = live[: old_to_keep(state.wanted, state.ready_single_pods, surge=surge or self.held)]
            return Plan([it.name for it in members if it.phase >= Phase.STUCK and it not in kept])
        singles = [Member(_single(n), phase, False) for n, phase in enumerate(state.single_phases)]
        step = plan(singles + members, state.wanted, surge=surge, held=self.held)
        if state.deployment and state.deployment.replicas == 0 and not self.held:
            return step._replace(delete=[*step.delete, _single(0)])
        return step

    async def _read(self, state: GroupState) -> GroupState:
        """The state from the API server. A cache that lacks the last step would lead to a second one."""
        client, ref = self._scope.client, self._scope.ref
        selector = ",".join(f"{k}={v}" for k, v in names.selector(ref.name, self.group.name).items())
        objects = [
            CachedObject.of(obj)
            for kind in (STATEFUL_SET, DEPLOYMENT, POD)
            async for obj in client.list(replace(kind, label_selector=selector), ref.namespace)
        ]
        fresh = _state(self._scope, self.group.name, [it for it in objects if it.pool == ref])
        return replace(fresh, wanted=state.wanted, revision=state.revision)

    async def _step(self, state: GroupState, workload: Object) -> GroupState:
        step, by_name = self._plan(state, workload), {it.name: it for it in state.replicas}
        singles = -sum(name not in by_name for name in step.delete)
        if (
            step.delete
            and state.revision
            and not self.held
            and not any(map(state.is_current, state.replicas))
        ):
            # No replica may make way for one that the API server would refuse.
            await self._scope.client.apply(workload, dry_run=True)
        if step.create and step.like and step.like not in by_name:
            singles += 1
        elif step.create:
            model = await self._copy(by_name[step.like]) if step.like else workload
            revision = names.revision_of(model["metadata"]["name"])
            # A pod on a lost node keeps its name, and with it its replica's.
            free = (names.replica_name(revision, index) for index in itertools.count())
            await self.owned.apply(renamed(model, next(it for it in free if it not in by_name)))
        for replica in (by_name[name] for name in step.delete if name in by_name):
            await self._delete(replica, state)
        if singles and (deployment := state.deployment):
            size = deployment.body["spec"]["replicas"] + singles
            if size > 0 or self.held:
                await self._scope.scale(deployment, size, FIELD_MANAGER)
            else:
                await self._scope.client.delete(deployment.ref, deployment.uid)
        return state

    async def _copy(self, replica: Replica) -> Object:
        """The StatefulSet of a replica whose template the spec no longer gives."""
        assert replica.stateful_set
        live = await self._scope.client.get(replica.stateful_set.ref)
        if live is None:
            raise KubeApiError(HTTPStatus.CONFLICT, f"{replica.stateful_set.ref} has been deleted")
        owner = self.pool, self.group.name
        copy = owned_object(*owner, live["apiVersion"], live["kind"], replica.name, spec=live["spec"])
        copy["metadata"]["labels"] = live["metadata"]["labels"]
        return copy

    async def _delete(self, replica: Replica, state: GroupState) -> None:
        assert replica.stateful_set
        await self._scope.client.delete(replica.stateful_set.ref, replica.stateful_set.uid)
        if (why := replica.why_stuck(state.now)) and (pool := self._scope.cache.get(self._scope.ref)):
            message = f"{self.group.name}: replacing the replica {replica.name}, because {why}"
            log.warning("%s: %s", pool.ref, message)
            await post_event(self._scope.client, pool, "ReplicaReplaced", message, warns=True)

    async def _refusal(self, state: GroupState) -> ReadyCondition | None:
        """A StatefulSet has no condition for pods that are not admitted, only Events."""
        for replica in state.replicas:
            if replica.stateful_set and replica.missing and state.is_current(replica):
                fields = f"involvedObject.uid={replica.stateful_set.uid},reason=FailedCreate"
                events = self._scope.client.list(EVENT, self._scope.ref.namespace, fields)
                return job_refusal(
                    f"{self.group.name}: pod {replica.missing[0]}", [it async for it in events]
                )
        return None


def _for_replicas(obj: Object, pods: int) -> Object:
    """The group's Service or budget as replicas need it, also while the spec has `nodes: 1` again."""
    if obj["kind"] == budgets.KIND:
        return budgets.for_replicas(obj, pods)
    return of_leaders(obj) if obj["kind"] == SERVICE.name else obj


def _single(index: int) -> str:
    """Stands for one of the Deployment's pods in a plan. Kubernetes chooses which go, unready ones first."""
    return f"single/{index}"
