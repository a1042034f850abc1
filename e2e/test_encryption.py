"""Mutual TLS: on by default, changed and renewed under load, and never `Ready` while it cannot work."""

import base64
import json
import re

import pytest
import trustme

from harness.kubectl import CommandError, core
from harness.load import under_load
from harness.pool import Pool
from harness.story import eventually, step
from harness.tiny import REQUEST, ROLES, roles

# What a client with no certificate gets from a worker's port, with the pool's secret or not.
ANSWERS_PLAINTEXT = """
import grpc, sys
try:
    grpc.channel_ready_future(grpc.insecure_channel(sys.argv[1] + ":9000")).result(timeout=3)
except grpc.FutureTimeoutError:
    print("no")
else:
    print("yes")
"""


@pytest.fixture(scope="module")
def pool(here, pytestconfig):
    pool = Pool(here, "sealed", pytestconfig.getoption("direct"))
    pool.apply(**roles(1))
    pool.wait_ready()
    yield pool
    pool.delete()


def certificate(secret, name):
    authority = trustme.CA()
    leaf = authority.issue_cert(name)
    files = {
        "ca.crt": authority.cert_pem,
        "tls.crt": leaf.cert_chain_pems[0],
        "tls.key": leaf.private_key_pem,
    }
    return core(
        "Secret", secret, data={it: base64.b64encode(pem.bytes()).decode() for it, pem in files.items()}
    )


def answers_plaintext(pool):
    (gateway,), (decode,) = pool.pods("gateway"), pool.pods("decode").values()
    said = pool.kubectl("exec", gateway, "--", "python", "-c", ANSWERS_PLAINTEXT, decode["status"]["podIP"])
    return {"yes": True, "no": False}[said.strip()]


def hands_over(pool, seed):
    with pool.client() as client:
        reply = client.completions.create(model="tiny", prompt=[seed, *range(3, 200)], max_tokens=4)
    return reply.timings["transferred_tokens"] > 0


def pods(pool):
    return {name for role in ROLES for name in pool.pods(role)}


@pytest.mark.timeout(900)
def test_the_certificate_is_renewed_and_turned_off_and_on_with_no_failed_request(pool, release):
    here, target = pool.kubectl, "secret/sealed-members-tls"
    with step("with nothing in the manifest, workers refuse plaintext"):
        assert "clients' connections" in pool.wait_reason("MutualTls", "Encrypted")
        assert not answers_plaintext(pool) and hands_over(pool, 3)

    with under_load(pool, release.image, REQUEST, tools=True) as load:
        with step("a renewal falls due, and every pod takes it up without a restart"):
            old, members = here.get(target)["data"], pods(pool)
            here("annotate", "--overwrite", target, "tercet.dev/renew-at=2020-01-01T00:00:00Z")
            eventually(lambda: here.get(target)["data"]["tls.key"] == old["next.key"], 20)
            eventually(
                lambda: all(re.search("reloaded the.* certificate", here("logs", it)) for it in members), 120
            )
            load.goes_on()
            assert pods(pool) == members and hands_over(pool, 4)

        with step("it is turned off"):
            pool.edit(mutualTls={"enabled": False})
            pool.wait_reason("Serving", seconds=240)
            assert "prompts" in pool.wait_reason("Disabled", "Encrypted")
            assert answers_plaintext(pool) and hands_over(pool, 5)

        with step("a certificate for another name is refused before any pod gets it"):
            members = pods(pool)
            pool.edit(mutualTls={"enabled": True, "secretName": "own"})
            assert "own" in pool.wait_reason("MissingSecret")
            here.apply(certificate("own", "other.example.com"))
            assert f"sealed.{here.namespace}.svc" in pool.wait_reason("InvalidCertificate")
            assert pods(pool) == members

        with step("it is corrected, and mutual TLS is turned on with it"):
            here.apply(certificate("own", f"sealed.{here.namespace}.svc"))
            pool.wait_reason("Serving", seconds=240)
            assert not answers_plaintext(pool) and hands_over(pool, 6)

        with step("the pool goes back to the operator's certificate, whose authority is another"):
            pool.edit(mutualTls=None)
            pool.wait_reason("Serving", seconds=240)
            assert here.get(pool.target)["status"]["transports"]["gateways"] == [target]
            assert hands_over(pool, 7)

        with step("it is turned off in the same moment as a Secret of one's own is deleted"):
            pool.edit(mutualTls={"secretName": "own"})
            pool.wait_reason("Serving", seconds=240)
            pool.edit(mutualTls={"secretName": None, "enabled": False})
            here("delete", "secret/own")
            pool.wait_reason("Serving", seconds=240)
    assert len(set(load.answers())) == 2  # The completion's, and the tool's.


def test_a_pool_is_not_ready_while_its_gateway_cannot_use_decode(pool):
    with step("decode alone gets another secret, which only a gateway can notice"):
        pool.kubectl.apply(core("Secret", "stranger", stringData={"current": "not-the-secret-of-the-pool"}))
        template = roles(1)["decode"]["podTemplate"]
        template["spec"]["volumes"] = [
            *template["spec"]["volumes"],
            {"name": "members", "secret": {"secretName": "stranger"}},
        ]
        pool.edit(decode={"podTemplate": template})
        assert "secret" in pool.wait_reason("WorkersUnusable", seconds=120)
        assert pool.condition()["status"] == "False"

    with step("that is undone"):
        pool.edit(decode={"podTemplate": roles(1)["decode"]["podTemplate"]})
        pool.wait_reason("Serving", seconds=120)


def test_the_operator_can_change_no_secret_but_its_certificates(pool, release):
    here = pool.kubectl
    assert here.get("secret/sealed-members-tls")
    as_operator = (
        f"--as=system:serviceaccount:{release.kubectl.namespace}:tercet-operator",
        "--dry-run=server",
    )

    def patch(name, **change):
        here("patch", f"secret/{name}", "--type=merge", "--patch", json.dumps(change), *as_operator)

    here.apply(core("Secret", "database", stringData={"password": "old"}))
    patch("sealed-members-tls", stringData={"tls.crt": "new"})
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "1"}
    for name in ("database", "sealed-api-keys", "sealed-members"):
        for change in ({"stringData": {"more": "new"}}, {"metadata": {"ownerReferences": [owner]}}):
            with pytest.raises(CommandError, match="only the certificates"):
                patch(name, **change)
    with pytest.raises(CommandError, match="only the certificates"):
        patch("database", metadata={"labels": {"tercet.dev/pool": "sealed"}})
    with pytest.raises(CommandError, match="only a pool's own"):
        here("create", "secret", "generic", "other", *as_operator)
    with pytest.raises(CommandError, match="forbidden"):
        here("delete", "secret/sealed-members-tls", *as_operator)
