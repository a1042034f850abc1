"""kubectl, in one namespace."""

import json
import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tercet_core.settings.process import METRICS_PORT


class CommandError(AssertionError):
    pass


def run(*command, stdin=None):
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise CommandError(f"{' '.join(result.args)}\n{result.stderr}")
    return result.stdout


@dataclass(frozen=True)
class Kubectl:
    namespace: str

    def __call__(self, *arguments, stdin=None):
        return run("kubectl", "--namespace", self.namespace, *arguments, stdin=stdin)

    def apply(self, *objects):
        self("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def patch(self, target, patch):
        self("patch", target, "--type", "merge", "--patch", json.dumps(patch))

    def get(self, target):
        """The object `kind/name`, or an empty dictionary if there is none."""
        return json.loads(self("get", target, "--ignore-not-found", "-o", "json") or "{}")

    def list(self, kinds, selector=""):
        return json.loads(self("get", kinds, "--selector", selector, "-o", "json"))["items"]

    def metric(self, pod, name, **labels):
        """The sum of a pod's samples with that name and those labels."""
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}:{METRICS_PORT}/proxy/metrics"
        return sum(
            sample.value
            for family in text_string_to_metric_families(self("get", "--raw", path))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    @contextmanager
    def port_forward(self, target, port):
        """Yields a local `host:port`."""
        command = ["kubectl", "--namespace", self.namespace, "port-forward", target, f":{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", forwarder.stdout.readline())
                assert address, f"cannot forward a port to {target}"
                yield address[0]
            finally:
                forwarder.terminate()

    def describe(self):
        """What someone who looks into a failure would ask for first."""
        parts = [self("get", "tpool,pods", "-o", "wide"), self("events")]
        for pod in self("get", "pods", "-o", "name").split():
            try:
                parts.append(f"--- {pod}\n{self('logs', pod, '--all-containers', '--tail=40')}")
            except CommandError as error:
                parts.append(str(error))
        return "\n".join(parts)


@contextmanager
def restricted_namespace(name):
    """A namespace whose pods must pass the `restricted` Pod Security Standard."""
    kubectl = Kubectl(name)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    try:
        yield kubectl
    finally:
        kubectl("delete", "namespace", name, "--ignore-not-found", "--wait=false")


@contextmanager
def model_claim(kubectl, node_folder):
    """The claim `models`, on a folder of the node, or without one, from the default storage class."""
    size = {"storage": "2Gi"}
    access = {"accessModes": ["ReadWriteOnce"]}
    claim = access | {"resources": {"requests": size}}
    volume = f"{kubectl.namespace}-models"
    if node_folder:
        spec = access | {"capacity": size, "hostPath": {"path": node_folder, "type": "Directory"}}
        spec["claimRef"] = {"namespace": kubectl.namespace, "name": "models"}
        kubectl.apply(core("PersistentVolume", volume, spec=spec))
        claim |= {"storageClassName": "", "volumeName": volume}
    kubectl.apply(core("PersistentVolumeClaim", "models", spec=claim))
    try:
        yield
    finally:
        kubectl("delete", "pv", volume, "--ignore-not-found", "--wait=false")


def core(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
