"""Each role follows its own load, down to no pod at all, and nobody's count is overwritten."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.pool import Pool, ask
from harness.story import eventually, step

WORKERS = ("prefill", "decode")


def sizes(pool):
    return tuple(pool.deployment(role).get("spec", {}).get("replicas") for role in WORKERS)


def reasons(pool):
    reported = pool.kubectl.get(pool.target).get("status", {}).get("autoscaling", {})
    return {role: scaling["reason"] for role, scaling in reported.items()}


def events(pool):
    """The autoscaler's, oldest first."""
    ours = [
        event
        for event in pool.kubectl.list("events")
        if event["involvedObject"]["name"] == pool.name
        and event.get("source", {}).get("component") == "tercet-autoscaler"
    ]
    return sorted(ours, key=lambda event: event["firstTimestamp"])


def changes(pool, role):
    return [event["reason"] for event in events(pool) if event["message"].startswith(f"{role}: from ")]


@contextmanager
def burst(client, prompts, prompt_tokens, max_tokens):
    """The stream is left unread, and closing it cancels the work."""
    batch = [random.choices(range(1000, 9000), k=prompt_tokens) for _ in range(prompts)]
    request = {"model": "smol", "prompt": batch, "max_tokens": max_tokens, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor(1) as thread:
        stream = thread.submit(client.completions.create, stream=True, **request)
        try:
            yield
        finally:
            stream.result().close()


@pytest.fixture
def elastic(kubectl, pytestconfig):
    pool = Pool(kubectl, "elastic", pytestconfig.getoption("direct"))
    role = {"threads": 1, "autoscale": {"max": 2, "scaleDownAfter": "5s"}}
    # No machine misses this TPOT, so only its KV memory can make decode grow.
    pool.apply(slo={"tpot": "1m"}, prefill=role, decode=role | {"kvCache": {"hot": {"size": "128Mi"}}})
    yield pool
    pool.delete()


def test_each_role_follows_its_own_load_to_zero_and_back(elastic):
    pool = elastic
    with step("the pool serves"):
        pool.wait_ready()
    with pool.client() as client:
        with step("long prompts add a prefill pod within 15 s"), burst(client, 100, 200, max_tokens=1):
            eventually(lambda: sizes(pool)[0] == 2, 15)

        with step("it goes again when they have, and decode was left alone"):
            eventually(lambda: reasons(pool).get("prefill") == "LoadFell")
            assert sizes(pool) == (1, 1)
            eventually(lambda: len(changes(pool, "prefill")) == 2, 10)
            assert changes(pool, "prefill") == ["QueuedPrompts", "LoadFell"]
            assert changes(pool, "decode") == []

        with step("many streams add a decode pod within 15 s"), burst(client, 120, 32, max_tokens=500):
            eventually(lambda: sizes(pool)[1] == 2, 15)
            assert eventually(lambda: changes(pool, "decode"), 10) == ["KvPressure"]
            assert len(changes(pool, "prefill")) == 2

        with step("with min 0 and no requests, both roles stop and the pool stays ready"):
            pool.edit(**{role: {"autoscale": {"min": 0}} for role in WORKERS})
            eventually(lambda: sizes(pool) == (0, 0))
            pool.wait_reason("ScaledToZero")
            assert pool.condition()["status"] == "True"

        with step("the next request wakes both roles, and is answered"):
            assert "Paris" in ask(client).text
            assert all("Woken" in changes(pool, role) for role in WORKERS)


def test_a_count_from_outside_survives_edits_and_switching_autoscaling_on(unscheduled):
    pool = unscheduled("handed", prefill={"replicas": 2})
    kubectl, annotation = pool.kubectl, {"autoscaling.keda.sh/paused": "false"}

    def edit(**spec):
        pool.edit(**spec)
        eventually(pool.condition)

    with step("someone scales and annotates decode, and the spec is edited"):
        eventually(pool.condition)
        kubectl("scale", "deployment/handed-decode", "--replicas=3")
        kubectl.patch("deployment/handed-decode", {"metadata": {"annotations": annotation}})
        edit(decode={"threads": 3})
        assert (sizes(pool), reasons(pool)) == ((2, 3), {})

    with step("autoscaling is switched on, and with no gateway it holds both sizes"):
        bounds = {"autoscale": {"max": 4, "scaleDownAfter": "1s"}}
        edit(prefill=bounds | {"replicas": None}, decode=bounds)
        eventually(lambda: reasons(pool) == dict.fromkeys(WORKERS, "SignalsMissing"))
        edit(decode={"threads": 2})
        assert (sizes(pool), events(pool)) == ((2, 3), [])

    with step("it still keeps to new bounds"):
        edit(prefill={"autoscale": {"min": 3}}, decode={"autoscale": {"max": 2}})
        eventually(lambda: reasons(pool) == dict.fromkeys(WORKERS, "OutOfBounds"), 15)
        assert sizes(pool) == (3, 2)

    with step("switched off again, a role keeps its size or takes the spec's"):
        edit(prefill={"autoscale": None, "replicas": 1}, decode={"autoscale": None})
        eventually(lambda: not reasons(pool), 15)
        assert sizes(pool) == (1, 2)
        assert annotation.items() <= pool.deployment("decode")["metadata"]["annotations"].items()
