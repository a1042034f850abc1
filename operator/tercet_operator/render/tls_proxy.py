"""The sidecar that gives a vLLM pod mutual TLS. It holds the pool's credentials, and vLLM gets none."""

from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import HTTP_PORT, METRICS_PORT
from tercet_core.settings.proxy import ALIVE_PATH, KEY_VARIABLE, ProxySettings
from tercet_operator.render import credentials, pods
from tercet_operator.render.objects import Object

CONTAINER = "vllm-proxy"
_MEMORY = "256Mi"


def local_key() -> Object:
    """vLLM's API key behind the proxy. It must stay the same when one of the two containers restarts."""
    return {"name": KEY_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}


def add_proxy(pool: InferencePool, pod: Object, image: str) -> None:
    """As a native sidecar, it is stopped only after vLLM has drained."""
    (main,) = pod["containers"]
    settings = credentials.with_credentials(
        pool, ProxySettings(pool=pool.metadata.name, host=pods.ALL_ADDRESSES)
    )
    alive = {"httpGet": {"path": ALIVE_PATH, "port": METRICS_PORT}}
    probes = pods.probes(alive=alive, ready=alive)
    proxy = {
        "name": CONTAINER,
        "image": image,
        "restartPolicy": "Always",
        "command": ["tercet"],
        "args": ["run", CONTAINER],
        "env": [pods.settings_variable(settings, "metadata.name"), local_key()],
        "ports": [
            {"name": "https", "containerPort": HTTP_PORT},
            {"name": "metrics", "containerPort": METRICS_PORT},
        ],
        "resources": _resources(main["resources"]),
        "volumeMounts": [],
        **{name: probes[name] for name in ("startupProbe", "livenessProbe")},
        **{
            name: main[name]
            for name in ("imagePullPolicy", "securityContext", "terminationMessagePolicy")
            if name in main
        },
    }
    credentials.mount_credentials(pool, {"containers": [proxy], "volumes": pod["volumes"]})
    pod["initContainers"] = [proxy]


def _resources(main: Object) -> Object:
    """A quota that demands a CPU limit, and the Guaranteed class, need one in every container."""
    if "cpu" in main.get("limits", {}):
        return {section: {"cpu": "500m", "memory": _MEMORY} for section in ("requests", "limits")}
    return {"requests": {"cpu": "100m", "memory": _MEMORY}, "limits": {"memory": _MEMORY}}
