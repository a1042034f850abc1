"""Applies a pool's rendered objects, and holds back the pods that must not be replaced yet."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Flag, auto

from tercet_core.engines.group import worker_groups
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.api_keys import ApiKeyManager
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.controller.replicas import AppliedGroup, ReplicaController
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import (
    CLAIM_TEMPLATE,
    CONFIG_MAP,
    DEPLOYMENT,
    POD,
    STATEFUL_SET,
    Object,
    ObjectRef,
)
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.budgets import relax_budgets
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.transports import GatewaySupport, transports_of, wanted_transport


class Hold(Flag):
    """The parts of a pool that a reconcile must not replace yet."""

    NONE = 0
    WORKERS = auto()
    """Workers wait for the gateways, so that a new image and a new transport take one rollout."""
    GATEWAYS = auto()
    """Gateways wait for the workers, because new gateways could not reach all of the current ones."""
    SETTINGS = auto()
    """Gateways keep their settings, except for `gateway.auth`."""
    ALL = WORKERS | GATEWAYS | SETTINGS
    """New pods could not start."""


@dataclass(frozen=True)
class Rollout:
    """Applies one pool's objects, and prunes those that are no longer rendered."""

    owned: OwnedObjects
    api_keys: ApiKeyManager
    gateways: GatewayMonitor

    async def apply(
        self, pool: InferencePool, objects: list[Object], hold: Hold, auth: DesiredAuth
    ) -> dict[str, CachedObject | AppliedGroup]:
        """Returns each workload's Deployment or replicas, in the order in which status messages name them."""
        scope = self.owned.scope
        pods = [it.body for it in scope.all(POD)]
        owners = [it.body for it in scope.all(DEPLOYMENT, STATEFUL_SET) if scope.owns(it)]
        objects = relax_budgets(objects, pods, owners, datetime.now(UTC))
        groups = (
            ReplicaController(self.owned, pool, it, Hold.WORKERS in hold) for it in worker_groups(pool.spec)
        )
        controllers = {it.group.name: it for it in groups if it.is_needed}
        of_replicas = [
            it for it in objects if names.workload_of(it) in controllers and it["kind"] != CLAIM_TEMPLATE.name
        ]
        plain = (obj for obj in objects if obj not in of_replicas)  # All claims' templates still come first.
        applied = [await self._apply_one(pool, obj, hold, auth) for obj in plain]
        by_name: dict[str, CachedObject | AppliedGroup] = {
            names.workload_of(it.body): it for it in applied if it.ref.kind == DEPLOYMENT
        }
        for name, controller in controllers.items():
            by_name[name] = group = await controller.apply(
                [it for it in of_replicas if names.workload_of(it) == name]
            )
            applied += group.objects
        await self.owned.prune(keep={it.ref for it in applied})
        return {name: by_name[name] for name in names.ALL_ROLES if name in by_name}

    async def _apply_one(
        self, pool: InferencePool, obj: Object, hold: Hold, auth: DesiredAuth
    ) -> CachedObject:
        kind, workload = ObjectRef.of(obj).kind, names.workload_of(obj)
        is_gateway = workload == "gateway"
        held = (Hold.GATEWAYS if is_gateway else Hold.WORKERS) in hold
        # Running gateways are not paused like workers, because a change of keys must still replace them.
        keep = is_gateway and held and self.gateways.started
        if kind == CONFIG_MAP and is_gateway:
            kept = await self.api_keys.update_settings(auth) if keep and Hold.SETTINGS in hold else None
            return kept or await self.api_keys.apply_settings(obj, auth)
        if kind != DEPLOYMENT:
            return await self.owned.apply(obj)
        replicas, features = pool.spec.gateway.replicas, pod_features(pool)
        if keep and (kept := await self.api_keys.update_deployment(auth, replicas, features)):
            return kept
        if held:
            obj = obj | {"spec": obj["spec"] | {"paused": True}}
        # An autoscaled workload starts with a pod even if its minimum is 0, which shows that one can start.
        bounds = next((it.autoscale for name, it in pool.spec.scalable().items() if name == workload), None)
        return await self.owned.apply(obj, initial_replicas=max(bounds.min, 1) if bounds else None)


def hold_for_transport(pool: InferencePool, support: GatewaySupport) -> Hold:
    hold, transports = Hold.NONE, transports_of(pool)
    if support is not GatewaySupport.UNKNOWN and transports.workers != wanted_transport(pool):
        hold |= Hold.WORKERS
    # The pool is going back to an image whose gateways can use only one transport.
    if not pod_features(pool).multiple_transports and len(transports.gateways) > 1:
        hold |= Hold.GATEWAYS
    return hold
