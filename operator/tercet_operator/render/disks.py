"""Renders the volumes for a worker's cold KV tier and packed weights, and its request for the node's disk.

A claim is mounted whole, and the worker creates its own folder in it. A folder that the kubelet created for a
`subPath` would belong to root.
"""

import math
from pathlib import Path

from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.group import WorkerGroup
from tercet_core.errors import FieldError
from tercet_core.models.sizing import MIB
from tercet_core.resources.pool import InferencePool, WorkerSpec
from tercet_core.resources.quantity import to_bytes
from tercet_core.settings.sources import claim_of, is_path
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.defaults import model_records, model_sizes
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.requests import host_needs
from tercet_operator.render.workloads import Workload, mebibytes

COLD_VOLUME = "cold-kv"
PACKED_VOLUME = "packed-weights"
PACKED_DIR = Path("/var/cache/tercet/weights")

_COLD_MOUNT = "/var/cache/tercet/kv"
_STORAGE = "ephemeral-storage"
_SLACK_SHARE, _SLACK_BYTES = 0.1, 64 * MIB
"""Room for what a tier's size limit does not count: the folder's index, and larger disk blocks."""


def cold_dir(pool: InferencePool, group: WorkerGroup) -> Path:
    """It is directly under the volume's root, so that pods of different users can share a claim."""
    return Path(_COLD_MOUNT, f"kv-{names.child_name(pool.metadata.name, group.name)}")


def add_disks(pod: Object, pool: InferencePool, group: WorkerGroup) -> None:
    spec, cache = group.spec, pool.spec.model_cache
    if cold := spec.kv_cache.cold:
        if cache and cache.claim_name == cold.claim_name:
            # With many drivers, a pod that has two volumes of one claim never starts.
            pod["containers"][0]["volumeMounts"].append({"name": MODELS_VOLUME, "mountPath": _COLD_MOUNT})
        else:
            on_node = {"emptyDir": {"sizeLimit": mebibytes(_with_slack(to_bytes(cold.size)))}}
            source = {"persistentVolumeClaim": {"claimName": cold.claim_name}} if cold.claim_name else on_node
            pods.mount(pod, COLD_VOLUME, _COLD_MOUNT, source, read_only=False)
    if spec.weight_memory is not None:
        pods.mount(pod, PACKED_VOLUME, PACKED_DIR, {"emptyDir": {}}, read_only=False)


def has_own_cold_claim(pod: Object) -> bool:
    return "persistentVolumeClaim" in _volumes(pod).get(COLD_VOLUME, {})


def request_disk(pod: Object, workload: Workload, needed: int, filled_by: str, estimated: int = 0) -> None:
    """Requests ephemeral storage, unless the `podTemplate` that is merged into `pod` has set an amount.

    A limit below `needed` is refused. `estimated` only adds to the request.
    """
    main = pods.main_container(workload, pod)
    if not needed + estimated or main is None:
        return
    resources = main.setdefault("resources", {})
    match resources:
        case {"limits": {"ephemeral-storage": limit}}:  # Kubernetes then requests that much.
            if _is_below(limit, needed):
                raise FieldError(
                    workload.path,
                    f"with a limit of {limit} on {_STORAGE}, pods would be evicted as "
                    f"{filled_by} fill their disk",
                    f"set it to {mebibytes(needed)} or more",
                )
        case {"requests": dict(requests)}:
            requests.setdefault(_STORAGE, mebibytes(needed + estimated))
        case _:
            resources.setdefault("requests", {_STORAGE: mebibytes(needed + estimated)})


def volumes_on_node(pod: Object) -> set[str]:
    sources = {name: volume.get("emptyDir") for name, volume in _volumes(pod).items()}
    return {name for name, it in sources.items() if isinstance(it, dict) and not it.get("medium")}


def request_worker_disk(pod: Object, workload: Workload, driver: EngineDriver) -> None:
    pool, on_node = driver.pool, volumes_on_node(pod)
    needed = _node_disk_bytes(pod, pool, driver.group.spec)
    estimated = host_needs(driver).cache_bytes if "tmp" in on_node else 0
    counts_downloads = MODELS_VOLUME in on_node and not needed and pod_features(pool).requests_host_needs
    if counts_downloads and (downloads := _download_bytes(pool)):
        estimated += _with_slack(downloads)
    request_disk(pod, workload, needed, "the cold tier or the weights", estimated)


def _download_bytes(pool: InferencePool) -> int:
    """Where only a model's size at 16 bits is known, that stands for the size of its files."""
    return sum(
        (record.checkpoint and record.checkpoint.stored_bytes) or record.weight_bytes or 0
        for record in model_records(pool)
        if not (is_path(record.source) or claim_of(record.source))
    )


def _node_disk_bytes(pod: Object, pool: InferencePool, spec: WorkerSpec) -> int:
    """What a worker stores on the node: its cold tier and packed weights and, with either, downloads."""
    on_node = volumes_on_node(pod)
    sizes = [(model, size) for model, size in zip(pool.spec.models, model_sizes(pool), strict=True) if size]
    needs = []
    if spec.kv_cache.cold and COLD_VOLUME in on_node:
        needs.append(to_bytes(spec.kv_cache.cold.size))
    if spec.weight_memory is not None and PACKED_VOLUME in on_node:
        needs.append(sum(size.weight_bytes_in(model.weights) for model, size in sizes))
    if needs and MODELS_VOLUME in on_node:
        needs.append(sum(size.weight_bytes for model, size in sizes if not claim_of(model.source)))
    return sum(map(_with_slack, needs))


def _volumes(pod: Object) -> dict[str, Object]:
    return {volume["name"]: volume for volume in pod.get("volumes", ())}


def _is_below(quantity: object, size: int) -> bool:
    try:
        return to_bytes(str(quantity)) < size
    except (ValueError, KeyError, ZeroDivisionError):  # The API server says what is wrong with it.
        return False


def _with_slack(size: int) -> int:
    return math.ceil(size * (1 + _SLACK_SHARE)) + _SLACK_BYTES
