"""A worker role's objects: a Deployment on its accelerator, a Service that lists its pods, and guards."""

import math
from collections.abc import Mapping

from tercet_core.engines.legacy import OWN_BACKENDS, accelerator_for, warm_bytes, worker_settings
from tercet_core.errors import ManifestError
from tercet_core.models.sizing import MIB, check_sizes, estimate_memory
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool, WorkerSpec
from tercet_core.settings.process import GRPC_PORT, HTTP_PORT, WorkerRole, WorkerSettings
from tercet_operator.render import credentials, disks, pods
from tercet_operator.render.budgets import budget
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.engine_server import vllm_pod
from tercet_operator.render.network import network_policies
from tercet_operator.render.objects import Object, deployment, pod_template, service

Accelerators = Mapping[str, AcceleratorClass]


def worker_objects(
    pool: InferencePool, role: WorkerRole, accelerators: Accelerators, image: str, pulling: pods.Pulling
) -> list[Object]:
    spec, template = pool.spec.workers(role), _template(pool, role, accelerators, image, pulling)
    surge = _can_surge(template.get("spec", {})) if spec.surge is None else spec.surge
    return [
        _service(pool, role),
        *network_policies(pool, role),
        deployment(pool, role, spec, template, surge=surge),
        budget(pool, role),
    ]


def _can_surge(pod: Object) -> bool:
    """Whether a new pod can start before an old one stops.

    It would wait for ever if there is no device to spare, or if its claim can be on only one node at a time.
    """
    has_device = pod.get("resourceClaims") or any(map(_has_device, pod.get("containers", ())))
    return not has_device and not disks.has_own_cold_claim(pod)


def _service(pool: InferencePool, role: WorkerRole) -> Object:
    """Headless: gateways choose a pod themselves, and a cluster IP would send all their calls to one."""
    if pool.spec.engine == "vllm":
        # By number, since the port has one name in pods with mutual TLS and another in those without.
        return service(pool, role, "http", HTTP_PORT, target=HTTP_PORT, clusterIP="None")
    return service(pool, role, "grpc", GRPC_PORT, clusterIP="None")


def _shared_memory_bytes(spec: WorkerSpec, accelerator: AcceleratorClass, *, vllm: bool) -> int:
    """The size of /dev/shm. What it holds counts as the container's memory, so it gets a share of a limit."""
    size = 1024 * MIB * spec.devices if accelerator.spec.scheduling.resource_name else 128 * MIB
    if vllm:  # Its processes pass each step's input and output through it.
        size = 2048 * MIB * spec.devices
    if (limit := pods.memory_limit(spec)) is not None:
        size = min(size, limit // 4)
    return max(size // MIB, 1) * MIB


def _has_device(container: Object) -> bool:
    """Extended resources have a domain in their names, and must be given as limits."""
    resources = container.get("resources")
    limits = resources.get("limits") if isinstance(resources, dict) else None
    return isinstance(limits, dict) and any("/" in name and str(n) != "0" for name, n in limits.items())


def _template(
    pool: InferencePool, role: WorkerRole, accelerators: Accelerators, image: str, pulling: pods.Pulling
) -> Object:
    spec, vllm = pool.spec.workers(role), pool.spec.engine == "vllm"
    accelerator = accelerator_for(pool, role, accelerators)
    scheduling = accelerator.spec.scheduling
    if vllm:
        pod = vllm_pod(pool, role, accelerators, image, pulling)
    else:
        pod = _own_pod(pool, role, accelerator, image, pulling)

    (container,) = pod["containers"]
    if scheduling.resource_name:
        _ask_for_devices(container, role, spec, scheduling.resource_name)
    container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    offloaded = warm_bytes(pool, role) if vllm else 0
    size = f"{math.ceil((_shared_memory_bytes(spec, accelerator, vllm=vllm) + offloaded) / MIB)}Mi"
    pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": size}})
    pod["automountServiceAccountToken"] = False
    pods.place(pod, scheduling)
    template = pod_template(pool, role, spec, pod)
    disks.request_storage(template.get("spec", {}), pool, role)
    return template


def _ask_for_devices(container: Object, role: WorkerRole, spec: WorkerSpec, resource: str) -> None:
    """A limit of 0 is for devices that come another way, as through a ResourceClaim."""
    asked = container["resources"].setdefault("limits", {}).setdefault(resource, spec.devices)
    if spec.devices > 1 and str(asked) not in ("0", str(spec.devices)):
        raise ManifestError(
            f"spec.{role}.devices: is {spec.devices}, but resources.limits has {asked} of {resource}; "
            "remove that limit"
        )


def _own_pod(
    pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass, image: str, pulling: pods.Pulling
) -> Object:
    settings = worker_settings(
        pool,
        role,
        accelerator,
        host=pods.ALL_ADDRESSES,
        cold_dir=disks.cold_dir(pool, role),
        packed_dir=disks.PACKED_DIR,
    )
    _check_sizes(pool, settings)
    container = pods.container(
        pool,
        role,
        pool.spec.workers(role),
        accelerator.spec.scheduling.images.tercet or image,
        # In the pod itself, so that a change rolls the workers.
        env=[pods.settings_variable(credentials.with_credentials(pool, settings), "spec.models")],
        port=("grpc", GRPC_PORT),
    )
    container |= credentials.grpc_probes(pool)
    pod = pods.pod(pool, container, pulling, stop_seconds=settings.stop_seconds)
    credentials.mount_credentials(pool, pod)
    disks.add_disks(pod, pool, role)
    return pod


def _check_sizes(pool: InferencePool, settings: WorkerSettings) -> None:
    """A worker would refuse them too, but a role that does not surge has stopped a good pod by then."""
    spec, sizes = pool.spec.workers(settings.role), model_sizes(pool)
    if settings.backend not in OWN_BACKENDS or spec.replicas == 0:
        return
    check_sizes(settings, sizes)
    limit, needed = pods.memory_limit(spec), estimate_memory(settings, sizes)
    if settings.warm_bytes and limit is not None and limit < needed:
        raise ManifestError(
            f"spec.{settings.role}.resources.limits.memory: leaves no room for kvCache.warm.size; set it to "
            f"{math.ceil(needed / MIB)}Mi or more{'' if all(sizes) else ', plus what the models take'}"
        )
