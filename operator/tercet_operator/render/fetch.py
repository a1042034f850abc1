"""The Job that resolves a pool's models and fills its cache.

It must see what a worker will see, so its pod is decode's with the same variables, volumes and identity, but
with no accelerator, cold tier or credentials. It runs the gateway's image, which is Tercet's and small.
"""

import copy
import hashlib
import json
from collections.abc import Collection, Mapping

from tercet_core.errors import ManifestError
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import SETTINGS_VARIABLE
from tercet_core.settings.proxy import KEY_VARIABLE
from tercet_operator.kube import names
from tercet_operator.kube.names import Role
from tercet_operator.render import credentials, isolation, tls_proxy
from tercet_operator.render.disks import COLD_VOLUME
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.objects import Object, child, pod_patch
from tercet_operator.render.pod_version import pod_version
from tercet_operator.render.pods import MODEL_CACHE, USER_ID, settings_variable

CONTAINER = "decode"
"""Not renamed, because variables and volumes may refer to it."""
_POD_FIELDS = (
    "automountServiceAccountToken",
    "dnsConfig",
    "dnsPolicy",
    "enableServiceLinks",
    "hostAliases",
    "hostNetwork",
    "priorityClassName",
    "securityContext",
    "serviceAccountName",
    "tolerations",
    "volumes",
)
_CONTAINER_FIELDS = (
    "name",
    "envFrom",
    "securityContext",
    "terminationMessagePolicy",
    "volumeMounts",
    "workingDir",
)
_LEFT_EMPTY = (COLD_VOLUME, *credentials.VOLUMES)
"""The cold tier's claim may be on another node. An init container may still mount any of these."""
_WHOLE_CACHE = {"name": MODELS_VOLUME, "mountPath": MODEL_CACHE}
_REPORT = "/dev/termination-log"
_REQUESTS = {"cpu": "100m", "memory": "256Mi"}
_LIMITS = {"cpu": "2", "memory": "2Gi"}
_ENDLESS = 2**31 - 1


def fetch_job(
    pool: InferencePool,
    pods: Mapping[Role, Object],
    accelerator_nodes: Mapping[str, str],
    settings: FetchSettings,
    *,
    takes_claim: bool = False,
) -> Object:
    """`pods` has each role's rendered pod spec. The name changes with the pod, which a Job cannot change.

    With `takes_claim`, the kubelet gives the model cache to the pod's group. That suits only an empty one.
    """
    decode = pods["decode"]
    pod = _pick(decode, _POD_FIELDS) | _placement(decode, accelerator_nodes)
    pod |= {
        "containers": [_container(pods, settings)],
        # The node then tries again with back-off, and the pod's status keeps the last error.
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
    }
    if "volumes" in pod:
        pod["volumes"] = [
            {"name": it["name"], "emptyDir": {}} if it["name"] in _LEFT_EMPTY else it for it in pod["volumes"]
        ]
    secrets = {
        it["name"]: it for spec in (decode, pods["gateway"]) for it in spec.get("imagePullSecrets", [])
    }
    if secrets:  # The init containers' images are decode's.
        pod["imagePullSecrets"] = list(secrets.values())
    # They may be what puts a model in its folder.
    if given_init := [it for it in decode.get("initContainers", ()) if it["name"] != tls_proxy.CONTAINER]:
        pod["initContainers"] = [_without_devices(container) for container in given_init]
    given_mounts = pool.spec.decode.container_patch(CONTAINER).get("volumeMounts") or ()
    read_only = any(it.get("readOnly") and it["mountPath"] == MODEL_CACHE for it in given_mounts)
    if pool.spec.model_cache and pod_version(pool) > 1 and not read_only:
        pod = _writing_models(pod, pod_patch(pool.spec.decode), takes_claim=takes_claim)
    labels = names.labels(pool.metadata.name, names.FETCH)
    given = _pick((pool.spec.decode.pod_template or {}).get("metadata") or {}, ("labels", "annotations"))
    template = {"metadata": given | {"labels": given.get("labels", {}) | labels}, "spec": pod}
    digest = hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()
    name = names.fetch_job_name(pool.metadata.name, digest)
    job = child(
        pool, "decode", "batch/v1", "Job", name=name, spec={"backoffLimit": _ENDLESS, "template": template}
    )
    job["metadata"]["labels"] = labels
    return job


def _writing_models(pod: Object, patch: Object, *, takes_claim: bool) -> Object:
    """Decode only reads the claim. A volume that its `podTemplate` gives stays as it is given."""
    pod = copy.deepcopy(pod)
    if MODELS_VOLUME not in isolation.claims(patch):
        isolation.claims(pod).get(MODELS_VOLUME, {}).pop("readOnly", None)
    main = pod["containers"][0]
    mounts = [it for it in main.get("volumeMounts", ()) if it.get("name") == MODELS_VOLUME]
    for mount in mounts:
        mount.pop("readOnly", None)
    # The Job has found its cache empty, which says nothing of a volume that the cache is only a part of.
    whole = {"name": "HF_HOME", "value": MODEL_CACHE} in main["env"] and mounts[:1] == [_WHOLE_CACHE]
    if takes_claim and whole:
        pod.setdefault("securityContext", {}).setdefault("fsGroup", USER_ID)
    else:
        isolation.drop_fs_group(pod, patch)
    return pod


def _container(pods: Mapping[Role, Object], settings: FetchSettings) -> Object:
    decode = _main(pods, "decode")
    env = {variable["name"]: variable for variable in decode.get("env", [])}
    env.pop(KEY_VARIABLE, None)
    for role in pods:
        for variable in _main(pods, role).get("env", []):
            if str(variable["name"]).startswith("HF_"):  # A token may be given to one role only.
                env.setdefault(variable["name"], variable)
    env[SETTINGS_VARIABLE] = settings_variable(settings, "spec.models")
    # A namespace's quota may demand limits. If so, decode has them.
    limits = _pick(_LIMITS, decode.get("resources", {}).get("limits", {}))
    return _pick(decode, _CONTAINER_FIELDS) | {
        **_pick(_main(pods, "gateway"), ("image", "imagePullPolicy")),
        "command": ["tercet"],
        "args": ["fetch", _REPORT],
        "env": list(env.values()),
        "resources": {"requests": dict(_REQUESTS)} | ({"limits": limits} if limits else {}),
    }


def _main(pods: Mapping[Role, Object], role: Role) -> Object:
    containers: list[Object] = pods[role].get("containers", [])
    for container in containers:
        if container["name"] == role:
            return container
    raise ManifestError(f"spec.{role}.podTemplate: must not remove the container {role}")


def _placement(decode: Object, accelerator_nodes: Mapping[str, str]) -> Object:
    """The accelerator's nodes are only preferred: a new claim is bound to the zone of its first pod."""
    selector = {
        key: value for key, value in decode.get("nodeSelector", {}).items() if key not in accelerator_nodes
    }
    affinity = dict(decode.get("affinity", {}).get("nodeAffinity", {}))
    if accelerator_nodes:
        terms = [
            {"key": key, "operator": "In", "values": [value]} for key, value in accelerator_nodes.items()
        ]
        affinity["preferredDuringSchedulingIgnoredDuringExecution"] = [
            {"weight": 100, "preference": {"matchExpressions": terms}}
        ]
    placement = {"nodeSelector": selector, "affinity": {"nodeAffinity": affinity} if affinity else {}}
    return {field: value for field, value in placement.items() if value}


def _without_devices(container: Object) -> Object:
    sections = _pick(container.get("resources", {}), ("requests", "limits"))
    resources = {
        section: {name: amount for name, amount in amounts.items() if "/" not in name}
        for section, amounts in sections.items()
    }
    return container | {"resources": resources}


def _pick(source: Mapping[str, object], fields: Collection[str]) -> Object:
    return {field: value for field, value in source.items() if field in fields and value is not None}
