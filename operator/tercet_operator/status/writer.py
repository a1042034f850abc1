"""Builds a pool's status, writes it when it changes, and posts the Events that `kubectl describe` shows."""

import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from tercet_core.resources.pool import InferencePool
from tercet_core.resources.status import PoolCondition, PoolStatus, RoleStatus
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import FIELD_MANAGER, KubeClient
from tercet_operator.kube.kinds import EVENT, POOL
from tercet_operator.status.conditions import ENCRYPTED, POD_NETWORK, TENANTS_VALID, ConditionUpdate
from tercet_operator.status.ready import READY, ReadyCondition, ReplicaCounts, recorded_ready

log = logging.getLogger(__name__)

_MAX_MESSAGE = 1024


def status_of(pool: CachedObject) -> PoolStatus:
    return PoolStatus.model_validate(pool.body.get("status", {}))


def with_status(pool: InferencePool, **fields: object) -> InferencePool:
    return pool.model_copy(update={"status": pool.status.model_copy(update=fields)})


def owned_status(status: PoolStatus) -> PoolStatus:
    """The status without the fields of the pollers and other controllers, which an apply would take over."""
    by_type = {condition.type: condition for condition in status.conditions}
    conditions = [by_type[kind] for kind in (READY, ENCRYPTED, TENANTS_VALID, POD_NETWORK) if kind in by_type]
    return status.model_copy(update={"conditions": conditions, "autoscaling": None, "tool_sources": None})


def next_status(
    previous: PoolStatus,
    generation: int,
    ready: ReadyCondition,
    counts: Mapping[str, ReplicaCounts],
    endpoint: str,
    now: str,
    others: Sequence[ConditionUpdate] = (),
) -> PoolStatus:
    """Equal to `owned_status(previous)` if nothing has changed. A condition with no update stays as it is."""
    conditions = {condition.type: condition for condition in previous.conditions}
    for update in (ConditionUpdate(READY, ready.ready, ready.reason.value, ready.message), *others):
        old = conditions.get(update.type)
        state: Literal["True", "False"] = "True" if update.holds else "False"
        conditions[update.type] = PoolCondition(
            type=update.type,
            status=state,
            reason=update.reason,
            message=update.message[:_MAX_MESSAGE],
            last_transition_time=old.last_transition_time if old and old.status == state else now,
            observed_generation=generation,
        )
    roles = {name: RoleStatus.of(ready=pods.ready, wanted=pods.wanted) for name, pods in counts.items()}
    fields = {"observed_generation": generation, "conditions": [*conditions.values()], "endpoint": endpoint}
    return owned_status(previous.model_copy(update=fields | dict.fromkeys(names.ALL_ROLES) | roles))


async def write_status(
    client: KubeClient,
    pool: CachedObject,
    recorded: PoolStatus,
    ready: ReadyCondition,
    counts: Mapping[str, ReplicaCounts],
    others: Sequence[ConditionUpdate],
) -> None:
    """`recorded` is the pool's status with the image and the models that it is to have.

    Fails with a conflict if the pool has changed since it was read, so no stale condition is written.
    """
    metadata = {field: pool.metadata[field] for field in ("name", "namespace", "uid", "resourceVersion")}
    endpoint = names.endpoint(metadata["name"], metadata["namespace"])
    old = owned_status(status_of(pool))
    new = next_status(recorded, pool.metadata["generation"], ready, counts, endpoint, _timestamp(), others)
    if new == old:
        return
    kind = {"apiVersion": POOL.api_version, "kind": POOL.name}
    await client.apply(kind | {"metadata": metadata, "status": new.to_dict()}, "status")

    old_messages = {condition.message for condition in old.conditions}
    for update in others:
        (condition,) = (it for it in new.conditions if it.type == update.type)
        if update.warns and condition.message not in old_messages:
            await post_event(client, pool, update.reason, condition.message, warns=True)

    after = new.conditions[0]
    if _needs_event(recorded_ready(old), after, ready):
        log.info("%s: %s: %s", pool.ref, after.reason, after.message)
        await post_event(client, pool, ready.fault or after.reason, after.message, warns=bool(ready.fault))


async def post_event(
    kube: KubeClient, pool: CachedObject, reason: str, text: str, *, warns: bool, source: str = FIELD_MANAGER
) -> None:
    about, now = {field: pool.metadata[field] for field in ("name", "namespace", "uid")}, _timestamp()
    event = {
        "metadata": {"generateName": f"{about['name']}-", "namespace": about["namespace"]},
        "involvedObject": {"apiVersion": POOL.api_version, "kind": POOL.name} | about,
        "type": "Warning" if warns else "Normal",
        "reason": reason,
        "message": text,
        "source": {"component": source},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    await kube.create(EVENT, event)


def _needs_event(before: PoolCondition | None, after: PoolCondition, ready: ReadyCondition) -> bool:
    """A new message for the same fault gets no Event, unless the spec has changed."""
    if before is None or before.reason != after.reason:
        return True
    if ready.cause:
        return ready.cause not in before.message
    edited = before.observed_generation != after.observed_generation
    return bool(ready.fault) and edited and before.message != after.message


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
