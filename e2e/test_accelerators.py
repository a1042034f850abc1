"""GPU prefill and RDU decode, on a node that only pretends to have either."""

import json

import pytest

from harness.pool import Pool, ask
from harness.story import eventually, step

GPU, RDU, TILE = "nvidia.com/gpu", "sambanova.ai/rdu", "sambanova.ai/rdu-tile"
H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
SN40 = {"sambanova.ai/rdu.product": "SN40"}


@pytest.fixture
def pretend(kubectl):
    node = kubectl.list("nodes")[0]["metadata"]["name"]

    def give(devices, labels=None):
        patch = json.dumps({"status": {"capacity": devices, "allocatable": devices}})
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)
        if labels:
            kubectl.patch(f"node/{node}", {"metadata": {"labels": labels}})

    yield give
    give(dict.fromkeys([GPU, RDU, TILE]), dict.fromkeys(H100 | SN40))


@pytest.fixture
def pool(kubectl, pretend, pytestconfig):
    pool = Pool(kubectl, "mixed", pytestconfig.getoption("direct"))
    pool.apply(
        drainTimeout="100ms",
        # By default a GPU worker requests more CPUs than a small node has free.
        prefill={"accelerator": "nvidia-h100", "threads": 1, "resources": {"requests": {"cpu": "100m"}}},
        decode={"accelerator": "sambanova-sn40l", "devices": 16, "threads": 1},
    )
    yield pool
    pool.delete()
    kubectl("delete", "acceleratorclasses", "nvidia-h100", "sambanova-sn40l", "--ignore-not-found")


def computed_on_cpu(name, resource, labels):
    return {
        "apiVersion": "tercet.dev/v1alpha1",
        "kind": "AcceleratorClass",
        "metadata": {"name": name},
        "spec": {
            "scheduling": {"resourceName": resource, "nodeSelector": labels, "backend": "fused"},
            "capabilities": {"memory": [{"name": "hbm", "size": "64Gi"}], "dollarsPerHour": 2.5},
        },
    }


def wait_to_hear(pool, reason, words):
    eventually(lambda: (now := pool.condition()).get("reason") == reason and words in now["message"])


def placement(pool, role):
    (pod,) = pool.pods(role).values()
    limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
    return limits, pod["spec"].get("nodeSelector", {}), "nodeName" in pod["spec"]


def test_each_role_gets_its_own_hardware_and_status_says_what_is_missing(demo, pool, pretend, pytestconfig):
    ready_since = demo.condition()["lastTransitionTime"]

    with step("without the vendor's image the pool says so, and nothing is made"):
        wait_to_hear(pool, "VendorImageNeeded", "set spec.decode.image")
        assert pool.children("deploy,jobs") == []

    with step("with an image, it says which label no node has"):
        pool.edit(decode={"image": pytestconfig.getoption("image")})
        wait_to_hear(pool, "NoAccelerator", "prefill: no node has the labels nvidia.com/gpu.product=")

    with step("the node has RDUs enough and no GPU free; each role asks only for its own"):
        pretend({GPU: "0", RDU: "16"}, H100 | SN40)
        wait_to_hear(pool, "NoAccelerator", f"prefill: no node has a free {GPU}")
        eventually(lambda: placement(pool, "decode") == ({RDU: "16"}, SN40, True))
        assert placement(pool, "prefill") == ({GPU: "1"}, H100, False)
        assert placement(pool, "gateway") == ({}, {}, True)

    with step("with a GPU prefill starts, and says which image to build"):
        pretend({GPU: "1"})
        wait_to_hear(pool, "MissingBackend", "--target cuda, and name that image in spec.prefill.image")

    with step("classes on the cluster replace the built-in ones, and rename the RDU's resource"):
        pool.kubectl.apply(
            computed_on_cpu("nvidia-h100", GPU, H100), computed_on_cpu("sambanova-sn40l", TILE, SN40)
        )
        wait_to_hear(pool, "NoAccelerator", f"decode: no node has 16 free {TILE}")

    with step("once the node has that, KV goes from the one role to the other"):
        pretend({TILE: "16"})
        pool.wait_ready()
        with pool.client() as client:
            assert ask(client, max_tokens=2).timings["transferred_tokens"] > 0

    with step("the other pool was ready throughout"):
        assert demo.condition()["lastTransitionTime"] == ready_since
