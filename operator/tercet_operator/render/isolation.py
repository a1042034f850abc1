"""Keeps a pod's containers from reading each other's secrets, and the pod from changing shared volumes.

These steps run after `podTemplate` is merged, since it can add containers and claims. They change nothing
that it sets itself.
"""

from tercet_operator.kube.kinds import Object

MODELS_VOLUME = "models"


def hide_processes_from_sidecars(pod: Object, patch: Object) -> None:
    """In a shared process namespace, a container reads the others' files and variables through /proc."""
    sidecars = [it for it in pod.get("initContainers", ()) if it.get("restartPolicy") == "Always"]
    if (sidecars or len(pod["containers"]) > 1) and "shareProcessNamespace" not in patch:
        pod.pop("shareProcessNamespace", None)


def keep_ownership_of_claims(pod: Object, patch: Object) -> None:
    """With `fsGroup`, a kubelet changes the group and mode of every file on a claim that is not read-only."""
    containers = (*pod["containers"], *pod.get("initContainers", ()))
    mounts = [mount for container in containers for mount in container.get("volumeMounts", ())]
    written = {mount.get("name") for mount in mounts if not mount.get("readOnly")}
    for name, claim in claims(pod).items():
        if name not in written:
            claim.setdefault("readOnly", True)
    if MODELS_VOLUME in written and MODELS_VOLUME in claims(pod):
        drop_fs_group(pod, patch)


def drop_fs_group(pod: Object, patch: Object) -> None:
    """The pod stays in the group, so it can still use files that the group owns."""
    context = pod.get("securityContext", {})
    if "fsGroup" in context and "fsGroup" not in (patch.get("securityContext") or {}):
        context["supplementalGroups"] = [*context.get("supplementalGroups", ()), context.pop("fsGroup")]
        context.pop("fsGroupChangePolicy", None)


def claims(pod: Object) -> dict[str, Object]:
    """The sources of the volumes that are claims, by the volumes' names."""
    sources = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod.get("volumes") or ()}
    return {name: source for name, source in sources.items() if isinstance(source, dict)}
