"""Renders the gateways: their settings, the RBAC to find workers, their pods, and the Service for clients."""

from pathlib import Path

from tercet_core.resources.pool import AuthSpec, InferencePool
from tercet_core.roles import gateway_settings
from tercet_core.settings.process import HTTP_PORT, GatewaySettings, ServiceWorkers
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render import credentials, pods
from tercet_operator.render.budgets import budget
from tercet_operator.render.pod_version import PodFeatures, pod_features
from tercet_operator.render.source_claims import mount_source_claims
from tercet_operator.render.workloads import Workload, deployment, owned_object, pod_template, service

SETTINGS_FILE = Path("/etc/tercet/settings/settings.json")
KEYS_DIR = Path("/etc/tercet/keys")
KEYS_VOLUME = "keys"
MAX_CONFIG_MAP_BYTES = 1 << 20
_RBAC = "rbac.authorization.k8s.io"
_LEAVE_SECONDS = 5
"""How long a terminating gateway goes on accepting requests, while nodes take it out of the Service."""


def gateway_objects(workload: Workload, *, decode_surges: bool) -> list[Object]:
    """Unless decode surges, a rollout may leave it with no pod for a while, so requests must wait for one."""
    pool, name = workload.pool, workload.pool.metadata.name
    workers = ServiceWorkers(
        namespace=pool.metadata.namespace or "default",
        prefill_service=names.child_name(name, "prefill"),
        decode_service=names.child_name(name, "decode"),
        tools_service=names.child_name(name, "tools") if pool.spec.tools else None,
    )
    settings = gateway_settings(pool, host=pods.ALL_ADDRESSES, workers=workers, keys_dir=KEYS_DIR)
    wakes = settings.wakes or not decode_surges
    update = {"wakes": wakes, "transports": credentials.gateway_transports(pool)}
    settings = credentials.with_credentials(pool, settings.model_copy(update=update))
    text = settings.to_json()
    pods.check_size(text, MAX_CONFIG_MAP_BYTES, ("spec", "models"), "the gateway's ConfigMap")
    template = pod_template(workload, _pod(workload, settings))
    return [
        *_rbac(pool, template["spec"].get("serviceAccountName")),
        owned_object(pool, "gateway", "v1", "ConfigMap", data={SETTINGS_FILE.name: text}),
        _service(workload),
        deployment(workload, template, surge=True),
        budget(workload),
    ]


def _service(workload: Workload) -> Object:
    fields = workload.pool.spec.gateway.service.to_dict()
    labels, annotations, node_port = (fields.pop(key, None) for key in ("labels", "annotations", "nodePort"))
    obj = service(workload, "http", HTTP_PORT, target="http", **fields)
    obj["metadata"] |= {"name": workload.pool.metadata.name, "labels": labels | obj["metadata"]["labels"]}
    if annotations:
        obj["metadata"]["annotations"] = annotations
    if node_port:
        obj["spec"]["ports"][0]["nodePort"] = node_port
    return obj


def _rbac(pool: InferencePool, runs_as: object) -> list[Object]:
    """A `podTemplate` may name another ServiceAccount, and gateways must find their workers with that too."""
    name = names.child_name(pool.metadata.name, "gateway")
    verbs = ["get", "list", "watch"]
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": verbs}
    role = {"apiGroup": _RBAC, "kind": "Role", "name": name}
    accounts = [name, runs_as] if runs_as and runs_as != name else [name]
    subjects = [{"kind": "ServiceAccount", "name": account} for account in accounts]
    return [
        owned_object(pool, "gateway", "v1", "ServiceAccount"),
        owned_object(pool, "gateway", f"{_RBAC}/v1", "Role", rules=[rule]),
        owned_object(pool, "gateway", f"{_RBAC}/v1", "RoleBinding", roleRef=role, subjects=subjects),
    ]


def _pod(workload: Workload, settings: GatewaySettings) -> Object:
    pool, args = workload.pool, ["run", "gateway", "--settings", str(SETTINGS_FILE)]
    name = names.child_name(pool.metadata.name, workload.name)
    container = pods.container(workload, workload.image, args=args, port=("http", HTTP_PORT))
    container |= pods.probes(
        alive={"httpGet": {"path": "/healthz", "port": "http"}},
        ready={"httpGet": {"path": "/readyz", "port": "http"}},
    )
    container["lifecycle"] = {"preStop": {"sleep": {"seconds": _LEAVE_SECONDS}}}

    pod = pods.pod(workload, container, stop_seconds=_LEAVE_SECONDS + settings.stop_seconds)
    pod["serviceAccountName"] = name
    if pod_features(pool).spreads_gateways:
        pod |= _spread(workload)
    pods.mount(pod, "settings", SETTINGS_FILE.parent, {"configMap": {"name": name}})
    credentials.mount_credentials(pool, pod, gateway=True)
    if secret := keys_secret(pool.metadata.name, pool.spec.gateway.auth):
        mount_keys(pod, secret, pod_features(pool))
    mount_source_claims(pool, pod)
    return pod


def _spread(workload: Workload) -> Object:
    """Prefers other nodes and zones than those of the gateways with the same template, which will stay.

    Zones have an anti-affinity, because a node that lacks one constraint's label is scored by no constraint.
    """
    peers = {
        "labelSelector": {"matchLabels": names.selector(workload.pool.metadata.name, workload.name)},
        "matchLabelKeys": ["pod-template-hash"],
    }
    nodes = {"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    zones = {"weight": 100, "podAffinityTerm": peers | {"topologyKey": "topology.kubernetes.io/zone"}}
    return {
        "topologySpreadConstraints": [peers | nodes],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [zones]}},
    }


def keys_secret(pool: str, auth: AuthSpec) -> str | None:
    """The Secret with the API keys, if the pool asks for any."""
    return (auth.secret_name or names.keys_secret_name(pool)) if auth.mode == "apiKey" else None


def mount_keys(pod: Object, secret: str, features: PodFeatures) -> None:
    """Mounts the API keys' Secret, in place of any that the pod has."""
    source = {"secret": {"secretName": secret, **({"optional": True} if features.optional_keys else {})}}
    if KEYS_VOLUME not in (volumes := [volume["name"] for volume in pod["volumes"]]):
        pods.mount(pod, KEYS_VOLUME, KEYS_DIR, source)
    else:
        pod["volumes"][volumes.index(KEYS_VOLUME)] = {"name": KEYS_VOLUME, **source}
