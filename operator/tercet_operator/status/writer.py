"""Tell users about a pool: its status when that changes, and an Event when the cause does."""

import logging
from collections.abc import Mapping, Sequence

from tercet_core.resources.status import PoolCondition, PoolStatus
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import FIELD_MANAGER, KubeClient
from tercet_operator.kube.kinds import POOL
from tercet_operator.kube.names import Role
from tercet_operator.status.events import post_event, timestamp
from tercet_operator.status.ready import (
    ConditionUpdate,
    ReadyCondition,
    ReplicaCounts,
    next_status,
    owned_status,
    recorded_ready,
)

log = logging.getLogger(__name__)


def status_of(pool: CachedObject) -> PoolStatus:
    return PoolStatus.model_validate(pool.body.get("status", {}))


async def write_status(
    api: KubeClient,
    pool: CachedObject,
    recorded: PoolStatus,
    verdict: ReadyCondition,
    roles: Mapping[Role, ReplicaCounts],
    findings: Sequence[ConditionUpdate] = (),
) -> None:
    """`recorded` is the pool's status with the image and the models that it is to have.

    Fails with a conflict if the pool has changed since it was read, so no stale verdict is written.
    """
    metadata = {field: pool.metadata[field] for field in ("name", "namespace", "uid", "resourceVersion")}
    endpoint = names.endpoint(metadata["name"], metadata["namespace"])
    old = owned_status(status_of(pool))
    new = next_status(recorded, pool.metadata["generation"], verdict, roles, endpoint, timestamp(), findings)
    if new == old:
        return
    kind = {"apiVersion": POOL.api_version, "kind": POOL.name}
    await api.apply(kind | {"metadata": metadata, "status": new.to_dict()}, "status")

    said = {condition.message for condition in old.conditions}
    for finding in findings:
        (condition,) = (it for it in new.conditions if it.type == finding.type)
        if finding.warns and condition.message not in said:
            await post_event(api, pool, finding.reason, condition.message, warning=True, source=FIELD_MANAGER)

    after = new.conditions[0]
    if _is_news(recorded_ready(old), after, verdict):
        log.info("%s: %s: %s", pool.ref, after.reason, after.message)
        reason, warning = verdict.fault or after.reason, bool(verdict.fault)

        await post_event(api, pool, reason, after.message, warning=warning, source=FIELD_MANAGER)


def _is_news(before: PoolCondition | None, after: PoolCondition, verdict: ReadyCondition) -> bool:
    """Other words for the same fault are not, unless the spec has changed."""
    if before is None or before.reason != after.reason:
        return True
    if verdict.cause:
        return verdict.cause not in before.message
    edited = before.observed_generation != after.observed_generation
    return bool(verdict.fault) and edited and before.message != after.message
