"""Mounts the claims of a pool's `pvc://` sources, read-only, in the pods that read models."""

from tercet_core.resources.pool import InferencePool
from tercet_core.settings.sources import CLAIMS_FOLDER, claim_of
from tercet_operator.kube.kinds import Object
from tercet_operator.render import isolation


def mount_source_claims(pool: InferencePool, pod: Object) -> None:
    """Call it when the pod has its other claims."""
    sources = (it.source for it in (*pool.spec.models, *pool.spec.adapters()))
    for index, claim in enumerate(sorted(set(filter(None, map(claim_of, sources))))):
        # With many drivers, a pod that has two volumes of one claim never starts.
        mounted = {source["claimName"]: name for name, source in isolation.claims(pod).items()}
        if (volume := mounted.get(claim)) is None:
            volume = f"tercet-source-{index}"
            pod["volumes"].append({"name": volume, "persistentVolumeClaim": {"claimName": claim}})
        mount = {"name": volume, "mountPath": str(CLAIMS_FOLDER / claim), "readOnly": True}
        pod["containers"][0]["volumeMounts"].append(mount)


def is_source_mount(mount: Object) -> bool:
    return str(mount.get("mountPath")).startswith(f"{CLAIMS_FOLDER}/")
