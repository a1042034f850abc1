"""How a vLLM pod gets the launcher."""

import pytest

from support.vllm_pools import vllm_manifest
from tercet_core.errors import FieldError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.render.pool import pod_specs, render_pool

WRAPPED = {"podTemplate": {"spec": {"containers": [{"name": "decode", "command": ["wrapper", "vllm"]}]}}}


def pod(status=None, **decode):
    pool = parse_pool(vllm_manifest(decode=decode) | {"status": status or {}})
    return pod_specs(render_pool(pool, builtin_accelerators(), "tercet:1"))["decode"]


def test_the_server_starts_from_the_folder_that_the_init_container_fills():
    spec = pod()
    (main,), (copier,) = spec["containers"], (it for it in spec["initContainers"] if "plugins" in it["name"])
    _, package, folder = copier["args"]
    assert (main["command"], copier["image"]) == (["python3", f"{folder}/{package}", "vllm"], "tercet:1")
    (written,) = copier["volumeMounts"]
    assert written["mountPath"] == folder and written | {"readOnly": True} in main["volumeMounts"]


@pytest.mark.parametrize("given", [WRAPPED, {"status": {"image": "tercet:0", "podVersion": 2}}])
def test_a_server_with_no_launcher_is_told_of_no_plugin_and_cannot_span_pods(given):
    assert "tercet_vllm" not in str(pod(**given))
    with pytest.raises(FieldError, match="nodes"):
        pod(**given, nodes=2)


@pytest.mark.parametrize(
    ("volume", "cleaned"),
    [
        ({"emptyDir": {"sizeLimit": "1Gi"}}, True),
        ({"emptyDir": None, "hostPath": {"path": "/dev/shm"}}, False),
    ],
)
def test_the_launcher_cleans_only_shared_memory_that_is_the_pods_own(volume, cleaned):
    (main,) = pod(podTemplate={"spec": {"volumes": [{"name": "shm", **volume}]}})["containers"]
    assert ("TERCET_OWN_SHM" in [it["name"] for it in main["env"]]) == cleaned
