"""One tiny model comes from a claim, S3, a registry and the hub. The servers run beside the test."""

import copy
import socket
from base64 import b64encode

import pytest

from harness.kubectl import core
from harness.mesh import injecting_sidecar, serving
from harness.models import empty_claim
from harness.pool import Pool
from harness.story import eventually, step
from harness.tiny import REQUEST
from support.checkpoints import write_checkpoint
from support.hub import REPOSITORY, TOKEN, Hub
from support.model_stores import modelcar, running_registry, running_s3

WEIGHTS = "model.safetensors"
SMALL = {"resources": {"requests": {"cpu": "10m"}}}


@pytest.fixture
def node(other_namespace):
    """The address at which pods reach this process."""
    addresses = other_namespace.list("nodes")[0]["status"]["addresses"]
    address = next(it["address"] for it in addresses if it["type"] == "InternalIP")
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        pytest.skip("the cluster's node must be this machine")
    return address


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "first", seed=1)


@pytest.fixture
def hub(node, folder):
    with serving(Hub(folder, (node, 0))) as hub:
        yield hub
        hub.go_on.set()


@pytest.fixture
def stores(node, tmp_path_factory):
    with (
        running_s3(tmp_path_factory.mktemp("s3"), node) as bucket,
        running_registry(tmp_path_factory.mktemp("registry"), node) as registry,
    ):
        yield bucket, registry


@pytest.fixture
def put_on_claim(other_namespace, release):
    """The namespace gets the claims `weights` and `cache`."""

    def put(folder):
        in_claim("mkdir -p tiny")
        for file in folder.iterdir():
            in_claim(f"base64 -d >tiny/{file.name}", b64encode(file.read_bytes()).decode())

    with (
        empty_claim(other_namespace, "weights", release.image) as in_claim,
        empty_claim(other_namespace, "cache", release.image),
    ):
        yield put


@pytest.fixture
def meshed_jobs(other_namespace, node, release):
    with injecting_sidecar(other_namespace, node, release.image, {"tercet.dev/role": "fetch"}) as jobs:
        yield jobs


def answer(pool, model):
    with pool.client() as client:
        fields = {"prompt": REQUEST["prompt"], "max_tokens": 24, "temperature": 0}
        return (
            client.completions.create(model=model, **fields, extra_body={"ignore_eos": True}).choices[0].text
        )


def revisions(pool):
    return {it["name"]: it["revision"] for it in pool.kubectl.get(pool.target)["status"]["models"]}


def test_models_come_from_every_source_and_stay_what_they_were(
    other_namespace, node, folder, hub, stores, put_on_claim, meshed_jobs, unscheduled, tmp_path, pytestconfig
):
    kubectl, (bucket, registry) = other_namespace, stores
    pool = Pool(kubectl, "all", pytestconfig.getoption("direct"))
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    put_on_claim(folder)
    sources = {
        "pvc": "pvc://weights/tiny",
        "s3": bucket.put("team/tiny", files),
        "oci": registry.push("team/tiny", modelcar(files)),
        "hub": REPOSITORY,
    }
    models = [{"name": name, "source": source} for name, source in sources.items()]
    access = bucket.environment | registry.environment
    access |= {"HF_ENDPOINT": f"http://{node}:{hub.server_port}", "HF_TOKEN": TOKEN}
    access["HF_HUB_DOWNLOAD_TIMEOUT"] = "900"  # Only a new pod may resume the stalled download.
    kubectl.apply(core("Secret", "access", stringData=access))
    # With a claim only the Job needs credentials, and it takes decode's.
    container = {"name": "decode", "envFrom": [{"secretRef": {"name": "access"}}]}
    shared = {
        "modelCache": {"claimName": "cache"},
        "prefill": {"replicas": 0},
        "decode": SMALL | {"threads": 1, "podTemplate": {"spec": {"containers": [container]}}},
        "gateway": SMALL,
    }

    with step("a download stalls halfway, and the status says how far it is"):
        hub.pause_at = half = len(files[WEIGHTS]) // 2 + 1
        pool.apply(models=models, **shared)
        eventually(lambda: f"{REPOSITORY}: 50% of " in pool.condition().get("message", ""), 180)

    with step("the Job's pod is deleted, and another pool wants the same model on the claim"):
        kubectl("delete", "pods", *pool.pods("fetch"))
        gated = copy.deepcopy(shared["decode"])
        gated["podTemplate"]["spec"]["schedulingGates"] = [{"name": "tercet.dev/unscheduled"}]
        other = unscheduled(
            "other", kubectl, models=models[-1:], modelCache=shared["modelCache"], decode=gated
        )
        eventually(lambda: hub.resumed_at and other.pods("fetch"), 180)

    with step("the second half is downloaded once, and every source gives the same answer"):
        hub.go_on.set()
        pool.wait_ready()
        assert eventually(lambda: other.kubectl.get(other.target)["status"].get("models"))
        assert hub.resumed_at == [half] and [name for _, name in hub.downloads].count(WEIGHTS) == 2
        (first,) = {answer(pool, name) for name in sources}
        pinned = revisions(pool)
        assert pinned["oci"].startswith("sha256:") and len(set(pinned.values())) == len(sources)

    with step("both Jobs have ended, although their sidecars never would"):
        assert len(set(meshed_jobs)) == 2
        eventually(lambda: not kubectl.list("jobs,pods", "tercet.dev/role=fetch"))

    with step("every source gets new weights, and a new pod refuses those on the claim"):
        second = write_checkpoint(tmp_path / "second", seed=2)
        files[WEIGHTS] = (second / WEIGHTS).read_bytes()
        put_on_claim(second)
        bucket.put("team/tiny", files)
        registry.push("team/tiny", modelcar(files))
        kubectl("delete", "pods", *pool.pods("decode"), "--wait=false")
        assert "pvc://weights/tiny are no longer those" in pool.wait_reason("ModelNotFound", seconds=120)

    with step("a new revision takes the new weights, and the other sources keep theirs"):
        pool.edit(models=[it | {"revision": "v2"} if it["name"] in ("pvc", "s3") else it for it in models])
        pool.wait_reason("Serving", seconds=180)
        assert answer(pool, "pvc") == answer(pool, "s3") != first == answer(pool, "oci")
        assert {name for name, it in revisions(pool).items() if it != pinned[name]} == {"pvc", "s3"}
    pool.delete()
