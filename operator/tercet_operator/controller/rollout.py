"""Applying a pool's rendered objects, while holding back the pods that must not be replaced yet."""

from enum import Flag, auto

from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import CONFIG_MAP, DEPLOYMENT, ObjectRef
from tercet_operator.kube.names import Role
from tercet_operator.render import Object
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.pod_version import pod_version
from tercet_operator.render.transports import GatewaySupport, gateways_wait, workers_wait


class Hold(Flag):
    """What is not to be replaced yet."""

    NONE = 0
    WORKERS = auto()
    """They wait for the gateways, so that a new image and a new transport take one rollout."""
    GATEWAYS = auto()
    """They wait for the workers, some of which their successors could not reach."""
    SETTINGS = auto()
    """Gateways keep their settings, but for who may send requests."""
    ALL = WORKERS | GATEWAYS | SETTINGS
    """New pods could not start."""


class Rollout:
    """Applies one pool's objects."""

    def __init__(self, children: OwnedObjects, gateways: GatewayMonitor) -> None:
        self._children = children
        self._gateways = gateways

    async def apply(
        self, pool: InferencePool, objects: list[Object], hold: Hold, auth: DesiredAuth
    ) -> list[CachedObject]:
        children = [await self._apply_one(pool, obj, hold, auth) for obj in objects]
        await self._children.prune(keep={seen.ref for seen in children})
        return children

    async def _apply_one(
        self, pool: InferencePool, obj: Object, hold: Hold, auth: DesiredAuth
    ) -> CachedObject:
        kind, role = ObjectRef.of(obj).kind, obj["metadata"]["labels"][names.ROLE_LABEL]
        held = (Hold.GATEWAYS if role == "gateway" else Hold.WORKERS) in hold
        keep = role == "gateway" and held and self._gateways.started
        if kind == CONFIG_MAP and role == "gateway":
            kept = await self._gateways.apply_auth(auth) if keep and Hold.SETTINGS in hold else None
            return kept or await self._gateways.apply_settings(obj, auth)
        if kind != DEPLOYMENT:
            return await self._children.apply(obj)
        replicas, optional = pool.spec.gateway.replicas, pod_version(pool) > 1
        if keep and (kept := await self._gateways.apply_keys(auth, replicas, optional=optional)):
            return kept
        if held:
            obj = obj | {"spec": obj["spec"] | {"paused": True}}
        # An autoscaled role starts with a pod even if it may have none, which shows that one can start.
        fewest = min_replicas(pool, role)
        return await self._children.apply(obj, first_replicas=None if fewest is None else max(fewest, 1))


def hold_for_transport(pool: InferencePool, support: GatewaySupport) -> Hold:
    hold = Hold.WORKERS if workers_wait(pool, support) else Hold.NONE
    return hold | Hold.GATEWAYS if gateways_wait(pool) else hold


def min_replicas(pool: InferencePool, role: Role) -> int | None:
    """None unless the role is autoscaled."""
    autoscale = None if role == "gateway" else pool.spec.scalable()[role].autoscale
    return autoscale.min if autoscale else None
