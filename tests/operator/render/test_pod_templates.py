"""An operator upgrade restarts no pool, so a pool that exists must go on getting the very same pods.

If this fails, the change would roll every such pool. Make it depend on a new field of the spec, or on a new
pod version.
If the restart is meant, rewrite the record by running this file, and say so in the changelog.
"""

from pathlib import Path

import yaml

from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool

RECORD = Path(__file__).with_name("pod_templates.yaml")
MODEL = {"name": "m", "source": "owner/model"}
SIZE = {"weightBytes": 269_000_000, "kvBytesPerToken": 23_040, "maxContext": 8192}
STATUS = {"image": "tercet:recorded", "models": [MODEL | SIZE | {"revision": "c" * 40}]}
VERSIONS = {"": {}, "-2": {"podVersion": 2}}
GPU = {"resourceName": "nvidia.com/gpu", "nodeSelector": {"chip": "h100"}, "tolerations": [{"key": "gpu"}]}
SPECS = {
    "plain": {"models": [MODEL]},
    "tuned": {
        "models": [MODEL | {"maxContext": 2048, "weights": "bf16"}],
        "modelCache": {"claimName": "models"},
        "drainTimeout": "45s",
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "prefill": {"accelerator": "gpu", "resources": {"limits": {"cpu": "0.2", "memory": "2Gi"}}},
        "decode": {"threads": 2, "kvCache": {"hot": {"size": "1Gi"}}, "autoscale": {"min": 0, "max": 2}},
        "gateway": {"auth": {"mode": "none"}, "podTemplate": {"metadata": {"labels": {"team": "search"}}}},
    },
}


def templates():
    gpu = parse_accelerator({"metadata": {"name": "gpu"}, "spec": {"scheduling": GPU}})
    classes = {**builtin_accelerators(), "gpu": gpu}
    pools = [
        parse_pool({"metadata": {"name": name + suffix}, "spec": spec, "status": STATUS | version})
        for name, spec in SPECS.items()
        for suffix, version in VERSIONS.items()
    ]
    return {
        obj["metadata"]["name"]: obj["spec"]["template"]
        for pool in pools
        for obj in render_pool(apply_defaults(pool, classes), classes, "tercet:newer")
        if obj["kind"] == "Deployment"
    }


def test_existing_pools_get_the_pods_that_they_have():
    assert templates() == yaml.safe_load(RECORD.read_text())


if __name__ == "__main__":
    RECORD.write_text(yaml.safe_dump(templates(), default_flow_style=None, width=110))
