"""Models arrive once, and every pod gets the same commit."""

import json

import pytest

from harness.kubectl import core
from harness.models import HUB, empty_claim, running_hub
from harness.pool import Pool, ask
from harness.story import eventually, step
from tercet_core.resources.quantity import to_bytes

MODEL = {"name": "smol", "source": HUB.REPOSITORY, "maxContext": 2048}
TOKEN = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub-token", "key": "token"}}}


@pytest.fixture
def in_claim(demo, release):
    with empty_claim(demo.kubectl, "empty", release.image) as shell:
        yield shell


@pytest.fixture
def hub(demo, release, in_claim):
    with running_hub(demo.kubectl, release.image) as hub:
        yield hub


@pytest.fixture
def pool(hub, pytestconfig):
    yield (pool := Pool(hub.kubectl, "gated", pytestconfig.getoption("direct")))
    pool.delete()


def commits(pool):
    return [model["revision"] for model in pool.kubectl.get(pool.target)["status"]["models"]]


def serving_pods(pool):
    return pool.pods("gateway").keys() | pool.pods("decode").keys()


def test_a_model_is_fetched_once_and_its_commit_is_kept(hub, in_claim, pool):
    kubectl = pool.kubectl
    endpoint = {"name": "HF_ENDPOINT", "value": hub.url}

    with step("a pool's decode role names a token that is not there, and no pod is started"):
        template = {"spec": {"containers": [{"name": "decode", "env": [TOKEN]}]}}
        pool.apply(
            models=[MODEL],
            modelCache={"claimName": "empty"},
            env=[endpoint],
            prefill={"replicas": 0},
            decode={"threads": 1, "podTemplate": template},
        )
        assert "hub-token" in pool.wait_reason("MissingSecret")
        assert pool.deployment("decode")
        assert not pool.children("pods")

    with step("the Secret appears, one Job fills the claim, and the pods start once"):
        kubectl.apply(core("Secret", "hub-token", stringData={"token": HUB.TOKEN}))
        pool.wait_ready()
        assert commits(pool) == [HUB.FIRST]
        assert hub.weight_downloads() == [HUB.FIRST]
        assert len(pool.children("jobs")) == 1
        assert len(pool.children("replicasets")) == len(pool.children("deployments"))

    with step("decode asks for the memory that its weights and KV take"):
        (pod,) = pool.pods("decode").values()
        weights, kv = 269e6, 8192 * 23_040
        assert to_bytes(pod["spec"]["containers"][0]["resources"]["requests"]["memory"]) > weights + kv

    with step("the model is changed to one that does not exist, and the old pods go on serving"):
        hub.move_main()
        pods = serving_pods(pool)
        pool.edit(models=[MODEL | {"name": "new", "source": "acme/misspelt"}])
        assert "acme/misspelt" in pool.wait_reason("ModelNotFound")
        with pool.client() as client:
            assert "Paris" in ask(client).text

    with step("the failed fetch is tried again"):
        (job_pod,) = pool.pods("fetch")
        eventually(lambda: kubectl.get(f"pod/{job_pod}")["status"]["containerStatuses"][0]["restartCount"])

    with step("the edit is undone, and nothing has restarted"):
        pool.edit(models=[MODEL])
        pool.wait_reason("Serving")
        assert serving_pods(pool) == pods
        assert not pool.children("jobs")

    with step("the claim loses its files, and the next pod has the Job fetch the first commit again"):
        in_claim("rm -r hub")
        kubectl("delete", "pods", *pool.pods("decode"))
        eventually(lambda: hub.weight_downloads() == [HUB.FIRST] * 2)
        pool.wait_reason("Serving", seconds=120)

    with step("main has moved, yet a pod with no cache downloads the first commit"):
        jobs = pool.pods("fetch").keys()
        pool.edit(modelCache=None, env=[endpoint, TOKEN])
        pool.wait_ready()
        assert hub.weight_downloads() == [HUB.FIRST] * 3
        assert commits(pool) == [HUB.FIRST]
        assert pool.pods("fetch").keys() == jobs


def test_a_filled_claim_works_offline_and_read_only_and_its_job_holds_no_device(demo, unscheduled):
    claim = {"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}
    pod = {"volumes": [claim], "schedulingGates": [{"name": "tercet.dev/unscheduled"}]}
    pool = unscheduled(
        "offline",
        env=[{"name": "HF_HUB_OFFLINE", "value": "1"}],
        decode={"resources": {"limits": {"example.com/rdu": 1}}, "podTemplate": {"spec": pod}},
    )
    (worker,) = eventually(lambda: pool.pods("decode")).values()
    (commit,) = eventually(lambda: commits(pool))
    assert [commit] == commits(demo)
    assert commit in json.dumps(worker["spec"]["containers"][0]["env"])
    (job,) = pool.children("jobs")
    assert "example.com/rdu" not in json.dumps(job["spec"])
