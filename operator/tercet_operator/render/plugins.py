"""Gives a third-party server Tercet's plugins, which an init container copies from Tercet's image."""

from pathlib import Path

from tercet_core.engines.driver import HttpServer
from tercet_core.errors import FieldError
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.workloads import Workload

PLUGINS = "tercet-plugins"
"""The name of the volume, and of the init container that fills it."""
_FOLDER = Path("/var/lib/tercet/plugins")
_SHARED_MEMORY = "/dev/shm"
_RESOURCES = {"cpu": "200m", "memory": "128Mi"}


def plugins_in_pod(workload: Workload, *, needed: bool) -> Path | None:
    """None if the pool's image has no plugins, or if a `podTemplate` starts the server in its own way."""
    if "command" not in workload.spec.container_patch(workload.role):
        return _FOLDER if pod_features(workload.pool).launches_servers else None
    if needed:
        message = "`command` would replace the launcher that joins a replica's pods"
        raise FieldError((*workload.path, "podTemplate"), message, "remove it, or nodes")
    return None


def add_plugins(workload: Workload, server: HttpServer, pod: Object) -> None:
    """Starts the server through the plugins, with the CPU limit that they divide between its ranks."""
    (main,) = pod["containers"]
    main["command"] = ["python3", str(_FOLDER / server.plugin_package), *main["command"]]
    limit = {"resourceFieldRef": {"resource": "limits.cpu"}}
    main["env"].append({"name": "TERCET_CPU_LIMIT", "valueFrom": limit})
    pods.mount(pod, PLUGINS, _FOLDER, {"emptyDir": {}})
    copier = pods.inherited_fields(main) | {
        "name": PLUGINS,
        "image": workload.image,
        "command": ["tercet"],
        "args": ["copy-plugins", server.plugin_package, str(_FOLDER)],
        # With equal requests and limits, it fits any quota and keeps a pod in the Guaranteed class.
        "resources": {"requests": dict(_RESOURCES), "limits": dict(_RESOURCES)},
        "volumeMounts": [{"name": PLUGINS, "mountPath": str(_FOLDER)}],
    }
    pod["initContainers"] = [*pod.get("initContainers", ()), copier]


def mark_own_shared_memory(workload: Workload, pod: Object) -> None:
    """Lets the launcher clean /dev/shm, unless the merged `pod` shares it with other pods."""
    own = [volume["name"] for volume in pod.get("volumes", ()) if "emptyDir" in volume]
    if main := pods.main_container(workload, pod):
        mounts = {mount["mountPath"]: mount.get("name") for mount in main.get("volumeMounts", ())}
        if str(_FOLDER) in mounts and mounts.get(_SHARED_MEMORY) in own:
            main["env"] = [*main.get("env", ()), {"name": "TERCET_OWN_SHM", "value": _SHARED_MEMORY}]
