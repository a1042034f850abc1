"""Changing a pool's transport: every gateway can reach every worker at every step, and the change ends."""

import random

import pytest

from tercet_core.manifest import parse_pool
from tercet_core.settings.reports import GatewayReport, RoleConnections
from tercet_operator.controller.rollout import Hold, hold_for_transport
from tercet_operator.kube.cache import CachedObject
from tercet_operator.render.pod_version import pod_version
from tercet_operator.render.transports import (
    PLAINTEXT,
    GatewaySupport,
    is_changing,
    next_transports,
    secret_of,
)
from tercet_operator.status.conditions import encrypted_condition
from tercet_operator.status.gateways import (
    GatewayPod,
    connection_fault,
    count_with_other_keys,
    transport_support,
)
from tercet_operator.status.ready import ReplicaCounts

ISSUED, OWN = "secret/demo-members-tls", "secret/mine"
SPECS = {PLAINTEXT: {"enabled": False}, ISSUED: {}, OWN: {"secretName": "mine"}}
VOLUMES = {ISSUED: "members-tls", OWN: "mutual-tls"}


def pool(transport=ISSUED, status=None, **spec):
    spec = {"models": [{"name": "m", "source": "o/m"}], "mutualTls": SPECS[transport], **spec}
    return parse_pool({"metadata": {"name": "demo"}, "spec": spec, "status": status or {}})


def gateway(mounted=(), *, stopping=False, ready=True, keys=None, **report):
    volumes = [
        {"name": VOLUMES[it], "secret": {"secretName": secret_of(it)}} for it in mounted if it in VOLUMES
    ]
    volumes += [{"name": "keys", "secret": {"secretName": keys}}] if keys else []
    metadata = {"name": "gateway"} | ({"deletionTimestamp": "2999-01-01T00:00:00Z"} if stopping else {})
    status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
    pod = CachedObject.of(
        {"kind": "Pod", "metadata": metadata, "spec": {"volumes": volumes}, "status": status}
    )
    return GatewayPod(pod, GatewayReport(pool="demo", **report) if report else None)


@pytest.mark.parametrize("seed", range(60))
def test_gateways_can_always_reach_every_worker_however_the_steps_interleave(seed):
    """Pods are replaced and settings are read one at a time, in any order, while the manifest is edited."""
    rng = random.Random(seed)
    wanted = template = rng.choice(sorted(SPECS))
    listed, workers = [wanted], [wanted] * 3
    mounts, settings = [listed] * 2, [listed] * 2

    def usable(at):
        return [it for it in settings[at] if it == PLAINTEXT or it in mounts[at]]

    for turn in range(400):
        if turn < 200 and rng.random() < 0.04:
            wanted = rng.choice(sorted(SPECS))
        match rng.randrange(4), rng.randrange(2):
            case 0, _:
                gateways = [gateway(mounts[at], transports=usable(at)) for at in range(2)]
                support = transport_support(wanted, gateways, listed=listed)
                step = next_transports(pool(wanted), template, set(workers), support, staged=True)
                template, listed = step.workers, step.gateways
            case 1, at:
                mounts[at] = settings[at] = listed
            case 2, at:
                settings[at] = listed
            case _:
                workers[rng.randrange(3)] = template
        assert all(worker in usable(at) for worker in workers for at in range(2))
    assert (set(workers), listed) == ({wanted}, [wanted])


def test_plaintext_is_tried_last():
    for wanted in SPECS:
        assert (
            next_transports(pool(wanted), OWN, set(SPECS), GatewaySupport.PENDING, staged=True).gateways[-1]
            == PLAINTEXT
        )


def test_a_gateway_that_is_stopping_counts_and_one_that_is_starting_needs_only_the_mount():
    def support(other):
        return transport_support(
            ISSUED, [gateway([ISSUED], transports=[ISSUED]), other], listed=[ISSUED, PLAINTEXT]
        )

    assert support(gateway(stopping=True)) is GatewaySupport.PENDING
    assert support(gateway(ready=False)) is GatewaySupport.PENDING
    assert support(gateway([ISSUED], ready=False)) is GatewaySupport.CONFIRMED


@pytest.mark.parametrize("ready", [True, False])
def test_workers_stay_on_plaintext_until_a_gateway_reports(ready):
    support = transport_support(ISSUED, [gateway([ISSUED], ready=ready)], listed=[ISSUED, PLAINTEXT])
    step = next_transports(pool(), PLAINTEXT, {PLAINTEXT}, support, staged=True)
    behind = pool(status={"transports": step.to_dict()})
    assert step.workers == PLAINTEXT
    assert hold_for_transport(behind, support) == (Hold.NONE if ready else Hold.WORKERS)
    changing = is_changing(behind, support)
    assert encrypted_condition(behind, changing=changing).reason == (
        "GatewaysSilent" if ready else "Changing"
    )


def test_going_back_to_an_earlier_image_replaces_its_gateways_last():
    def hold(current, running):
        subject = pool(status={"image": "old"})
        step = next_transports(subject, current, running, GatewaySupport.CONFIRMED, staged=True)
        assert step.workers == PLAINTEXT
        recorded = pool(status={"image": "old", "transports": step.to_dict()})
        return hold_for_transport(recorded, GatewaySupport.CONFIRMED)

    assert hold(ISSUED, {ISSUED}) == hold(PLAINTEXT, {ISSUED, PLAINTEXT}) == Hold.GATEWAYS
    assert hold(PLAINTEXT, {PLAINTEXT}) == Hold.NONE


def test_a_pool_is_not_called_encrypted_while_a_plaintext_worker_runs():
    assert not encrypted_condition(pool(OWN, {"image": "old"}), changing=False, plaintext_pods=True).holds


@pytest.mark.parametrize(
    ("image", "status", "version"),
    [
        (None, {}, 3),
        ("old", {}, 3),
        (None, {"image": "old"}, 1),
        ("old", {"image": "old"}, 1),
        ("new", {"image": "old"}, 3),
        (None, {"image": "new", "podVersion": 2}, 2),
    ],
)
def test_a_pool_gets_mutual_tls_when_its_image_is_replaced(image, status, version):
    subject = pool(status=status, image=image)
    assert pod_version(subject) == version
    assert encrypted_condition(subject, changing=False).reason == (
        "MutualTls" if version >= 2 else "OlderImage"
    )


SERVERS = [{"name": "open", "url": "http://a/mcp"}, {"name": "sealed", "url": "https://b/mcp"}]


@pytest.mark.parametrize(
    ("subject", "holds", "named", "unnamed"),
    [
        (pool(), True, "clients' connections", "prompts"),
        (pool(PLAINTEXT), False, "prompts, KV and the pool's secret", "NIXL"),
        (pool(engine="vllm"), False, "NIXL", "prompts"),
        (pool(engine="vllm", prefill={"replicas": 0}), True, "metrics", "NIXL"),
        (pool(tools={"mcpServers": SERVERS}), True, "MCP server open", "sealed"),
    ],
)
def test_the_status_says_what_is_not_encrypted(subject, holds, named, unnamed):
    finding = encrypted_condition(subject, changing=False)
    assert (finding.holds, named in finding.message, unnamed in finding.message) == (holds, True, False)


def cut_off(role, error="the certificate has expired"):
    return gateway(workers={role: RoleConnections(listed=1, error=error)})


WELL = gateway(workers={"decode": RoleConnections(listed=2, connected=1)})


@pytest.mark.parametrize(
    ("gateways", "fatal"),
    [
        ([WELL, gateway()], None),
        ([cut_off("decode")] * 2, True),
        ([gateway(unserved={"m": "its tokenizer has expired"})], True),
        ([cut_off("decode"), WELL], False),
        ([cut_off("prefill")], False),
        ([cut_off("tools")], None),
    ],
)
def test_a_pool_cannot_serve_if_no_gateway_can_use_decode(gateways, fatal):
    roles = {
        "prefill": ReplicaCounts(1, 1, False),
        "decode": ReplicaCounts(2, 2, False),
        "tools": ReplicaCounts(1, 0, False),
    }
    fault = connection_fault(gateways, roles)
    assert (fault and fault.fatal) == fatal
    assert not fault or "has expired" in fault.message


def test_each_serving_gateway_that_lacks_the_new_keys_counts():
    gateways = [gateway(keys="old"), gateway(), gateway(keys="old", ready=False), gateway(keys="new")]
    assert count_with_other_keys(gateways, "new") == 2
