"""Renders a worker group: its pods on their accelerator, a Service, a NetworkPolicy and a budget."""

from tercet_core.engines.driver import EngineDriver, WorkerPlacement
from tercet_core.errors import FieldError
from tercet_core.settings.process import GRPC_PORT, HEALTH_PORT, LIVENESS_SERVICE
from tercet_operator.kube.kinds import Object
from tercet_operator.render import credentials, disks, pods, replicas
from tercet_operator.render.adapters import add_adapter_fetcher
from tercet_operator.render.budgets import budget
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.device_claims import add_claim, claim_template
from tercet_operator.render.engine_server import server_pod
from tercet_operator.render.fetchers import add_model_fetcher, add_tokenizer_fetcher
from tercet_operator.render.network import network_policies, worker_ingress
from tercet_operator.render.plugins import mark_own_shared_memory
from tercet_operator.render.source_claims import mount_source_claims
from tercet_operator.render.workloads import Workload, deployment, mebibytes, pod_template, service


def worker_objects(workload: Workload, driver: EngineDriver) -> list[Object]:
    server, group, surge = driver.http_server, driver.group, driver.group.spec.surge
    pod = server_pod(workload, driver, server) if server else _worker_pod(workload, driver)
    _add_hardware(driver, pod)
    if claim := claim_template(driver):
        add_claim(pod, claim)
    mount_source_claims(driver.pool, pod)
    pod["automountServiceAccountToken"] = False
    if group.spec.nodes > 1:
        pod["containers"][0]["env"][:0] = replicas.replica_variables(driver.pool, group.name)
    template = pod_template(workload, pod)
    merged = template["spec"]
    add_adapter_fetcher(workload, merged)
    if server:
        add_tokenizer_fetcher(workload, merged)
        add_model_fetcher(workload, driver, merged)
        mark_own_shared_memory(workload, merged)
    disks.request_worker_disk(merged, workload, driver)
    # An HTTP server's port is targeted by number, because its name depends on whether the pod has the proxy.
    target = driver.port if server else driver.port_name
    # Headless, because gateways choose a pod themselves. A cluster IP would send all their calls to one.
    workers = service(workload, driver.port_name, driver.port, target=target, clusterIP="None")
    shared = [*([claim] if claim else []), *network_policies(workload, worker_ingress(driver))]
    surge = _can_surge(merged) if surge is None else surge
    if group.spec.nodes == 1:
        return [workers, *shared, deployment(workload, template, surge=surge), budget(workload)]
    return [
        replicas.of_leaders(workers),
        *shared,
        *replicas.peer_objects(driver.pool, group.name),
        replicas.stateful_set(workload, group, template, surge=surge),
        budget(workload),
    ]


def grpc_pod(workload: Workload, container: Object, stop_seconds: float) -> Object:
    """The pod of a Tercet process that serves gRPC: a model worker or a tool worker."""
    # The kubelet's probes cannot use TLS, so with TLS they go to a separate port.
    port = HEALTH_PORT if credentials.workers_use_tls(workload.pool) else GRPC_PORT
    alive = {"port": port, "service": LIVENESS_SERVICE}
    probes = pods.probes(alive={"grpc": alive}, ready={"grpc": {"port": port}})
    pod = pods.pod(workload, container | probes, stop_seconds=stop_seconds)
    credentials.mount_credentials(workload.pool, pod)
    return pod


def _worker_pod(workload: Workload, driver: EngineDriver) -> Object:
    pool, cold_dir = driver.pool, disks.cold_dir(driver.pool, driver.group)
    where = WorkerPlacement(pods.ALL_ADDRESSES, driver.port, cold_dir=cold_dir, packed_dir=disks.PACKED_DIR)
    command = driver.command(where, model_sizes(pool))
    assert command.settings
    settings = credentials.with_credentials(pool, command.settings)
    container = pods.container(
        workload,
        driver.image(workload.image),
        args=command.args,
        # The settings are in the pod itself, so that a change rolls the workers.
        env=[pods.settings_variable(settings, ("spec", "models"))],
        port=(driver.port_name, driver.port),
    )
    pod = grpc_pod(workload, container, settings.stop_seconds)
    disks.add_disks(pod, pool, driver.group)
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
    shm = {"medium": "Memory", "sizeLimit": mebibytes(driver.shared_memory())}
    pods.mount(pod, "shm", "/dev/shm", {"emptyDir": shm}, read_only=False)
    pods.place(pod, scheduling)


def _can_surge(pod: Object) -> bool:
    """Whether a new pod can start before an old one stops.

    It would wait for ever if there is no device to spare, if it needs the old one's ports on the node, or if
    its claim can be on only one node at a time.
    """
    has_device = pod.get("resourceClaims") or any(map(_has_device, pod["containers"]))
    return not (has_device or pod.get("hostNetwork") or disks.has_own_cold_claim(pod))


def _has_device(container: Object) -> bool:
    """Extended resources have a domain in their names, and must be given as limits."""
    resources = container.get("resources")
    limits = resources.get("limits") if isinstance(resources, dict) else None
    return isinstance(limits, dict) and any("/" in name and str(n) != "0" for name, n in limits.items())
