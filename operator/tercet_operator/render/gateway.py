"""The gateway's objects: its settings, its right to find workers, its pods, and the Service for clients."""

from pathlib import Path

from tercet_core.resources.pool import AuthSpec, InferencePool
from tercet_core.roles.gateway import gateway_settings
from tercet_core.settings.process import HTTP_PORT, GatewaySettings, ServiceWorkers
from tercet_operator.kube import names
from tercet_operator.render import credentials, pods
from tercet_operator.render.budgets import budget
from tercet_operator.render.objects import Object, child, deployment, pod_template, service
from tercet_operator.render.pod_version import pod_version

SETTINGS_FILE = Path("/etc/tercet/settings/settings.json")
KEYS_DIR = Path("/etc/tercet/keys")
KEYS_VOLUME = "keys"
MAX_CONFIG_MAP_BYTES = 1 << 20
_RBAC = "rbac.authorization.k8s.io"
_LEAVE_SECONDS = 5
"""How long a terminating gateway goes on accepting requests, while nodes take it out of the Service."""


def gateway_objects(pool: InferencePool, image: str, pulling: pods.Pulling, *, gaps: bool) -> list[Object]:
    """With `gaps`, a rollout may leave no decode pod for a while, and requests wait for the next."""
    name = pool.metadata.name
    workers = ServiceWorkers(
        namespace=pool.metadata.namespace or "default",
        prefill_service=names.child_name(name, "prefill"),
        decode_service=names.child_name(name, "decode"),
        tools_service=names.child_name(name, "tools") if pool.spec.tools else None,
    )
    settings = gateway_settings(pool, host=pods.ALL_ADDRESSES, workers=workers, keys_dir=KEYS_DIR)
    update = {"wakes": settings.wakes or gaps, "transports": credentials.gateway_transports(pool)}
    settings = credentials.with_credentials(pool, settings.model_copy(update=update))
    text = settings.to_json()
    pods.require_room(text, MAX_CONFIG_MAP_BYTES, "spec.models", "the gateway's ConfigMap")
    template = pod_template(pool, "gateway", pool.spec.gateway, _pod(pool, settings, image, pulling))
    return [
        *_access(pool),
        child(pool, "gateway", "v1", "ConfigMap", data={SETTINGS_FILE.name: text}),
        _service(pool),
        deployment(pool, "gateway", pool.spec.gateway, template, surge=True),
        budget(pool, "gateway"),
    ]


def _service(pool: InferencePool) -> Object:
    fields = pool.spec.gateway.service.to_dict()
    labels, annotations, node_port = (fields.pop(key, None) for key in ("labels", "annotations", "nodePort"))
    obj = service(pool, "gateway", "http", HTTP_PORT, name=pool.metadata.name, **fields)
    obj["metadata"]["labels"] = labels | obj["metadata"]["labels"]
    if annotations:
        obj["metadata"]["annotations"] = annotations
    if node_port:
        obj["spec"]["ports"][0]["nodePort"] = node_port
    return obj


def _access(pool: InferencePool) -> list[Object]:
    name = names.child_name(pool.metadata.name, "gateway")
    rule = {
        "apiGroups": ["discovery.k8s.io"],
        "resources": ["endpointslices"],
        "verbs": ["get", "list", "watch"],
    }
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name}],
    }
    return [
        child(pool, "gateway", "v1", "ServiceAccount"),
        child(pool, "gateway", f"{_RBAC}/v1", "Role", rules=[rule]),
        child(pool, "gateway", f"{_RBAC}/v1", "RoleBinding", name=name, **binding),
    ]


def _pod(pool: InferencePool, settings: GatewaySettings, image: str, pulling: pods.Pulling) -> Object:
    name = names.child_name(pool.metadata.name, "gateway")
    container = pods.container(
        pool,
        "gateway",
        pool.spec.gateway,
        image,
        args=["--settings", str(SETTINGS_FILE)],
        port=("http", HTTP_PORT),
    )
    container |= pods.probes(
        alive={"httpGet": {"path": "/healthz", "port": "http"}},
        ready={"httpGet": {"path": "/readyz", "port": "http"}},
    )
    container["lifecycle"] = {"preStop": {"sleep": {"seconds": _LEAVE_SECONDS}}}

    pod = pods.pod(pool, container, pulling, stop_seconds=_LEAVE_SECONDS + settings.stop_seconds)
    pod["serviceAccountName"] = name
    pods.mount(pod, "settings", SETTINGS_FILE.parent, {"configMap": {"name": name}})
    credentials.mount_gateway_credentials(pool, pod)
    if secret := keys_secret(pool.metadata.name, pool.spec.gateway.auth):
        # A kubelet empties an optional volume when its Secret is deleted. It leaves any other as it was.
        mount_keys(pod, secret, optional=pod_version(pool) > 1)
    return pod


def keys_secret(pool: str, auth: AuthSpec) -> str | None:
    """The Secret with the API keys, if the pool asks for any."""
    return (auth.secret_name or names.keys_secret_name(pool)) if auth.mode == "apiKey" else None


def mount_keys(pod: Object, secret: str, *, optional: bool) -> None:
    """In place of any that the pod has."""
    source: Object = {"secret": {"secretName": secret, **({"optional": True} if optional else {})}}
    if KEYS_VOLUME not in (volumes := [volume["name"] for volume in pod["volumes"]]):
        pods.mount(pod, KEYS_VOLUME, KEYS_DIR, source)
    else:
        pod["volumes"][volumes.index(KEYS_VOLUME)] = {"name": KEYS_VOLUME, **source}
