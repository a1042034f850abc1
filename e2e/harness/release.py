"""The chart's release, and the operator in it."""

import json
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.kubectl import Kubectl, run
from harness.story import eventually

CHART = Path(__file__).parents[2] / "charts" / "tercet"
NAME = "tercet"
DEPLOYMENT = f"deployment/{NAME}-operator"
_SELECTOR = "app.kubernetes.io/component=operator"


@dataclass(frozen=True)
class Release:
    kubectl: Kubectl
    image: str

    def install(self, *options, chart=CHART, **values):
        """Or upgrade. Values that are not given go back to their defaults."""
        repository, _, tag = self.image.rpartition(":")
        values = json.dumps({"image": {"repository": repository, "tag": tag}, **values})
        self._helm("upgrade", "--install", NAME, chart, "--values", "-", *options, stdin=values)

    def uninstall(self):
        self._helm("uninstall", NAME, "--ignore-not-found")

    def pods(self):
        return self.kubectl.list("pods", _SELECTOR)

    @contextmanager
    def checking_one_writer(self):
        """Fails if a pod that takes no Lease could reach the API server while any other pod could."""
        command = ["kubectl", "--namespace", self.kubectl.namespace, "get", "pods", "--watch"]
        fields = "{.type} {.object.metadata.name} {.object.status.phase} {.object.spec.volumes[*].name}"
        fields += ' {.object.spec.containers[0].env[*].name}{"\\n"}'
        options = ["--selector", _SELECTOR, "--output-watch-events", "--output", f"jsonpath={fields}"]
        with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as watch:
            try:
                first = watch.stdout.readline()
                yield
            finally:
                watch.terminate()
            events, live = [first, *watch.stdout], {}
        for event in events:
            kind, name, phase, *_ = event.split()
            live[name] = "TERCET_LEASE" in event
            if kind == "DELETED" or phase in ("Succeeded", "Failed") or "kube-api-access" not in event:
                del live[name]
            assert len(live) <= 1 or all(live.values()), "".join(events)
        assert live and all(live.values()), "".join(events)

    def leader(self):
        """The name of the pod that holds the Lease, if any does."""
        return self.kubectl.get(f"lease/{NAME}-operator").get("spec", {}).get("holderIdentity")

    def writes(self):
        """How many requests other than reads the running operator has made."""
        pod = self.pods()[0]["metadata"]["name"]
        name = "tercet_operator_api_requests_total"
        return sum(self.kubectl.metric(pod, name, method=method) for method in ("POST", "PATCH", "DELETE"))

    def reconciles(self):
        pod = self.pods()[0]["metadata"]["name"]
        return self.kubectl.metric(pod, "tercet_operator_reconciles_total", result="ok")

    @contextmanager
    def stopped(self):
        self.kubectl("scale", DEPLOYMENT, "--replicas=0")
        try:
            eventually(lambda: not self.pods())
            yield
        finally:
            self.kubectl("scale", DEPLOYMENT, "--replicas=1")
            self.wait_running()

    def wait_running(self):
        self.kubectl("rollout", "status", DEPLOYMENT, "--timeout=3m")

    def _helm(self, *arguments, stdin=None):
        run("helm", "--namespace", self.kubectl.namespace, *arguments, stdin=stdin)
