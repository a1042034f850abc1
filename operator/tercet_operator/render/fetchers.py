"""Init containers that run `tercet fetch`, to prepare files that a third-party server reads."""

import copy
from pathlib import Path

from tercet_core.engines.driver import EngineDriver
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import SETTINGS_VARIABLE
from tercet_core.settings.sources import is_path
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.defaults import model_records
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.workloads import Workload

MODEL = "tercet-model"
"""The name of the volume with links to a model's files, and of the init container that fetches them."""
_MODEL_FOLDER = Path("/var/cache/tercet/model")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": "/tmp/huggingface/modules"}
"""transformers copies a model's own code into the second, by default in the read-only cache."""
TOKENIZER = "tercet-tokenizer"
"""The name of the volume for a converted tokenizer, and of the init container that fills it."""
ADAPTERS = "tercet-adapters"
"""The name of the volume for adapters, and of the init container that fills it."""
FETCHERS = (ADAPTERS, TOKENIZER, MODEL)
_TOKENIZER_FOLDER = Path("/var/cache/tercet/tokenizer")
_RESOURCES = {"cpu": "500m", "memory": "1Gi"}


def add_fetcher(workload: Workload, pod: Object, name: str, settings: FetchSettings) -> None:
    """`pod` has its `podTemplate` merged in, so that a token or a cache that it adds is used here too."""
    if (main := pods.main_container(workload, pod)) is None:
        return
    env = [it for it in main.get("env", ()) if it["name"] != SETTINGS_VARIABLE]
    fetcher = copy.deepcopy(pods.inherited_fields(main, "envFrom", "volumeMounts")) | {
        "name": name,
        "image": workload.image,
        "command": ["tercet"],
        "args": ["fetch", "/dev/null"],
        "env": [*env, pods.settings_variable(settings, ("spec", "models"))],
        # With equal requests and limits, it fits any quota and keeps a pod in the Guaranteed class.
        "resources": {"requests": dict(_RESOURCES), "limits": dict(_RESOURCES)},
    }
    pod["initContainers"] = [*pod.get("initContainers", ()), fetcher]


def model_in_pod(pool: InferencePool) -> list[Path]:
    """The folder in which a server finds its model. Empty if it is to be given the model's `source`."""
    as_it_is = is_path(pool.spec.models[0].source) or not pod_features(pool).fetches_for_servers
    return [] if as_it_is else [_MODEL_FOLDER]


def mount_model(pool: InferencePool, pod: Object) -> None:
    for folder in model_in_pod(pool):
        pods.mount(pod, MODEL, folder, {"emptyDir": {}}, read_only=False)


def server_writes_models(driver: EngineDriver) -> bool:
    """Whether the server itself downloads into the model cache."""
    inputs, checkpoints = driver.server_inputs(), (it.checkpoint for it in model_records(driver.pool))
    fetches_code = inputs.runs_code and any(it and it.code_elsewhere for it in checkpoints)
    return inputs.needs_hub or fetches_code or not pod_features(driver.pool).fetches_for_servers


def add_model_fetcher(workload: Workload, driver: EngineDriver, pod: Object) -> None:
    """Add it after the other fetchers, which inherit from the server: this takes the server offline."""
    if (main := pods.main_container(workload, pod)) is None:
        return
    for folder in model_in_pod(workload.pool):
        models = tuple(model.to_settings() for model in workload.pool.spec.models)
        files = driver.server_inputs().files
        settings = FetchSettings(models=models, any_family=True, server_files=files, link_to=folder)
        add_fetcher(workload, pod, MODEL, settings)
        # A download needs more CPU than the other fetchers get. The pod reserves the server's anyway.
        pod["initContainers"][-1]["resources"] = without_devices(main)["resources"]
        if not server_writes_models(driver):
            _take_offline(main)


def without_devices(container: Object) -> Object:
    given = container.get("resources", {})
    resources = {
        section: {name: amount for name, amount in (given.get(section) or {}).items() if "/" not in name}
        for section in ("requests", "limits")
    }
    return container | {"resources": {section: amounts for section, amounts in resources.items() if amounts}}


def _take_offline(server: Object) -> None:
    given = {variable["name"] for variable in server.setdefault("env", [])}
    server["env"] += [{"name": name, "value": it} for name, it in _OFFLINE.items() if name not in given]
    for mount in server.get("volumeMounts", ()):
        if mount.get("name") in (MODEL, MODELS_VOLUME):
            mount["readOnly"] = True


def tokenizer_in_pod(pool: InferencePool) -> Path | None:
    """Where a server finds the model's converted tokenizer, if it needs one."""
    return _TOKENIZER_FOLDER if any(record.convert_tokenizer for record in model_records(pool)) else None


def mount_tokenizer(pool: InferencePool, pod: Object) -> None:
    if folder := tokenizer_in_pod(pool):
        pods.mount(pod, TOKENIZER, folder, {"emptyDir": {}}, read_only=False)


def add_tokenizer_fetcher(workload: Workload, pod: Object) -> None:
    if folder := tokenizer_in_pod(workload.pool):
        models = tuple(model.to_settings() for model in workload.pool.spec.models)
        add_fetcher(
            workload, pod, TOKENIZER, FetchSettings(models=models, any_family=True, tokenizer_to=folder)
        )
