"""One pool, as its owner and its clients see it."""

import base64
import secrets
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import openai
import yaml

from harness.kubectl import Kubectl
from harness.story import eventually

DEMO = Path(__file__).parents[1] / "demo.yaml"
ROLES = ("prefill", "decode", "gateway")
# Not only the kinds that the operator makes, but those that Kubernetes makes from them.
CHILD_KINDS = "jobs,deploy,rs,pods,svc,endpointslices,configmaps,secrets,sa,roles,rolebindings,pdb,netpol"


@dataclass(frozen=True)
class Answer:
    text: str
    timings: dict


@dataclass(frozen=True)
class Pool:
    kubectl: Kubectl
    name: str
    direct: bool = False
    """Whether this machine can reach Services. If not, requests go through `kubectl port-forward`."""

    @property
    def target(self):
        return f"tpool/{self.name}"

    def apply(self, **spec):
        """The demo manifest under this name, with these sections of its spec replaced."""
        manifest = yaml.safe_load(DEMO.read_text())
        self.kubectl.apply(manifest | {"metadata": {"name": self.name}, "spec": manifest["spec"] | spec})

    def edit(self, **spec):
        self.kubectl.patch(self.target, {"spec": spec})

    def delete(self):
        self.kubectl("delete", self.target, "--ignore-not-found", "--timeout=1m")

    def wait_ready(self, timeout="3m"):
        self.kubectl("wait", "--for=condition=Ready", self.target, f"--timeout={timeout}")

    def condition(self, kind="Ready"):
        """An empty dictionary until the operator has judged the current spec."""
        pool = self.kubectl.get(self.target)
        for condition in pool.get("status", {}).get("conditions", []):
            if (
                condition["type"] == kind
                and condition.get("observedGeneration") == pool["metadata"]["generation"]
            ):
                return condition
        return {}

    def wait_reason(self, reason, kind="Ready", seconds=60):
        """Returns the message that goes with it."""
        eventually(lambda: self.condition(kind).get("reason") == reason, seconds)
        return self.condition(kind)["message"]

    def children(self, kinds=CHILD_KINDS):
        return self.kubectl.list(kinds, f"tercet.dev/pool={self.name}")

    def leftovers(self):
        """The names of its children, but for its keys, which outlive it."""
        return {child["metadata"]["name"] for child in self.children()} - {f"{self.name}-api-keys"}

    def deployment(self, role):
        return self.kubectl.get(f"deployment/{self.name}-{role}")

    def pods(self, role):
        """By name, without those that are stopping."""
        pods = self.kubectl.list("pods", f"tercet.dev/pool={self.name},tercet.dev/role={role}")
        return {pod["metadata"]["name"]: pod for pod in pods if "deletionTimestamp" not in pod["metadata"]}

    def key(self):
        return base64.b64decode(self.kubectl.get(f"secret/{self.name}-api-keys")["data"]["default"]).decode()

    def accepts(self, key):
        with self.client(key) as client:
            try:
                return bool(client.models.list().data)
            except openai.AuthenticationError:
                return False

    @contextmanager
    def client(self, key=None):
        """It never retries, which would hide a failed request."""
        endpoint = urlsplit(self.kubectl.get(self.target)["status"]["endpoint"])
        with (
            nullcontext(f"{endpoint.hostname}.cluster.local:{endpoint.port}")
            if self.direct
            else self.kubectl.port_forward(f"service/{self.name}", endpoint.port) as address,
            openai.OpenAI(
                base_url=f"http://{address}/v1", api_key=key or self.key(), max_retries=0, timeout=120
            ) as client,
        ):
            yield client


def ask(client, model="smol", max_tokens=16):
    """Stream an answer to a prompt that no worker has cached, and that is long enough to be handed off."""
    notes = (
        f"Note {secrets.token_hex(8)}. " + "France is a country in Europe, and Paris is its capital. " * 24
    )
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": f"{notes}\nWhat is the capital of France?"}],
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    chunks = list(stream)
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return Answer(text, chunks[-1].timings)
