"""A pool of the last release, with keys, tools and a cold tier, is upgraded while it has clients."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.kubectl import run
from harness.load import under_load
from harness.models import empty_claim
from harness.pool import Pool, ask
from harness.story import eventually, step
from harness.tiny import ROLES
from harness.tools import call_tools

ROOT = Path(__file__).parents[1]
EVAL_SERVER = ROOT / "tests/support/eval_server.py"
REQUEST = {"model": "smol", "prompt": "Count from one to ten: one, two,", "max_tokens": 12, "temperature": 0}
HISTORY = "Lisbon is the capital of Portugal, and lies on the river Tagus. " * 16


@pytest.fixture
def released(tmp_path):
    """The chart and the examples of that commit."""
    commit, archive = (ROOT / "e2e/released").read_text().strip(), tmp_path / "released.tar"
    run("git", "-C", ROOT, "archive", "--output", archive, commit, "charts", "deploy/examples")
    run("tar", "-x", "-f", archive, "-C", tmp_path)
    return tmp_path


def remembered(pool):
    with pool.client("sk-research") as client:
        return client.completions.create(model="smol", prompt=HISTORY, max_tokens=8, temperature=0)


@pytest.mark.timeout(900)
def test_an_upgrade_fails_no_request_and_keeps_keys_and_cold_pages(earlier_release, released, pytestconfig):
    kubectl, image = earlier_release.kubectl, pytestconfig.getoption("image")
    pool = Pool(kubectl, "veteran", pytestconfig.getoption("direct"))

    def pods():
        return {role: set(pool.pods(role)) for role in ROLES}

    def warning():
        return kubectl.get(pool.target)["status"]["toolSources"][-1].get("reason", "")

    def notes(key, code):
        with pool.client(key) as client:
            return call_tools(client, ("notes__run", {"code": code}))

    with empty_claim(kubectl, "kv", image):
        with step("the released chart serves a pool, to which a tenant is added"):
            earlier_release.install("--wait", "--timeout=90s", chart=released / "charts/tercet")
            cold = {"kvCache": {"cold": {"size": "256Mi", "claimName": "kv"}}}
            tools = {"builtin": ["python"], "concurrency": 2, "sandbox": {"memory": "128Mi"}}
            tools["mcpServers"] = [{"name": "notes", "command": ["python", "-c", EVAL_SERVER.read_text()]}]
            pool.apply(decode={"threads": 1} | cold, tools=tools)
            eventually(lambda: kubectl.get("secret/veteran-api-keys"))
            kubectl.patch("secret/veteran-api-keys", {"stringData": {"research": "sk-research"}})
            pool.wait_ready()
            keys, before, first = kubectl.get("secret/veteran-api-keys")["data"], pods(), remembered(pool)

        with under_load(pool, image, REQUEST, tools=True) as load:
            with step("the chart is upgraded, no pod restarts, and the status says what is in the clear"):
                with earlier_release.checking_one_writer():
                    replace(earlier_release, image=image).install("--wait", "--timeout=2m", replicas=2)
                assert "prompts" in pool.wait_reason("OlderImage", "Encrypted")
                eventually(lambda: "all tenants share this server" in warning())
                eventually(lambda: "ToolsNotIsolated" in kubectl("events", "--for", pool.target))
                load.goes_on()
                assert (pool.condition()["reason"], pods()) == ("Serving", before)

            with step("the image is replaced, and taken out again once workers have begun to change"):
                pool.edit(image=image)
                eventually(lambda: pods()["tools"] - before["tools"], 120)
                pool.edit(image=None)
                pool.wait_reason("Serving", seconds=300)
                assert pool.condition("Encrypted")["reason"] == "OlderImage"
                before = pods()

            with step("the image is replaced, and mutual TLS comes with it in one rollout"):
                pool.edit(image=image)
                pool.wait_reason("Serving", seconds=300)
                assert pool.condition("Encrypted")["status"] == "True"
                assert all(not before[role] & names for role, names in pods().items())
                assert len(pool.children("replicasets")) == 2 * len(ROLES)
                load.goes_on()
        assert len(set(load.answers())) == 2  # The completion's, and the tool's.

        with step("the same keys work, and the pages of the released worker are read from the disk"):
            assert kubectl.get("secret/veteran-api-keys")["data"] == keys
            again, (decode,) = remembered(pool), pool.pods("decode")
            cached = again.usage.prompt_tokens_details.cached_tokens
            assert again.choices[0].text == first.choices[0].text
            assert cached >= again.usage.prompt_tokens - 32
            assert kubectl.metric(decode, "tercet_kv_read_pages_total", tier="cold") * 32 >= cached

        with step("KV is handed over, and tools run"), pool.client() as client:
            assert ask(client).timings["transferred_tokens"] > 0
            assert call_tools(client, ("python", {"code": "print(6 * 7)"})) == [(False, "42\n")]

        with step("each tenant has its own process of the MCP server"):
            eventually(lambda: not warning())
            assert notes("sk-research", "notes.append(1) or notes") == [(False, "[1]")]
            assert notes(pool.key(), "notes") == [(False, "[]")]

        with step("every example of that release is still valid, here and on the cluster"):
            examples = sorted((released / "deploy/examples").glob("*.yaml"))
            assert examples
            for example in examples:
                assert "is valid" in run(sys.executable, "-m", "tercet", "validate", example)
                kubectl("apply", "--dry-run=server", "--validate=strict", "-f", example)

        with step("the pool is deleted, and its keys stay"):
            pool.delete()
            eventually(lambda: not pool.leftovers(), 120)
            assert kubectl.get("secret/veteran-api-keys")["data"] == keys
