"""One pool of a tiny model, with two pods in every role, loses pods and credentials while it has clients."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from harness.kubectl import CommandError
from harness.load import under_load
from harness.pool import DEMO, Pool
from harness.story import eventually, step
from harness.tiny import REQUEST, ROLES, roles
from harness.tools import mcp_url


def whole(pool):
    def ready(role):
        states = [it["status"].get("containerStatuses", [{}])[0] for it in pool.pods(role).values()]
        return [state.get("ready") for state in states] == [True, True]

    eventually(lambda: all(map(ready, ROLES)), 180)


def force_delete(pool, pod):
    pool.kubectl("delete", "pod", pod, "--force", "--grace-period=0", "--wait=false")


def test_a_pool_loses_each_kind_of_pod_and_its_secret(here, release, pytestconfig):
    pool = Pool(here, "hardy", pytestconfig.getoption("direct"))
    pool.apply(**roles(2))
    whole(pool)

    with under_load(pool, release.image, REQUEST) as load:
        with step("the secret is rotated, and every pod takes it up without a restart"):
            old = here.get("secret/hardy-members")["data"]["current"]
            here.patch("secret/hardy-members", {"data": {"previous": old}})
            here.patch("secret/hardy-members", {"stringData": {"current": secrets.token_hex(32)}})
            members = [pod for role in ROLES for pod in pool.pods(role)]
            here("annotate", "pods", *members, "example.com/touched=1")  # The node then updates their files.
            eventually(lambda: all("reloaded the pool's secrets" in here("logs", it) for it in members), 120)
            here.patch("secret/hardy-members", {"data": {"previous": None}})
            load.goes_on()

        with step("a prefill pod and both decode pods are force-deleted"):
            force_delete(pool, next(iter(pool.pods("prefill"))))
            for pod in pool.pods("decode"):
                force_delete(pool, pod)
                load.goes_on()
    (answer,) = set(load.answers())

    with step("a tool pod is force-deleted, and only its own calls may fail"), pool.client() as client:
        call = {"name": "python", "arguments": {"code": "import time; time.sleep(6); print('done')"}}
        post = partial(
            httpx.post,
            mcp_url(client),
            json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call},
            headers=client.auth_headers | {"Accept": "application/json, text/event-stream"},
            trust_env=False,
            timeout=60,
        )
        with ThreadPoolExecutor(4) as threads:
            replies, workers = [threads.submit(post) for _ in range(4)], pool.pods("tools")
            eventually(lambda: sum(here.metric(it, "tercet_tool_active_calls") for it in workers) == 4)
            held, victim = max((here.metric(it, "tercet_tool_active_calls"), it) for it in workers)
            force_delete(pool, victim)
        lost = [reply.result().text for reply in replies if "done" not in reply.result().text]
        assert len(lost) <= held and all("may have run" in text for text in lost), lost
        assert "done" in post().text

    with step("a gateway is force-deleted, and only its own clients notice"):
        doomed, spared = pool.pods("gateway").values()
        addresses = [pod["status"]["podIP"] for pod in (doomed, spared)]
        with (
            under_load(pool, release.image, REQUEST, host=addresses[1]) as load,
            under_load(pool, release.image, REQUEST, host=addresses[0], may_fail=True) as cut,
        ):
            force_delete(pool, doomed["metadata"]["name"])
            eventually(lambda: not cut.lines()[-1].startswith("answer "), 90)
            load.goes_on()
            assert {line for line in cut.lines() if line.startswith("answer ")} == {answer}
        assert set(load.answers()) == {answer}
    pool.delete()


def test_a_pool_publishes_no_service_that_its_author_could_not(here):
    def create(**service):
        manifest = json.loads(here("create", "-f", DEMO, "--dry-run=client", "-o", "json"))
        manifest["spec"]["gateway"] = {"service": service}
        here("create", "-f", "-", "--dry-run=server", "--as=author", stdin=json.dumps(manifest))

    def grant(resource):
        here("create", "role", resource, "--verb=create", f"--resource={resource}")
        here("create", "rolebinding", resource, f"--role={resource}", "--user=author")
        eventually(lambda: resource in here("auth", "can-i", "--list", "--as=author"))

    published = [
        {"type": "LoadBalancer"},
        {"type": "NodePort"},
        {"annotations": {"a": "b"}},
        {"labels": {"a": "b"}},
    ]
    grant("inferencepools.tercet.dev")
    create(type="ClusterIP")
    for service in published:
        with pytest.raises(CommandError, match="only those who may create Services"):
            create(**service)
    grant("services")
    for service in published:
        create(**service)
