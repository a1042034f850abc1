"""Leader election against an API server that misbehaves: in this process, and between real operators."""

import asyncio
import random
import signal
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest

from support.faulty_api import operator_of, running_api, token_of
from tercet_core.errors import TercetError
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.lease import LeaderElection, LeaseConfig

LEASE = "leases", "operator"


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not await condition() if asyncio.iscoroutinefunction(condition) else not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Store:
    """One Lease, whose requests may be slow, lost on the way there, or lost on the way back."""

    def __init__(self, seed=0, faults=0.0):
        self.lease, self.version = None, 1
        self.faults, self._random = faults, random.Random(seed)

    async def get(self, _):
        await self._travel()
        lease = self.lease
        await self._travel()
        return lease

    async def apply(self, lease):
        await self._travel()
        if self.lease and lease["metadata"]["resourceVersion"] != str(self.version):
            raise KubeApiError(409, "conflict")
        self.version += 1
        self.lease = lease | {"metadata": {"resourceVersion": str(self.version)}}
        await self._travel()

    async def _travel(self):
        await asyncio.sleep(self._random.expovariate(20) if self._random.random() < self.faults else 0)
        if self._random.random() < self.faults:
            raise KubeApiError(0, "no answer")


def election(store, name, seconds):
    return LeaderElection(store, LeaseConfig("system", "operator", name, seconds))


async def lead(candidate, seconds=3600):
    async with candidate.leading():
        await asyncio.sleep(seconds)


async def test_two_never_lead_at_once_whatever_is_delayed_or_lost():
    async def cluster(seed):
        store, leaders = Store(seed, faults=0.2), set()
        candidates = [election(store, name, 0.15) for name in "abc"]

        async def restarting(candidate):
            while True:
                with suppress(TercetError):
                    await lead(candidate, 0.2)
                await asyncio.sleep(0.05)

        tasks = [asyncio.create_task(restarting(it)) for it in candidates]
        async with asyncio.timeout(60):
            while len(leaders) < len(candidates):
                now = [it for it in candidates if it.is_leader()]
                assert len(now) <= 1
                leaders.update(now)
                await asyncio.sleep(0.005)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    await asyncio.gather(*map(cluster, range(20)))


@pytest.mark.parametrize("holder", ["", "a"])
async def test_a_lease_that_was_given_up_or_is_its_own_is_taken_without_waiting(holder):
    store = Store()
    await store.apply({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 3600}})
    async with asyncio.timeout(30), (candidate := election(store, "a", 3600)).leading():
        assert candidate.is_leader()
    assert not candidate.is_leader() and store.lease["spec"] == {"holderIdentity": ""}


async def test_a_standby_waits_for_the_holders_duration_even_if_the_lease_is_deleted():
    store = Store()
    await store.apply({"spec": {"holderIdentity": "a", "leaseDurationSeconds": 3600}})
    task = asyncio.create_task(lead(standby := election(store, "b", 0.05)))
    await until(lambda: standby.has_stood_by)
    store.lease = None
    await asyncio.sleep(0.2)
    task.cancel()
    assert store.lease is None


async def test_a_leader_pauses_through_an_outage_and_stops_only_for_another_holder():
    store = Store()
    task = asyncio.create_task(lead(leader := election(store, "a", 0.3)))
    await until(leader.is_leader)
    store.faults = 1
    await until(lambda: not leader.is_leader())
    store.faults, store.lease = 0, None
    await until(leader.is_leader)
    store.version += 1
    store.lease = {"metadata": {"resourceVersion": str(store.version)}, "spec": {"holderIdentity": "b"}}
    with pytest.raises(TercetError, match="b has taken Lease system/operator"):
        await task
    assert store.lease["spec"] == {"holderIdentity": "b"}


@pytest.mark.parametrize(
    ("variables", "error"),
    [({"TERCET_LEASE": "operator"}, "NAMESPACE/NAME"), ({"TERCET_LEASE": "a/b"}, "TERCET_POD_NAME")],
)
def test_half_a_lease_is_refused(variables, error):
    with pytest.raises(TercetError, match=error):
        OperatorConfig.from_environment({"TERCET_IMAGE": "tercet:test"} | variables)


async def test_of_real_operators_only_the_holder_writes(tmp_path):
    def put_pool(name):
        pool = {"apiVersion": "tercet.dev/v1alpha1", "kind": "InferencePool"}
        spec = {"models": [{"name": "m", "source": "owner/model"}]}
        api.put("inferencepools", pool | {"metadata": {"name": name, "namespace": "team"}, "spec": spec})

    def holder():
        return api.objects.get(LEASE, {}).get("spec", {}).get("holderIdentity")

    def callers(since=0, *, writing=False):
        requests = (it for it in api.requests[since:] if "/leases/" not in it.path)
        return {token_of(it) for it in requests if not writing or it.method != "GET"}

    def is_reconciled(name):
        return lambda: "status" in api.objects["inferencepools", name]

    async def page(name):
        async with aiohttp.request(
            "GET", f"http://127.0.0.1:{operators[name].metrics_port}/metrics"
        ) as reply:
            return await reply.text()

    async def first_is_paused():
        return 'tercet_operator_leader{role="operator"} 0.0' in await page(first)

    async with running_api() as api, AsyncExitStack() as stack:
        operators = {}
        for name in "abc":
            lease = {"namespace": "system", "name": "operator", "identity": name, "seconds": 3}
            operators[name] = await stack.enter_async_context(operator_of(api, tmp_path, name, lease=lease))
        for operator in operators.values():
            await until(operator.is_alive)
        put_pool("one")
        await until(is_reconciled("one"))
        first = holder()
        assert callers() == {first}
        for name in operators:
            shown = await page(name)
            assert ('tercet_operator_leader{role="operator"} 1.0' in shown) == (name == first)
            assert ('pool="one"' in shown) == (name == first)

        # A leader that cannot renew still sees edits and could still write, but does not.
        api.cut_off.add(first)
        await until(first_is_paused)
        since = len(api.requests)
        put_pool("two")
        await until(is_reconciled("two"))
        second = holder()
        assert callers(since, writing=True) == {second} != {first}
        assert 'pool="one"' not in await page(first)
        api.cut_off.clear()
        assert await operators[first].process.wait() == 1

        (third,) = operators.keys() - {first, second}
        for name in (third, second):
            operators[name].process.send_signal(signal.SIGTERM)
            assert await operators[name].process.wait() == 0
        assert holder() == ""
