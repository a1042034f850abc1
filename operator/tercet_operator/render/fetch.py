"""Renders the Job that resolves a pool's models and fills its model cache.

The Job must see what a worker will see. So it gets decode's pod, with its variables, volumes and identity,
but with no accelerator, cold tier or credentials. It runs the gateway's image, which is Tercet's and small.
"""

import copy
from collections.abc import Collection, Mapping, Sequence

from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.registry import drivers_for, enabled_drivers
from tercet_core.errors import FieldError
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import AdapterSpec, InferencePool, ModelSource, ModelSpec
from tercet_core.settings.process import SETTINGS_VARIABLE, ModelSettings
from tercet_core.settings.proxy import PROXY_ROLE
from tercet_operator.kube import names
from tercet_operator.kube.cache import digest
from tercet_operator.kube.kinds import Object
from tercet_operator.render import credentials, isolation
from tercet_operator.render.defaults import pinned
from tercet_operator.render.disks import COLD_VOLUME
from tercet_operator.render.fetchers import FETCHERS, MODEL, without_devices
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.plugins import PLUGINS
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.pods import ALL_ADDRESSES, MODEL_CACHE, USER_ID, settings_variable
from tercet_operator.render.source_claims import is_source_mount
from tercet_operator.render.workloads import owned_object, pod_patch

FETCH_CONTAINER = "decode"
"""The container keeps decode's name, because variables and volumes may refer to it."""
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
_OUR_INIT = (PROXY_ROLE, PLUGINS, *FETCHERS)
_WHOLE_CACHE = {"name": MODELS_VOLUME, "mountPath": MODEL_CACHE}
_REPORT = "/dev/termination-log"
_REQUESTS = {"cpu": "100m", "memory": "256Mi"}
_LIMITS = {"cpu": "2", "memory": "2Gi"}
_ENDLESS = 2**31 - 1


def fetch_job(
    pool: InferencePool,
    models: Sequence[ModelSource],
    accelerators: Accelerators,
    pods: Mapping[str, Object],
    *,
    takes_claim: bool = False,
) -> Object:
    """The Job that fetches these models, at their recorded commits if they have any.

    `pods` has each workload's pod spec. With `takes_claim`, the kubelet gives the model cache to the pod's
    group. That suits only an empty one.
    """
    decode = next(driver for driver in drivers_for(pool, accelerators) if driver.group.role == "decode")
    wanted = [pinned(pool, model) for model in models]
    settings = FetchSettings(
        models=tuple(
            ModelSettings(name=m.name, source=m.source, revision=m.revision, task=m.task)
            for m in wanted
            if isinstance(m, ModelSpec)
        ),
        adapters=tuple(it.to_settings() for it in wanted if isinstance(it, AdapterSpec)),
        weights=pool.spec.model_cache is not None,
        any_family=not decode.builtin_backend,
        backends=tuple(
            sorted({it.builtin_backend or "" for it in enabled_drivers(pool, accelerators)} - {""})
        ),
        progress_host=ALL_ADDRESSES if pool.spec.model_cache else None,
        server_files=_server_files(pool, accelerators),
    )
    try:
        template = _template(decode, pods, settings, takes_claim=takes_claim)
    except (AttributeError, TypeError):
        path = (*decode.group.path, "podTemplate")
        raise FieldError(path, "a field has a type that a pod cannot have") from None
    # A Job's pod is immutable, so the Job's name has the pod's digest.
    name = names.fetch_job_name(pool.metadata.name, digest(template))
    spec = {"backoffLimit": _ENDLESS, "template": template}
    return owned_object(pool, names.FETCH, "batch/v1", "Job", name=name, spec=spec)


def _server_files(pool: InferencePool, accelerators: Accelerators) -> tuple[str, ...] | None:
    servers = [driver for driver in enabled_drivers(pool, accelerators) if driver.http_server]
    if not (servers and pod_features(pool).fetches_for_servers):
        return None
    return tuple(sorted({pattern for driver in servers for pattern in driver.server_inputs().files}))


def _template(
    driver: EngineDriver, pods: Mapping[str, Object], settings: FetchSettings, *, takes_claim: bool
) -> Object:
    pool, spec, decode = driver.pool, driver.group.spec, pods[driver.group.name]
    pod = _pick(decode, _POD_FIELDS) | _placement(decode, driver.accelerator.spec.scheduling.node_selector)
    pod |= {
        "containers": [_container(driver, pods, settings)],
        # The node then tries again with back-off, and the pod's status keeps the last error.
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
    }
    if "volumes" in pod:
        sources = filter(is_source_mount, pod["containers"][0].get("volumeMounts", ()))
        empty = set(_LEFT_EMPTY) - {mount.get("name") for mount in sources}
        pod["volumes"] = [
            {"name": it["name"], "emptyDir": {}} if it["name"] in empty else it for it in pod["volumes"]
        ]
    pulls = (*decode.get("imagePullSecrets", ()), *pods["gateway"].get("imagePullSecrets", ()))
    if secrets := {it["name"]: it for it in pulls}:  # The init containers' images are decode's.
        pod["imagePullSecrets"] = list(secrets.values())
    # The user's init containers stay, since they may be what puts a model in its folder.
    if given_init := [it for it in decode.get("initContainers", ()) if it["name"] not in _OUR_INIT]:
        pod["initContainers"] = [without_devices(container) for container in given_init]
    given_mounts = spec.container_patch(FETCH_CONTAINER).get("volumeMounts") or ()
    read_only = any(it.get("readOnly") and it["mountPath"] == MODEL_CACHE for it in given_mounts)
    if pool.spec.model_cache and pod_features(pool).read_only_models and not read_only:
        pod = _writing_models(pod, pod_patch(spec), takes_claim=takes_claim)
    labels = names.labels(pool.metadata.name, names.FETCH)
    given = _pick((spec.pod_template or {}).get("metadata") or {}, ("labels", "annotations"))
    return {"metadata": given | {"labels": given.get("labels", {}) | labels}, "spec": pod}


def _writing_models(pod: Object, patch: Object, *, takes_claim: bool) -> Object:
    """The pod with the model cache writable. A volume that decode's `podTemplate` gives is not changed."""
    pod = copy.deepcopy(pod)
    if MODELS_VOLUME not in isolation.claims(patch):
        isolation.claims(pod).get(MODELS_VOLUME, {}).pop("readOnly", None)
    main = pod["containers"][0]
    mounts = [it for it in main.get("volumeMounts", ()) if it.get("name") == MODELS_VOLUME]
    for mount in mounts:
        if not is_source_mount(mount):
            mount.pop("readOnly", None)
    # An empty cache shows that the claim is empty only if the cache is the whole volume.
    whole = {"name": "HF_HOME", "value": MODEL_CACHE} in main["env"] and mounts[:1] == [_WHOLE_CACHE]
    if takes_claim and whole:
        pod.setdefault("securityContext", {}).setdefault("fsGroup", USER_ID)
    else:
        isolation.drop_fs_group(pod, patch)
    return pod


def _container(driver: EngineDriver, pods: Mapping[str, Object], settings: FetchSettings) -> Object:
    decode = _fetching(pods, driver.group.name)
    env = {variable["name"]: variable for variable in decode.get("env", [])}
    if driver.http_server:
        env.pop(driver.http_server.key_variable, None)
    for role in pods:
        for variable in _fetching(pods, role).get("env", []):
            if str(variable["name"]).startswith("HF_"):  # A token may be given to one role only.
                env.setdefault(variable["name"], variable)
    env[SETTINGS_VARIABLE] = settings_variable(settings, ("spec", "models"))
    # A namespace's quota may demand limits. If so, decode has them.
    limits = _pick(_LIMITS, decode.get("resources", {}).get("limits", {}))
    return _pick(decode, _CONTAINER_FIELDS) | {
        **_pick(_main(pods, "gateway"), ("image", "imagePullPolicy")),
        "command": ["tercet"],
        "args": ["fetch", _REPORT],
        "env": list(env.values()),
        "resources": {"requests": dict(_REQUESTS)} | ({"limits": limits} if limits else {}),
    }


def _fetching(pods: Mapping[str, Object], role: str) -> Object:
    """The role's container, with the variables and mounts that let it fetch. A server's own is offline."""
    fetcher: Object = next((it for it in pods[role].get("initContainers", ()) if it["name"] == MODEL), {})
    return _main(pods, role) | _pick(fetcher, ("env", "volumeMounts"))


def _main(pods: Mapping[str, Object], role: str) -> Object:
    containers: list[Object] = pods[role].get("containers", [])
    for container in containers:
        if container["name"] == role:
            return container
    raise FieldError(("spec", role, "podTemplate"), f"must not remove the container {role}")


def _placement(decode: Object, accelerator_nodes: Mapping[str, str]) -> Object:
    """The accelerator's nodes are only preferred: a new claim is bound to the zone of its first pod."""
    selector = {key: it for key, it in decode.get("nodeSelector", {}).items() if key not in accelerator_nodes}
    affinity = dict(decode.get("affinity", {}).get("nodeAffinity", {}))
    if accelerator_nodes:
        terms = [{"key": key, "operator": "In", "values": [it]} for key, it in accelerator_nodes.items()]
        affinity["preferredDuringSchedulingIgnoredDuringExecution"] = [
            {"weight": 100, "preference": {"matchExpressions": terms}}
        ]
    placement = {"nodeSelector": selector, "affinity": {"nodeAffinity": affinity} if affinity else {}}
    return {field: value for field, value in placement.items() if value}


def _pick(source: Mapping[str, object], fields: Collection[str]) -> Object:
    return {field: value for field, value in source.items() if field in fields and value is not None}
