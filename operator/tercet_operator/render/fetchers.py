"""Init containers that run `tercet fetch`, to prepare files that a third-party server reads."""

from pathlib import Path

from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import SETTINGS_VARIABLE
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.defaults import model_records
from tercet_operator.render.workloads import Workload

TOKENIZER = "tercet-tokenizer"
"""The name of the volume for a converted tokenizer, and of the init container that fills it."""
_TOKENIZER_FOLDER = Path("/var/cache/tercet/tokenizer")
_RESOURCES = {"cpu": "500m", "memory": "1Gi"}
_INHERITED = ("envFrom", "imagePullPolicy", "securityContext", "terminationMessagePolicy", "volumeMounts")


def add_fetcher(workload: Workload, pod: Object, name: str, settings: FetchSettings) -> None:
    """`pod` has its `podTemplate` merged in, so that a token or a cache that it adds is used here too."""
    if (main := next((it for it in pod["containers"] if it["name"] == workload.role), None)) is None:
        return
    env = [it for it in main.get("env", ()) if it["name"] != SETTINGS_VARIABLE]
    fetcher = {field: main[field] for field in _INHERITED if field in main} | {
        "name": name,
        "image": workload.image,
        "command": ["tercet"],
        "args": ["fetch", "/dev/null"],
        "env": [*env, pods.settings_variable(settings, ("spec", "models"))],
        # With equal requests and limits, it fits any quota and keeps a pod in the Guaranteed class.
        "resources": {"requests": dict(_RESOURCES), "limits": dict(_RESOURCES)},
    }
    pod["initContainers"] = [*pod.get("initContainers", ()), fetcher]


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
