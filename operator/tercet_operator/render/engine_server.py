"""The pod of a vLLM server, before it is placed on its accelerator."""

import math
from collections.abc import Mapping

from tercet_core.engines.driver import MissingImageError
from tercet_core.engines.legacy import ADDRESS_VARIABLES, PROGRAM, accelerator_for, vllm_command, vllm_config
from tercet_core.errors import ManifestError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.duration import to_seconds
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import HTTP_PORT, METRICS_PORT, WorkerRole
from tercet_core.settings.proxy import KEY_VARIABLE, UPSTREAM_HOST, UPSTREAM_PORT
from tercet_operator.render import credentials, pods
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.objects import Object
from tercet_operator.render.tls_proxy import add_proxy, local_key

PORT_NAME = "metrics"
"""vLLM has one port for requests and metrics. A pod can name it only once, and scrapers go by this name."""
_LEAVE_SECONDS = 5
"""For gateways to hear that a pod is leaving. After SIGTERM, it refuses new requests."""
_TEARDOWN_SECONDS = 15
# vLLM and its compilers keep caches in the home folder, and PyTorch asks for the user's name.
_HOME = {"HOME": "/tmp", "XDG_CACHE_HOME": "/tmp/.cache", "USER": "vllm"}


def vllm_pod(
    pool: InferencePool,
    role: WorkerRole,
    accelerators: Mapping[str, AcceleratorClass],
    image: str,
    pulling: pods.Pulling,
) -> Object:
    """`image` is Tercet's, for the proxy that a pod with mutual TLS has."""
    spec, proxied = pool.spec.workers(role), credentials.tls_dir(pool) is not None
    host, port = (UPSTREAM_HOST, UPSTREAM_PORT) if proxied else (pods.ALL_ADDRESSES, HTTP_PORT)
    command = vllm_command(pool, role, accelerators, host=host, port=port, size=model_sizes(pool)[0])
    pod_ip = {"fieldRef": {"fieldPath": "status.podIP"}}
    env: list[Object] = [{"name": name, "valueFrom": pod_ip} for name in ADDRESS_VARIABLES]
    env += [{"name": name, "value": value} for name, value in {**_HOME, **command.env}.items()]
    given = {variable.name for variable in pool.spec.env}
    if KEY_VARIABLE in given:
        raise ManifestError(f"spec.env: remove {KEY_VARIABLE}, since Tercet sets the servers' key")
    env.append(local_key() if proxied else credentials.vllm_key(pool))
    container = pods.container(
        pool,
        role,
        spec,
        _image(pool, role, accelerators),
        env=[variable for variable in env if variable["name"] not in given],
        port=(PORT_NAME, HTTP_PORT),
    )
    drain = math.ceil(to_seconds(pool.spec.drain_timeout))
    health = {"httpGet": {"path": "/health", "port": METRICS_PORT if proxied else PORT_NAME}}
    container |= {
        "command": [PROGRAM],
        "args": [pods.literal(argument) for argument in command.args],
        "ports": [{"name": PORT_NAME, "containerPort": HTTP_PORT}],
        # A release that cannot drain gets its SIGTERM only when the time for that is over.
        "lifecycle": {"preStop": {"sleep": {"seconds": _LEAVE_SECONDS + (0 if command.drains else drain)}}},
        **pods.probes(alive=health, ready=health),
    }
    if proxied:
        del container["ports"]
    pod = pods.pod(pool, container, pulling, stop_seconds=_LEAVE_SECONDS + drain + _TEARDOWN_SECONDS)
    if proxied:
        add_proxy(pool, pod, image)
    return pod


def _image(pool: InferencePool, role: WorkerRole, accelerators: Mapping[str, AcceleratorClass]) -> str:
    accelerator = accelerator_for(pool, role, accelerators)
    if image := vllm_config(pool, role, accelerator).image:
        return image
    if pool.spec.workers(role).replicas == 0:  # It has no pods, but its Deployment must name an image.
        return _image(pool, "decode", accelerators)
    raise MissingImageError(
        ("spec", role, "accelerator"),
        f"no vLLM image is known for {accelerator.metadata.name}",
        f"set spec.{role}.image, or scheduling.images.vllm in the AcceleratorClass",
    )
