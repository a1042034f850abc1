"""API keys: withdrawn when their owner says so, whatever else is wrong, and never lost."""

import time

import pytest

from harness.kubectl import core
from harness.pool import Pool
from harness.story import eventually, step
from harness.tiny import roles
from tercet_operator.controller.config import OperatorConfig

pytestmark = pytest.mark.mostly_waits
SPEC = roles(1) | {"tools": None}
SPEC["prefill"] |= {"replicas": 0}


@pytest.fixture(scope="module")
def pool(here, pytestconfig):
    pool = Pool(here, "locked", pytestconfig.getoption("direct"))
    pool.apply(**SPEC)
    pool.wait_ready()
    yield pool
    pool.delete()


def test_keys_outlive_the_pool(pool):
    pool.kubectl.patch("secret/locked-api-keys", {"stringData": {"research": "sk-research"}})
    first = pool.key()
    pool.delete()
    eventually(lambda: not pool.leftovers())
    pool.apply(**SPEC)
    pool.wait_ready()
    assert pool.accepts("sk-research") and pool.accepts(first)


def test_mistakes_in_the_tenants_are_named(pool):
    with step("a tenant is misspelt"):
        pool.edit(gateway={"tenants": [{"name": "defualt", "maxConcurrency": 1}]})
        assert "did you mean default?" in pool.wait_reason("UnknownTenant", "TenantsValid")
        eventually(lambda: "defualt" in pool.kubectl("events", "--for", pool.target, "--types=Warning"))
        pool.edit(gateway={"tenants": None})

    with step("two tenants get one key, and neither can use it"):
        pool.kubectl.patch("secret/locked-api-keys", {"stringData": {"a": "sk-both\nsk-a", "b": "sk-both"}})
        assert "a and b" in pool.wait_reason("SharedKey", "TenantsValid")
        eventually(lambda: pool.accepts("sk-a"))
        assert not pool.accepts("sk-both")

    with step("one of them loses it"):
        pool.kubectl.patch("secret/locked-api-keys", {"data": {"b": None}})
        pool.wait_reason("Valid", "TenantsValid")


@pytest.mark.parametrize(
    ("reason", "mistake", "correction"),
    [
        (
            "InvalidSpec",
            {"decode": {"podTemplate": {"nodeName": "a"}}},
            {"decode": {"podTemplate": {"nodeName": None}}},
        ),
        ("MissingClaim", {"modelCache": {"claimName": "absent"}}, {"modelCache": None}),
    ],
)
def test_a_pool_that_is_held_takes_other_keys(pool, reason, mistake, correction):
    name, old, decode = reason.lower(), pool.key(), pool.pods("decode").keys()
    with step("one edit names other keys and makes a mistake"):
        pool.kubectl.apply(core("Secret", name, stringData={"team": f"sk-{name}"}))
        pool.edit(**mistake, gateway={"auth": {"secretName": name}})
        pool.wait_reason(reason)
        pool.kubectl("rollout", "status", "deployment/locked-gateway", "--timeout=1m")
        eventually(lambda: pool.accepts(f"sk-{name}") and not pool.accepts(old))
        assert pool.pods("decode").keys() == decode

    with step("the edit is undone"):
        pool.edit(**correction, gateway={"auth": None})
        pool.wait_reason("Serving")
        assert pool.accepts(old) and not pool.accepts(f"sk-{name}")


def test_deleting_ones_own_secret_revokes_its_keys(pool):
    secret = core("Secret", "mine", stringData={"team": "sk-mine"})
    pool.kubectl.apply(secret)
    pool.edit(gateway={"auth": {"secretName": "mine"}})
    pool.wait_reason("Serving")
    assert pool.accepts("sk-mine")

    with step("the Secret is deleted"):
        pool.kubectl("delete", "secret/mine")
        assert "mine" in pool.wait_reason("MissingSecret", seconds=30)
        eventually(lambda: not pool.accepts("sk-mine"), 20)

    with step("it comes back with no key, and then with one"):
        pool.kubectl.apply(core("Secret", "mine", stringData={"team": "# sk-mine"}))
        pool.wait_reason("NoApiKeys")
        pool.kubectl.apply(secret)
        pool.wait_reason("Serving")
        assert pool.accepts("sk-mine")


@pytest.mark.timeout(300)
def test_a_stuck_rollout_to_another_secret_refuses_keys_only_if_one_was_withdrawn(pool):
    keys = {"kept": "sk-kept", "leaving": "sk-leaving"}
    pool.kubectl.apply(*(core("Secret", name, stringData=keys) for name in ("before", "after")))
    pool.edit(gateway={"auth": {"secretName": "before"}})
    pool.wait_reason("Serving")

    with step("the keys move to another Secret, and no new gateway can start"):
        nowhere = {"spec": {"nodeSelector": {"example.com/absent": "true"}}}
        pool.edit(gateway={"auth": {"secretName": "after"}, "podTemplate": nowhere})
        deadline = time.monotonic() + OperatorConfig.stale_keys_seconds + 15
        while time.monotonic() < deadline:
            assert pool.accepts("sk-kept")
            time.sleep(1)

    with step("a key is taken out of the new Secret"):
        pool.kubectl.patch("secret/after", {"data": {"leaving": None}})
        eventually(lambda: not pool.accepts("sk-leaving"), OperatorConfig.stale_keys_seconds + 45)

    with step("the rollout goes on"):
        pool.edit(gateway={"podTemplate": {"spec": {"nodeSelector": None}}})
        pool.wait_reason("Serving")
        eventually(lambda: pool.accepts("sk-kept"))
        assert not pool.accepts("sk-leaving")
