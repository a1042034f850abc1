"""The operator's real process, against an API server that misbehaves."""

import asyncio
import inspect
import json

import pytest
import pytest_asyncio

from support.faulty_api import TOKEN, running_operator
from tercet_core.manifest import parse_pool
from tercet_operator.controller.models import unresolved_models
from tercet_operator.kube.client import retry_after_seconds
from tercet_operator.kube.kinds import WATCHED
from tercet_operator.kube.names import labels

ROLES = ("prefill", "decode", "gateway")
pytestmark = pytest.mark.asyncio(loop_scope="module")
STUCK_SECONDS = 0.5


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not (await result if inspect.isawaitable(result := condition()) else result):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def put_pool(api, name, status=None, **spec):
    metadata = {"name": name, "namespace": "team"}
    spec = {"models": [{"name": "m", "source": "owner/model"}], **spec}
    kind = {"apiVersion": "tercet.dev/v1alpha1", "kind": "InferencePool"}
    api.put(
        "inferencepools", kind | {"metadata": metadata, "spec": spec} | ({"status": status} if status else {})
    )


def finish(api, job, models):
    state = {"terminated": {"exitCode": 0, "message": json.dumps({"models": models})}}
    name, uid = job["metadata"]["name"], job["metadata"]["uid"]
    owner = {"kind": "Job", "name": name, "uid": uid, "controller": True}
    metadata = job["metadata"] | {"name": f"{name}-pod", "ownerReferences": [owner]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": job["spec"]["template"]["spec"]}
    api.put("pods", pod | {"status": {"containerStatuses": [{"name": "decode", "state": state}]}})


def reason(api, name):
    return api.objects["inferencepools", name].get("status", {}).get("conditions", [{}])[0].get("reason")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def operator(tmp_path_factory):
    """It never resyncs, so whatever it learns came through a watch."""
    timing = {
        "watch_seconds": 1,
        "retry_seconds": 0.05,
        "stuck_seconds": STUCK_SECONDS,
        "resync_seconds": 3600,
        "missing_poll_seconds": 0.1,
    }
    async with running_operator(tmp_path_factory.mktemp("operator"), **timing) as operator:
        await until(lambda: len(operator.api.watched()) == len(WATCHED), 60)
        yield operator


async def test_every_request_has_the_token(operator):
    put_pool(operator.api, "plain")
    await until(lambda: reason(operator.api, "plain") == "FetchingModels")
    requests = operator.api.requests
    assert {request.method for request in requests} == {"GET", "POST", "PATCH"}
    assert {request.headers.get("Authorization") for request in requests} == {f"Bearer {TOKEN}"}


async def test_it_asks_for_no_unrelated_object(operator):
    asked = [
        (request.path.split("/")[-1], request.query)
        for request in operator.api.requests
        if request.method == "GET"
    ]
    assert not {"namespaces", "customresourcedefinitions"} & {plural for plural, _ in asked}
    for kind in ("pods", "secrets", "configmaps", "deployments", "endpointslices", "jobs"):
        assert {query.get("labelSelector") for plural, query in asked if plural == kind} == {
            "tercet.dev/pool"
        }


async def test_an_edit_to_a_vllm_pair_that_cannot_work_changes_no_pod(operator):
    put_pool(operator.api, "pair", engine="vllm")
    await until(lambda: reason(operator.api, "pair") == "FetchingModels")
    before = json.dumps(operator.api.objects["deployments", "pair-decode"]["spec"])
    put_pool(operator.api, "pair", engine="vllm", decode={"vllm": {"args": ["--kv-cache-dtype=fp8"]}})
    await until(lambda: reason(operator.api, "pair") == "InvalidSpec")
    assert json.dumps(operator.api.objects["deployments", "pair-decode"]["spec"]) == before


async def test_no_replica_makes_way_for_one_that_the_api_server_refuses(operator):
    api, record = operator.api, {"name": "m", "source": "owner/model", "revision": "c" * 40}
    spec = {"engine": "vllm", "prefill": {"replicas": 0}}
    decode = {"nodes": 2, "surge": False}

    def deleted():
        paths = (it.path for it in api.requests if it.method == "DELETE")
        return {path.rpartition("/")[2] for path in paths if "/statefulsets/" in path}

    put_pool(api, "wide", **spec, decode=decode, status={"models": [record]})
    await until(lambda: reason(api, "wide") == "PodsNotReady")
    (old,) = (name for plural, name in api.objects if plural == "statefulsets")

    api.refusing.add("statefulsets")
    put_pool(api, "wide", **spec, decode=decode | {"threads": 3})
    await until(lambda: reason(api, "wide") == "ApplyFailed")
    assert not deleted()

    api.refusing.remove("statefulsets")
    put_pool(api, "wide", **spec, decode=decode | {"threads": 4})
    await until(lambda: deleted() == {old})


async def test_replacing_the_image_lets_a_running_vision_model_take_images(operator):
    api, commit = operator.api, "c" * 40

    def decode():
        return api.objects["deployments", "vision-decode"]["spec"]

    def jobs():
        return [it for (_, name), it in api.objects.items() if name.startswith("vision-fetch-")]

    record = {"name": "m", "source": "owner/model", "revision": commit}
    put_pool(api, "vision", engine="vllm", status={"image": "old:1", "podVersion": 2, "models": [record]})
    await until(lambda: reason(api, "vision"))
    before = decode()["template"]["spec"]["containers"][0]
    assert not jobs() and "--enable-scale-out" not in before["args"]

    put_pool(api, "vision", engine="vllm", image="new:2")
    await until(lambda: reason(api, "vision") == "FetchingModels")
    (job,) = jobs()
    assert decode()["paused"] and commit in json.dumps(job) and "new:2" in json.dumps(job)
    finish(api, job, [{"commit": commit, "size": [10**10, 10**6, 10**6], "images": True}])
    await until(lambda: reason(api, "vision") != "FetchingModels")
    after = decode()["template"]["spec"]["containers"][0]
    assert "--enable-scale-out" in after["args"] and after["resources"] == before["resources"]
    assert not decode().get("paused")
    assert not unresolved_models(parse_pool(api.objects["inferencepools", "vision"]))


async def test_models_that_one_report_cannot_hold_take_two_jobs_and_the_pool_waits_for_both(operator):
    api, found = operator.api, {"commit": "c" * 40, "size": [2**20, 2**10, 512], "buffers": [100, 320]}
    put_pool(api, "many", models=[{"name": f"m{it}", "source": f"owner/m{it}"} for it in range(32)])

    def job_for(source):
        jobs = (it for (kind, name), it in api.objects.items() if kind == "jobs" and name.startswith("many-"))
        return next((it for it in jobs if source in json.dumps(it)), None)

    for last, count in (("owner/m15", 16), ("owner/m31", 16)):
        await until(lambda it=last: job_for(it) and reason(api, "many") == "FetchingModels")
        assert api.objects["deployments", "many-decode"]["spec"]["paused"]
        finish(api, job_for(last), [found] * count)
    await until(lambda: reason(api, "many") != "FetchingModels")
    assert not unresolved_models(parse_pool(api.objects["inferencepools", "many"]))
    (decode,) = api.objects["deployments", "many-decode"]["spec"]["template"]["spec"]["containers"]
    assert int(decode["resources"]["requests"]["memory"].removesuffix("Mi")) > 32 * 100


async def test_an_edit_made_while_the_watch_is_silent_is_applied(operator):
    operator.api.silence_watches()
    put_pool(operator.api, "unheard")
    await until(lambda: reason(operator.api, "unheard"))


async def test_it_watches_again_after_an_outage_of_many_retries(operator):
    api = operator.api
    api.down, before = True, len(api.requests)
    api.close_watches()
    await until(lambda: len(api.requests) - before > 20 * len(WATCHED))
    api.down = False
    put_pool(api, "after-outage")
    await until(lambda: reason(api, "after-outage"))
    assert operator.process.returncode is None


async def test_a_hung_call_holds_up_no_other_pool_and_fails_liveness(operator):
    api = operator.api
    api.hanging.add("hung-decode")
    put_pool(api, "hung")
    await until(lambda: any(request.path.endswith("/hung-decode") for request in api.requests))
    put_pool(api, "bystander")
    await until(lambda: reason(api, "bystander"))
    assert reason(api, "hung") is None

    await asyncio.sleep(STUCK_SECONDS)  # Asked sooner, kopf would repeat its good answer for ten seconds.
    assert not await operator.is_alive()
    api.hanging.clear()
    await until(lambda: reason(api, "hung"))
    await until(operator.is_alive)


async def test_an_invalid_pool_harms_no_other(operator):
    put_pool(operator.api, "invalid", decode={"podTemplate": {"spec": {"containers": "all"}}})
    put_pool(operator.api, "valid")
    await until(lambda: reason(operator.api, "invalid") == "InvalidSpec")
    await until(lambda: reason(operator.api, "valid") == "FetchingModels")


async def test_a_pool_whose_job_cannot_run_has_all_its_objects_and_they_are_put_right(operator):
    api = operator.api
    put_pool(api, "nodeless")
    await until(lambda: reason(api, "nodeless") == "FetchingModels")
    assert all(api.objects["deployments", f"nodeless-{role}"]["spec"]["paused"] for role in ROLES)
    settings = api.objects["configmaps", "nodeless-gateway"]
    api.put("configmaps", settings | {"data": {}})
    await until(lambda: api.objects["configmaps", "nodeless-gateway"]["data"] == settings["data"])


async def test_a_job_whose_pod_is_refused_says_why_though_no_watch_shows_it(operator):
    api = operator.api
    put_pool(api, "quota")
    await until(lambda: reason(api, "quota") == "FetchingModels")
    (job,) = (obj for (_, name), obj in api.objects.items() if name.startswith("quota-fetch-"))
    api.put("jobs", job | {"status": {"startTime": "2030-01-01T00:00:00Z"}})
    asked = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
    await until(lambda: any(request.query.get("fieldSelector") == asked for request in api.requests))
    said = 'Error creating: pods "quota-fetch-x" is forbidden: exceeded quota: q'
    api.put("events", {"metadata": {"name": "refusal"}, "message": said})
    await until(lambda: reason(api, "quota") == "PodsRefused")
    api.put("jobs", job | {"status": {"startTime": "2030-01-01T00:00:00Z", "active": 1}})
    await until(lambda: reason(api, "quota") == "FetchingModels")


async def test_a_busy_api_server_is_asked_again_and_is_no_fault_of_the_pool(operator):
    api = operator.api
    api.throttled |= {"busy-gateway": 3, "busy-members": 3, "busy": 3}
    put_pool(api, "busy")
    await until(lambda: reason(api, "busy") == "FetchingModels")
    assert not any(api.throttled.values())
    assert "ApplyFailed" not in json.dumps(api.history("inferencepools", "busy"))


@pytest.mark.parametrize("header", ["0", "7", "", "-1", "Fri, 31 Dec 1999 23:59:59 GMT"])
async def test_no_retry_after_has_a_request_sent_again_at_once(header):
    assert retry_after_seconds(header) == 7 if header == "7" else 0 < retry_after_seconds(header) <= 1


async def test_a_refusal_in_changing_words_is_retried_with_pauses(operator):
    api = operator.api
    api.refusing.add("refused-decode")
    put_pool(api, "refused")
    await until(lambda: reason(api, "refused") == "ApplyFailed")
    await asyncio.sleep(2)
    tries = [r for r in api.requests if r.method == "PATCH" and r.path.endswith("/refused-decode")]
    assert len(tries) < 15
    api.refusing.clear()
    await until(lambda: reason(api, "refused") == "FetchingModels")


@pytest.mark.parametrize(
    ("name", "labels", "owners", "adopted"),
    [
        ("orphan", labels("orphan", "gateway"), [], True),
        ("labelled", {"tercet.dev/pool": "labelled"}, [], False),
        ("neighbour", labels("other", "gateway"), [], False),
        ("owned", labels("owned", "gateway"), [{"uid": "another", "controller": True}], False),
    ],
)
async def test_only_a_pools_own_orphans_are_adopted(operator, name, labels, owners, adopted):
    api = operator.api
    metadata = {"name": f"{name}-gateway", "namespace": "team", "labels": labels, "ownerReferences": owners}
    before = api.put("configmaps", {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    put_pool(api, name)
    await until(lambda: reason(api, name))
    assert reason(api, name) == ("FetchingModels" if adopted else "NameConflict")
    assert (api.objects["configmaps", f"{name}-gateway"] != before) == adopted


async def test_a_pool_that_is_letting_go_of_its_children_does_not_take_them_back(operator):
    api = operator.api
    put_pool(api, "leaving")
    await until(lambda: reason(api, "leaving"))
    pool = api.objects["inferencepools", "leaving"]
    # No watch reports this.
    api.objects["inferencepools", "leaving"] = pool | {
        "metadata": pool["metadata"] | {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    }
    child = api.objects["configmaps", "leaving-gateway"]
    orphan = api.put("configmaps", child | {"metadata": child["metadata"] | {"ownerReferences": []}})
    await until(lambda: sum(r.path.endswith("/inferencepools/leaving") for r in api.requests) > 1)
    assert api.objects["configmaps", "leaving-gateway"] == orphan


async def test_a_call_with_no_answer_is_given_up_and_sigterm_is_a_clean_stop(tmp_path):
    async with running_operator(tmp_path, request_seconds=1) as operator:
        operator.api.hanging.add("slow-gateway")
        put_pool(operator.api, "slow")
        await until(lambda: reason(operator.api, "slow") == "ApplyFailed", 60)
        operator.api.hanging.clear()
        await until(lambda: reason(operator.api, "slow") == "FetchingModels")
        await until(operator.is_alive)
        operator.process.terminate()
        assert await operator.process.wait() == 0
