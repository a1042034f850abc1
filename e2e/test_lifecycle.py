"""A pool from `kubectl apply` to `kubectl delete`."""

import openai
import pytest

from harness.pool import CHILD_KINDS, ROLES, Pool, ask
from harness.story import eventually, step


def test_a_pool_serves_as_soon_as_it_is_ready_and_leaves_nothing_behind(kubectl, pytestconfig):
    pool = Pool(kubectl, "first", pytestconfig.getoption("direct"))

    with step("a Service's name would turn into the variable TERCET_PORT"):
        kubectl("create", "service", "clusterip", "tercet", "--tcp=80")

    with step("the manifest is applied, and the pool becomes Ready"):
        pool.apply()
        pool.wait_ready()

    with step("the very next request is answered, from KV that prefill computed"), pool.client() as client:
        answer = ask(client)
        assert "Paris" in answer.text
        assert answer.timings["transferred_tokens"] > 0

    with (
        step("a wrong key is refused"),
        pool.client("sk-wrong") as client,
        pytest.raises(openai.AuthenticationError),
    ):
        ask(client)

    with step("kubectl get shows each role's pods and the endpoint"):
        row = kubectl("get", pool.target, "--no-headers").split()
        assert row.count("1/1") == len(ROLES)
        assert f"http://first.{kubectl.namespace}.svc:8000" in row

    with step("no pod has restarted, runs as root, or has that Service's variables"):
        for role in ROLES:
            ((name, pod),) = pool.pods(role).items()
            assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
            assert kubectl("exec", name, "--", "sh", "-c", "echo $(id -u) $TERCET_PORT").split() == ["65532"]

    with step("the pool is deleted, and all that it made goes, but for its keys"):
        pool.delete()
        eventually(
            lambda: (
                [name for name in kubectl("get", CHILD_KINDS, "-o", "name").split() if "/first" in name]
                == ["secret/first-api-keys"]
            )
        )

    with step("what it only used stays"):
        assert "deletionTimestamp" not in kubectl.get("pvc/models")["metadata"]
