"""A pool of a tiny model with every role, whose pods start quickly."""

import runpy
from contextlib import contextmanager
from pathlib import Path

from harness.kubectl import restricted_namespace

CHECKPOINTS = Path(__file__).parents[2] / "tests/support/checkpoints.py"
ROLES = ("prefill", "decode", "tools", "gateway")
REQUEST = {
    "model": "tiny",
    "prompt": "The quick brown fox jumps over the lazy dog, and the assistant answers. " * 3,
    "max_tokens": 200,
    "temperature": 0.8,
    "seed": 7,
    "ignore_eos": True,
}


def roles(replicas):
    volumes = [{"name": "tiny", "configMap": {"name": "tiny"}}]
    mounts = [{"name": "tiny", "mountPath": "/models/tiny"}]
    sections = {
        role: {
            "replicas": replicas,
            "resources": {"requests": {"cpu": "10m"}},
            "podTemplate": {
                "spec": {"containers": [{"name": role, "volumeMounts": mounts}], "volumes": volumes}
            },
        }
        for role in ROLES
    }
    sections["prefill"] |= {"threads": 1}
    sections["decode"] |= {"threads": 1}
    sections["tools"] |= {"builtin": ["python"], "concurrency": 2, "sandbox": {"memory": "128Mi"}}
    return sections | {"models": [{"name": "tiny", "source": "/models/tiny"}], "modelCache": None}


@contextmanager
def namespace_with_model(name, scratch):
    with restricted_namespace(name) as here:
        folder = runpy.run_path(str(CHECKPOINTS))["write_checkpoint"](scratch, seed=1)
        here("create", "configmap", "tiny", "--from-file", folder)
        yield here
