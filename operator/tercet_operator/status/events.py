"""The Events that `kubectl describe tpool` shows."""

from datetime import UTC, datetime

from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import KubeClient
from tercet_operator.kube.kinds import EVENT, POOL


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def post_event(
    api: KubeClient, pool: CachedObject, reason: str, message: str, *, warning: bool, source: str
) -> None:
    about, now = {field: pool.metadata[field] for field in ("name", "namespace", "uid")}, timestamp()
    event = {
        "metadata": {"generateName": f"{about['name']}-", "namespace": about["namespace"]},
        "involvedObject": {"apiVersion": POOL.api_version, "kind": POOL.name} | about,
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": source},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    await api.create(EVENT, event)
