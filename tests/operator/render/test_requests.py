"""What a worker requests of its node."""

import pytest

from support.rendering import MODEL, OLDER, classes, on, pods
from tercet_core.resources.quantity import to_bytes

GIB = 1 << 30
KNOWN = classes(unnamed={"backend": "torch-cuda"})


def requests(**spec):
    return pods(known=KNOWN, **spec)["decode"]["containers"][0]["resources"].get("requests", {})


def main(resources):
    return {"podTemplate": {"spec": {"containers": [{"name": "decode", "resources": resources}]}}}


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
def test_vllm_has_a_cpu_for_each_process_and_its_pods_fill_a_small_node_of_eight_gpus(devices):
    asked, on_a_node = requests(engine="vllm", **on("nvidia-h100", devices=devices)), 8 // devices
    assert devices + 2 <= int(asked["cpu"]) <= 32 / on_a_node
    assert 6 * GIB * devices <= to_bytes(asked["memory"]) <= 128 * GIB / on_a_node


def test_tercets_engine_on_a_gpu_has_a_cpu_for_each_busy_thread():
    assert requests(**on("nvidia-h100"))["cpu"] == "2"


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"engine": "vllm"},
        on("sambanova-sn40l", devices=16, image="vendor:1"),
        {"engine": "vllm", "status": OLDER, **on("nvidia-h100")},
    ],
    ids=["fused", "vLLM on CPUs", "a vendor's back end", "an earlier release's pods"],
)
def test_other_workers_request_little_cpu(spec):
    assert requests(**spec)["cpu"] == "100m"


@pytest.mark.parametrize("resource", ["cpu", "memory"])
@pytest.mark.parametrize(
    "role",
    [
        lambda it: {"resources": {"requests": it}},
        lambda it: {"resources": {"limits": it}},
        lambda it: main({"requests": it}),
        lambda it: main({"limits": it}),
        lambda it: {"podTemplate": {"spec": {"resources": {"limits": it}}}},
    ],
)
def test_no_default_is_above_what_a_user_gives(resource, role):
    given = {"cpu": "1", "memory": "5Gi"}[resource]
    asked = requests(
        engine="vllm",
        decode={"accelerator": "nvidia-h100", **role({resource: given})},
        prefill={"replicas": 0},
    )
    assert asked.get(resource) in (given, None, "100m")


def disk(source="owner/model", status=None, **spec):
    """In GiB, for a model of 100 GiB at 16 bits that is stored in 50."""
    model = MODEL | {"source": source}
    record = {"weightBytes": 100 * GIB, "kvBytesPerToken": 1024, "maxContext": 1024}
    record["checkpoint"] = {"storedBytes": 50 * GIB}
    status = {"models": [model | record], **(status or {})}
    spec = {"engine": "vllm", **on("nvidia-h200", devices=8), **spec}
    return to_bytes(requests(models=[model], status=status, **spec).get("ephemeral-storage", "0")) / GIB


def test_a_worker_requests_disk_for_its_caches_and_for_what_it_downloads_there():
    assert disk(modelCache={"claimName": "models"}) == disk("/models/m") == disk("pvc://models/m") == 10
    assert 10 + 50 < disk() < 10 + 60
    assert 50 < disk(**on("cpu")) < 60
    assert disk(status=OLDER) == 0


def test_volumes_and_amounts_that_a_user_gives_replace_the_request_for_disk():
    def template(**spec):
        return {"podTemplate": {"spec": spec}}

    elsewhere = [{"name": name, "hostPath": {"path": f"/nvme/{name}"}} for name in ("tmp", "models")]
    assert disk(**template(volumes=elsewhere)) == 0
    for section, asked in (("requests", 1), ("limits", 0)):
        resources = {section: {"ephemeral-storage": "1Gi"}}
        assert disk(**template(containers=[{"name": "main", "resources": resources}])) == asked
