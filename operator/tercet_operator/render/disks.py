"""The volumes for a worker's cold KV tier and packed weights, and what they take of the node's disk.

A claim is mounted whole, and the worker makes its own folder there. One that the kubelet made for a `subPath`
would belong to root.
"""

import math
from pathlib import Path

from tercet_core.errors import ManifestError
from tercet_core.models.sizing import MIB
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_bytes
from tercet_core.settings.process import WorkerRole
from tercet_operator.kube import names
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.objects import Object

COLD_VOLUME = "cold-kv"
PACKED_VOLUME = "packed-weights"
PACKED_DIR = Path("/var/cache/tercet/weights")

_COLD_MOUNT = Path("/var/cache/tercet/kv")
_STORAGE = "ephemeral-storage"
_SLACK_SHARE, _SLACK_BYTES = 0.1, 64 * MIB
"""For what a cap does not count: the folder's own index, and blocks larger than those that it assumes."""


def cold_dir(pool: InferencePool, role: WorkerRole) -> Path:
    """Directly under the volume's root, so that pools and roles that run as different users can share it."""
    return _COLD_MOUNT / f"kv-{names.child_name(pool.metadata.name, role)}"


def add_disks(pod: Object, pool: InferencePool, role: WorkerRole) -> None:
    spec, cache = pool.spec.workers(role), pool.spec.model_cache
    mounts, volumes = pod["containers"][0]["volumeMounts"], pod["volumes"]
    if cold := spec.kv_cache.cold:
        name = COLD_VOLUME
        if not cold.claim_name:
            volumes.append({"name": name, "emptyDir": {"sizeLimit": _mib(_with_slack(to_bytes(cold.size)))}})
        elif cache and cache.claim_name == cold.claim_name:
            # With many drivers, a pod that has two volumes of one claim never starts.
            name = MODELS_VOLUME
        else:
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": cold.claim_name}})
        mounts.append({"name": name, "mountPath": str(_COLD_MOUNT)})
    if spec.weight_memory is not None:
        volumes.append({"name": PACKED_VOLUME, "emptyDir": {}})
        mounts.append({"name": PACKED_VOLUME, "mountPath": str(PACKED_DIR)})


def has_own_cold_claim(pod: Object) -> bool:
    return "persistentVolumeClaim" in _volumes(pod).get(COLD_VOLUME, {})


def request_storage(pod: Object, pool: InferencePool, role: WorkerRole) -> None:
    """`pod` has had `podTemplate` merged over it, which may have put a volume elsewhere or set an amount."""
    request_disk(pod, role, _node_bytes(pod, pool, role), "the cold tier or the weights")


def request_disk(pod: Object, role: names.Role, needed: int, filled_by: str) -> None:
    main = next((it for it in pod.get("containers", ()) if it["name"] == role), None)
    if not needed or main is None:
        return
    resources = main.setdefault("resources", {})
    match resources:
        case {"limits": {"ephemeral-storage": limit}}:  # Kubernetes then requests that much.
            if _is_below(limit, needed):
                raise ManifestError(
                    f"spec.{role}: with a limit of {limit} on {_STORAGE}, pods would be evicted as "
                    f"{filled_by} fill their disk; set it to {_mib(needed)} or more"
                )
        case {"requests": dict(requests)}:
            requests.setdefault(_STORAGE, _mib(needed))
        case _:
            resources.setdefault("requests", {_STORAGE: _mib(needed)})


def volumes_on_node(pod: Object) -> set[str]:
    return {name for name, volume in _volumes(pod).items() if _is_on_node_disk(volume)}


def _node_bytes(pod: Object, pool: InferencePool, role: WorkerRole) -> int:
    """0 unless the node has the cold tier or packed weights. Downloads count against the same request."""
    spec = pool.spec.workers(role)
    on_node = volumes_on_node(pod)
    sizes = [(model, size) for model, size in zip(pool.spec.models, model_sizes(pool), strict=True) if size]
    needs = []
    if spec.kv_cache.cold and COLD_VOLUME in on_node:
        needs.append(to_bytes(spec.kv_cache.cold.size))
    if spec.weight_memory is not None and PACKED_VOLUME in on_node:
        needs.append(sum(size.weight_bytes_in(model.weights) for model, size in sizes))
    if needs and MODELS_VOLUME in on_node:
        needs.append(sum(size.weight_bytes for _, size in sizes))
    return sum(map(_with_slack, needs))


def _volumes(pod: Object) -> dict[str, Object]:
    return {volume["name"]: volume for volume in pod.get("volumes", ())}


def _is_on_node_disk(volume: Object) -> bool:
    source = volume.get("emptyDir")
    return isinstance(source, dict) and not source.get("medium")


def _is_below(quantity: object, size: int) -> bool:
    try:
        return to_bytes(str(quantity)) < size
    except (ValueError, KeyError, ZeroDivisionError):  # The API server says what is wrong with it.
        return False


def _with_slack(size: int) -> int:
    return math.ceil(size * (1 + _SLACK_SHARE)) + _SLACK_BYTES


def _mib(size: int) -> str:
    return f"{math.ceil(size / MIB)}Mi"
