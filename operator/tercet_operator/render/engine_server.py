"""Renders the pod of a third-party HTTP server such as vLLM, from the data that its driver gives.

With mutual TLS the server listens only on loopback, behind a proxy sidecar. The proxy holds the pool's
credentials, and the server gets none.
"""

import math

from tercet_core.engines.driver import EngineDriver, HttpServer, ModelFacts, WorkerPlacement
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_seconds
from tercet_core.settings.process import METRICS_PORT
from tercet_core.settings.proxy import (
    ALIVE_PATH,
    KEY_VARIABLE,
    PROXY_ROLE,
    UPSTREAM_HOST,
    UPSTREAM_PORT,
    ProxySettings,
)
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render import credentials, pods
from tercet_operator.render.adapters import adapters_in_pod, mount_adapters
from tercet_operator.render.defaults import model_records, model_sizes
from tercet_operator.render.fetchers import (
    model_in_pod,
    mount_model,
    mount_tokenizer,
    server_writes_models,
    tokenizer_in_pod,
)
from tercet_operator.render.host_network import uses_host_network
from tercet_operator.render.plugins import add_plugins, plugins_in_pod
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.workloads import Workload

_PORT_NAME = "metrics"
"""Requests and metrics share one port. A pod can name it only once, and scrapers go by this name."""
_LEAVE_SECONDS = 5
"""Time for gateways to learn that a pod is leaving. After SIGTERM, it refuses new requests."""
_REPLICA_LEAVE_SECONDS = 2
"""Shorter, because gateways learn that a follower is leaving only from its leader's drain."""
_TEARDOWN_SECONDS = 15
_PROXY_MEMORY = "256Mi"


def server_pod(workload: Workload, driver: EngineDriver, server: HttpServer) -> Object:
    pool = driver.pool
    proxied = credentials.workers_use_tls(pool)
    host, port = (UPSTREAM_HOST, UPSTREAM_PORT) if proxied else (pods.ALL_ADDRESSES, driver.port)
    records = model_records(pool)
    checkpoint = next((Checkpoint(**it.checkpoint.model_dump()) for it in records if it.checkpoint), None)
    if checkpoint and driver.group.enabled:
        driver.validate_checkpoint(checkpoint)
    facts = ModelFacts(
        folders=model_in_pod(pool),
        images=any(it.images for it in records),
        recurrent=any(it.recurrent for it in records),
        tokenizer_dir=tokenizer_in_pod(pool),
        adapters=adapters_in_pod(pool),
        checkpoint=checkpoint,
    )
    several_pods = driver.group.spec.nodes > 1
    placement = WorkerPlacement(
        host,
        port,
        model_facts=facts,
        plugin_dir=plugins_in_pod(workload, needed=several_pods),
        runtime_prefix="/tmp/tercet-",
        shares_network=uses_host_network(workload.spec),
        older_pods=not pod_features(pool).launches_servers,
    )
    command = driver.command(placement, model_sizes(pool))
    key = _key_variable(pool, server, proxied=proxied)
    env = [
        *(_field_variable(name, "status.podIP") for name in server.address_variables),
        *({"name": name, "value": value} for name, value in {**server.pod_env, **command.env}.items()),
        key,
    ]
    overridden = {variable.name for variable in pool.spec.env}
    container = pods.container(
        workload,
        driver.image(workload.image),
        args=command.args,
        env=[variable for variable in env if variable["name"] not in overridden],
        port=(_PORT_NAME, driver.port),
        writes_models=server_writes_models(driver),
    )
    drain = math.ceil(to_seconds(pool.spec.drain_timeout))
    leave = _REPLICA_LEAVE_SECONDS if several_pods else _LEAVE_SECONDS
    health = {"httpGet": {"path": server.health_path, "port": METRICS_PORT if proxied else _PORT_NAME}}
    container |= {
        "command": [server.program],
        "ports": [{"name": _PORT_NAME, "containerPort": driver.port}],
        # A server that cannot drain gets its SIGTERM only when the drain timeout is over.
        "lifecycle": {"preStop": {"sleep": {"seconds": leave + (0 if command.drains else drain)}}},
        **pods.probes(alive=health, ready=health),
    }
    pod = pods.pod(workload, container, stop_seconds=_LEAVE_SECONDS + drain + _TEARDOWN_SECONDS)
    mount_model(pool, pod)
    mount_adapters(pool, pod)
    mount_tokenizer(pool, pod)
    if proxied:
        _add_proxy(pool, pod, workload.image, key)
    if placement.plugin_dir:
        add_plugins(workload, server, pod)
    return pod


def _key_variable(pool: InferencePool, server: HttpServer, *, proxied: bool) -> Object:
    """The server's API key: the pool's secret or, behind the proxy, the pod's uid, which never changes."""
    if proxied:
        return _field_variable(server.key_variable, "metadata.uid")
    entry = {"name": names.members_secret_name(pool.metadata.name), "key": credentials.SECRET_ENTRY}
    return {"name": server.key_variable, "valueFrom": {"secretKeyRef": entry}}


def _field_variable(name: str, field_path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field_path}}}


def _add_proxy(pool: InferencePool, pod: Object, image: str, key: Object) -> None:
    """The proxy is a native sidecar, so it is stopped only after the server has drained."""
    (main,) = pod["containers"]
    del main["ports"]
    settings = ProxySettings(pool=pool.metadata.name, host=pods.ALL_ADDRESSES)
    settings = credentials.with_credentials(pool, settings)
    alive = {"httpGet": {"path": ALIVE_PATH, "port": METRICS_PORT}}
    probes = pods.probes(alive=alive, ready=alive)
    key = key | {"name": KEY_VARIABLE}  # The proxy reads its own variable, whichever the server reads.
    proxy = {
        "name": PROXY_ROLE,
        "image": image,
        "restartPolicy": "Always",
        "command": ["tercet"],
        "args": ["run", PROXY_ROLE],
        "env": [pods.settings_variable(settings, ("metadata", "name")), key],
        "ports": [
            {"name": "https", "containerPort": settings.port},
            {"name": "metrics", "containerPort": METRICS_PORT},
        ],
        "resources": _proxy_resources(main["resources"]),
        "volumeMounts": [],
        **{name: probes[name] for name in ("startupProbe", "livenessProbe")},
        **pods.inherited_fields(main),
    }
    credentials.mount_credentials(pool, {"containers": [proxy], "volumes": pod["volumes"]})
    pod["initContainers"] = [proxy]


def _proxy_resources(main: Object) -> Object:
    """A quota that demands a CPU limit, and the Guaranteed class, need one in every container."""
    if "cpu" in main.get("limits", {}):
        return {section: {"cpu": "500m", "memory": _PROXY_MEMORY} for section in ("requests", "limits")}
    return {"requests": {"cpu": "100m", "memory": _PROXY_MEMORY}, "limits": {"memory": _PROXY_MEMORY}}
