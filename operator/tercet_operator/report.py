"""Tell users about a pool: its status when that changes, and an Event when the cause does."""

import logging
from collections.abc import Mapping, Sequence

from tercet_core.resources import Condition, PoolStatus
from tercet_operator import names
from tercet_operator.api import FIELD_MANAGER, Api
from tercet_operator.cache import Observed
from tercet_operator.events import post_event, timestamp
from tercet_operator.kinds import POOL
from tercet_operator.names import Role
from tercet_operator.status import Finding, Pods, Verdict, next_status, own_part, ready_condition

log = logging.getLogger(__name__)


def status_of(pool: Observed) -> PoolStatus:
    return PoolStatus.model_validate(pool.body.get("status", {}))


async def report(
    api: Api,
    pool: Observed,
    recorded: PoolStatus,
    verdict: Verdict,
    roles: Mapping[Role, Pods],
    findings: Sequence[Finding] = (),
) -> None:
    """`recorded` is the pool's status with the image and the models that it is to have.

    Fails with a conflict if the pool has changed since it was read, so no stale verdict is written.
    """
    metadata = {field: pool.metadata[field] for field in ("name", "namespace", "uid", "resourceVersion")}
    endpoint = names.endpoint(metadata["name"], metadata["namespace"])
    old = own_part(status_of(pool))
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
    if _is_news(ready_condition(old), after, verdict):
        log.info("%s: %s: %s", pool.ref, after.reason, after.message)
        reason, warning = verdict.fault or after.reason, bool(verdict.fault)

        await post_event(api, pool, reason, after.message, warning=warning, source=FIELD_MANAGER)


def _is_news(before: Condition | None, after: Condition, verdict: Verdict) -> bool:
    """Other words for the same fault are not, unless the spec has changed."""
    if before is None or before.reason != after.reason:
        return True
    if verdict.cause:
        return verdict.cause not in before.message
    edited = before.observed_generation != after.observed_generation
    return bool(verdict.fault) and edited and before.message != after.message
