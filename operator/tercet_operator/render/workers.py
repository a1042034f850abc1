"""Renders a worker group: a Deployment on its accelerator, a Service, a NetworkPolicy and a budget."""

from tercet_core.engines.driver import EngineDriver, WorkerPlacement
from tercet_core.errors import FieldError
from tercet_operator.kube.kinds import Object
from tercet_operator.render import credentials, disks, pods
from tercet_operator.render.budgets import budget
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.engine_server import server_pod
from tercet_operator.render.network import network_policies, worker_ingress
from tercet_operator.render.pods import ImagePullConfig
from tercet_operator.render.workloads import Workload, deployment, mebibytes, pod_template, service


def worker_objects(driver: EngineDriver, image: str, image_pull: ImagePullConfig) -> list[Object]:
    workload, surge = Workload.of_group(driver.pool, driver.group), driver.group.spec.surge
    if driver.http_server:
        pod = server_pod(driver, driver.http_server, image, image_pull)
    else:
        pod = _worker_pod(driver, workload, image, image_pull)
    _add_hardware(driver, pod)
    pod["automountServiceAccountToken"] = False
    template = pod_template(workload, pod)
    merged = template["spec"]
    needed = disks.node_disk_bytes(merged, driver.pool, driver.group.spec)
    disks.request_disk(merged, workload, needed, "the cold tier or the weights")
    # An HTTP server's port is targeted by number, because its name depends on whether the pod has the proxy.
    target = driver.port if driver.http_server else None
    return [
        # Headless, because gateways choose a pod themselves. A cluster IP would send all their calls to one.
        service(workload, driver.port_name, driver.port, target=target, clusterIP="None"),
        *network_policies(workload, worker_ingress(driver)),
        deployment(workload, template, surge=_can_surge(merged) if surge is None else surge),
        budget(workload),
    ]


def _worker_pod(driver: EngineDriver, workload: Workload, image: str, image_pull: ImagePullConfig) -> Object:
    """The pod of a Tercet process, which speaks the worker protocol."""
    pool, group = driver.pool, driver.group
    cold_dir = disks.cold_dir(pool, group)
    placement = WorkerPlacement(
        pods.ALL_ADDRESSES, driver.port, cold_dir=cold_dir, packed_dir=disks.PACKED_DIR
    )
    command = driver.command(placement, model_sizes(pool))
    assert command.settings
    settings = credentials.with_credentials(pool, command.settings)
    container = pods.container(
        workload,
        driver.image(image),
        args=command.args,
        # The settings are in the pod itself, so that a change rolls the workers.
        env=[pods.settings_variable(settings, ("spec", "models"))],
        port=(driver.port_name, driver.port),
    )
    container |= credentials.grpc_probes(pool)
    pod = pods.pod(pool, container, image_pull, stop_seconds=settings.stop_seconds)
    credentials.mount_credentials(pool, pod)
    disks.add_disks(pod, pool, group)
    return pod


def _add_hardware(driver: EngineDriver, pod: Object) -> None:
    """Adds the accelerator's devices and nodes, and shared memory."""
    (container,), scheduling = pod["containers"], driver.accelerator.spec.scheduling
    if resource := scheduling.resource_name:
        devices = driver.group.spec.devices
        limit = container["resources"].setdefault("limits", {}).setdefault(resource, devices)
        # A limit of 0 is for devices that come another way, such as a ResourceClaim.
        if devices > 1 and str(limit) not in ("0", str(devices)):
            message = f"is {devices}, but resources.limits has {limit} of {resource}"
            raise FieldError((*driver.group.path, "devices"), message, "remove that limit")
    container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    shm = {"medium": "Memory", "sizeLimit": mebibytes(driver.shared_memory())}
    pod["volumes"].append({"name": "shm", "emptyDir": shm})
    pods.place(pod, scheduling)


def _can_surge(pod: Object) -> bool:
    """Whether a new pod can start before an old one stops.

    It would wait for ever if there is no device to spare, or if its claim can be on only one node at a time.
    """
    has_device = pod.get("resourceClaims") or any(map(_has_device, pod["containers"]))
    return not has_device and not disks.has_own_cold_claim(pod)


def _has_device(container: Object) -> bool:
    """Extended resources have a domain in their names, and must be given as limits."""
    resources = container.get("resources")
    limits = resources.get("limits") if isinstance(resources, dict) else None
    return isinstance(limits, dict) and any("/" in name and str(n) != "0" for name, n in limits.items())
