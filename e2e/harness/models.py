"""What the stories about models need: a gated hub inside the cluster, and an empty claim to fill."""

import json
import runpy
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from harness.kubectl import Kubectl, core

_SCRIPT = Path(__file__).parents[2] / "tests/support/hub.py"
HUB = SimpleNamespace(**runpy.run_path(str(_SCRIPT)))
_SNAPSHOT = "/models/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/*"
_SCRATCH = "/var/tmp/tercet-e2e-scratch"


@dataclass(frozen=True)
class Hub:
    kubectl: Kubectl
    url: str

    def move_main(self):
        self.kubectl("get", "--raw", self._path("move"))

    def weight_downloads(self):
        """The commit of each."""
        downloads = json.loads(self.kubectl("get", "--raw", self._path("downloads")))
        return [commit for commit, name in downloads if name.endswith(".safetensors")]

    def _path(self, page):
        return f"/api/v1/namespaces/{self.kubectl.namespace}/pods/hub:{HUB.PORT}/proxy/{page}"


@contextmanager
def running_hub(kubectl, image):
    """It serves the demo's model, out of the claim `models`, under another name."""
    container = {
        "name": "hub",
        "image": image,
        "command": ["sh", "-c", f'exec python -c "$0" {_SNAPSHOT}', _SCRIPT.read_text()],
        "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
        "readinessProbe": {"tcpSocket": {"port": HUB.PORT}, "periodSeconds": 1},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    with _pod(
        kubectl, "hub", container, {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}
    ):
        yield Hub(kubectl, f"http://{kubectl.get('pod/hub')['status']['podIP']}:{HUB.PORT}")


@contextmanager
def empty_claim(kubectl, name, image, *, like_a_disk=False):
    """On a new folder of the node. Only root can open that to the pods' user, so a pod elsewhere does.

    `like_a_disk` leaves it closed, and makes it a kind of volume that `fsGroup` applies to. Yields a function
    that runs a shell command there as root.
    """
    outside, volume = Kubectl("default"), f"{kubectl.namespace}-{name}"
    container = {
        "name": "root",
        "image": image,
        "command": ["sleep", "infinity"],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "securityContext": {"runAsUser": 0},
    }
    scratch = {"name": "scratch", "hostPath": {"path": _SCRATCH, "type": "DirectoryOrCreate"}}
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    folder = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": f"{_SCRATCH}/{volume}"}}
    if like_a_disk:
        linux = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
        folder |= {
            "local": folder.pop("hostPath"),
            "nodeAffinity": {"required": {"nodeSelectorTerms": [linux]}},
        }
    claim = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": volume}
    with _pod(outside, volume, container, scratch):
        outside("exec", volume, "--", "mkdir", f"--mode={755 if like_a_disk else 777}", f"/scratch/{volume}")
        try:
            kubectl.apply(
                core("PersistentVolume", volume, spec=shared | folder),
                core("PersistentVolumeClaim", name, spec=shared | claim),
            )
            yield lambda command, stdin="": outside(
                "exec", "-i", volume, "--", "sh", "-c", f"cd /scratch/{volume} && {command}", stdin=stdin
            )
        finally:
            kubectl("delete", f"pvc/{name}", f"pv/{volume}", "--ignore-not-found", "--wait=false")
            outside("exec", volume, "--", "rm", "-r", f"/scratch/{volume}")


@contextmanager
def _pod(kubectl, name, container, volume):
    spec = {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 0}
    kubectl.apply(core("Pod", name, spec=spec))
    try:
        kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=1m")
        yield
    finally:
        kubectl("delete", "pod", name, "--wait=false")
