"""Replicas of two pods start, roll and scale as one, on a real node. `test_vllm.py` runs the real vLLM."""

import pytest

from harness import tiny
from harness.load import under_load
from harness.pool import Pool
from harness.replicas import FAILING, apply_pool, listed, replicas, summary
from harness.story import eventually, step

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
REQUEST = tiny.REQUEST | {"max_tokens": 10}


@pytest.fixture(scope="module")
def pool(here, pytestconfig):
    pool = Pool(here, "n" * 50, pytestconfig.getoption("direct"))
    apply_pool(pool, pytestconfig.getoption("image"), nodes=1)
    yield pool
    pool.delete()


def test_no_request_fails_while_replicas_come_and_go(pool, pytestconfig):
    pool.wait_ready()
    with under_load(pool, pytestconfig.getoption("image"), REQUEST) as load:
        with step("a Deployment gives way to a replica of two pods, whose leader alone is listed"):
            pool.edit(decode={"nodes": 2})
            pool.wait_reason("Serving", seconds=120)
            ((first, pods),) = replicas(pool).items()
            assert len(pods) == 2 and not pool.deployment("decode")
            assert (summary(pool), listed(pool)) == ("1/1", {f"{first}-0"})
            load.goes_on()

        with step("a template whose follower cannot start takes nothing down, and the status names that pod"):
            pool.edit(decode={"vllm": FAILING})
            eventually(lambda: "this follower cannot start" in pool.condition().get("message", ""), 120)
            (broken,) = replicas(pool).keys() - {first}
            assert pool.wait_reason("Crashing").startswith(f"decode: pod {broken}-1: ")
            assert f"{first}-0" in listed(pool)

        with step("a template that works replaces both, once the gateways can do without TLS"):
            pool.edit(decode={"vllm": None}, mutualTls={"enabled": False})
            pool.wait_reason("Serving", seconds=120)
            (second,) = replicas(pool)
            assert second not in (first, broken)
            pool.wait_reason("Disabled", "Encrypted")
            load.goes_on()

        with step("the pool goes back to a Deployment, and nothing of the replicas remains"):
            pool.edit(decode={"nodes": 1})
            pool.wait_reason("Serving", seconds=120)
            eventually(lambda: not any(name.endswith("-pods") for name in pool.leftovers()))
            assert not replicas(pool) and listed(pool) == pool.pods("decode").keys()
            load.goes_on()


def test_a_replica_sleeps_wakes_and_recovers_as_one(pool):
    with step("an idle role stops as a whole, and the pool stays ready"):
        pool.edit(
            decode={"nodes": 2, "replicas": None, "autoscale": {"min": 0, "max": 1, "scaleDownAfter": "1s"}}
        )
        pool.wait_reason("ScaledToZero", seconds=120)
        assert summary(pool) == "0/0" and not replicas(pool)

    with step("a request waits for both pods"), pool.client() as client:
        pool.edit(decode={"autoscale": {"scaleDownAfter": "5m"}})
        assert (
            client.completions.create(model="tiny", prompt="Hello", max_tokens=2).usage.completion_tokens == 2
        )
        assert [len(pods) for pods in replicas(pool).values()] == [2]
        eventually(lambda: summary(pool) == "1/1")

    with step("deleting a follower takes its leader out too, until the pod is back"):
        (name,) = replicas(pool)
        pool.kubectl("delete", "pod", f"{name}-1", "--wait=false")
        eventually(lambda: summary(pool) == "0/1" and not listed(pool))
        eventually(lambda: summary(pool) == "1/1" and listed(pool) == {f"{name}-0"}, 120)
