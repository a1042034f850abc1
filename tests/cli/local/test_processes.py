"""The decisions behind `tercet up`: processes, threads, variables and restart delays."""

from itertools import count
from pathlib import Path

import pytest

from tercet.local.processes import ApiOptions, plan_processes, pool_environment, share_cpus
from tercet.local.supervisor import restart_delay
from tercet_core.engines.driver import ModelFacts
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators


def pool(**spec):
    return parse_pool({"metadata": {"name": "x"}, "spec": {"models": [{"name": "a", "source": "b"}], **spec}})


def planned(**spec):
    return plan_processes(
        pool(**spec),
        builtin_accelerators(),
        api=ApiOptions(port=80),
        secret="s",
        free_ports=count(1),
        cpus=8,
        state_dir=Path("/state"),
        model_facts=ModelFacts(),
    )


def test_the_gateway_knows_every_worker_and_asks_for_no_key():
    plan = planned(decode={"replicas": 2}, gateway={"replicas": 3})
    assert [process.name for process in plan.processes] == ["gateway", "prefill", "decode-0", "decode-1"]
    gateway = plan.gateway.settings
    addresses = tuple(f"127.0.0.1:{worker.settings.port}" for worker in plan.workers)
    assert (gateway.workers.prefill, gateway.workers.decode) == (addresses[:1], addresses[1:])
    assert (gateway.port, gateway.keys_dir) == (80, None)
    assert {process.settings.host for process in plan.processes} == {"127.0.0.1"}
    assert len({port for m in plan.processes for port in (m.settings.port, m.settings.metrics_port)}) == 8


@pytest.mark.parametrize(
    ("spec", "seconds"), [({}, 5), ({"drainTimeout": "20s"}, 20), ({"drainTimeout": "2m"}, 120)]
)
def test_the_drain_is_short_unless_the_manifest_sets_it(spec, seconds):
    assert {process.settings.drain_seconds for process in planned(**spec).processes} == {seconds}


def test_tool_workers_get_ports_of_their_own_and_none_of_the_threads():
    plan = planned(tools={"builtin": ["python"], "replicas": 2})
    prefill, decode, *tools = plan.workers
    assert [(process.name, process.role) for process in tools] == [("tools-0", "tools"), ("tools-1", "tools")]
    assert plan.gateway.settings.workers.tools == tuple(f"127.0.0.1:{it.settings.port}" for it in tools)
    ports = [port for m in plan.processes for name, port in m.settings if name.endswith("port")]
    assert len(set(ports)) == len(ports) == 12
    assert (prefill.settings.threads, decode.settings.threads) == (4, 4)
    assert {(it.settings.host, it.settings.drain_seconds) for it in tools} == {("127.0.0.1", 5)}


def test_with_no_prefill_decode_has_every_cpu():
    (decode,) = planned(prefill={"replicas": 0}).workers
    assert (decode.name, decode.settings.threads) == ("decode", 8)


@pytest.mark.parametrize(
    ("asked", "cpus", "threads"),
    [
        ([None, None], 2, [1, 1]),
        ([None, None], 1, [1, 1]),
        ([None, None, None], 8, [2, 3, 3]),
        ([6, None], 8, [6, 2]),
        ([16, None], 8, [16, 1]),
        ([2, 2], 2, [2, 2]),
    ],
)
def test_workers_share_the_cpus(asked, cpus, threads):
    assert share_cpus(asked, cpus) == threads


def test_variables_mean_what_they_do_in_a_pod():
    secret = {"secretKeyRef": {"name": "s", "key": "k"}}
    variables = [
        {"name": "TOKEN", "valueFrom": secret},
        {"name": "ABSENT", "valueFrom": secret},
        {"name": "EMPTY"},
        {"name": "TEXT", "value": "$(TOKEN) $$(TOKEN) $(HOME) $(LATER) $HOME"},
        {"name": "LATER", "value": "x"},
    ]
    assert pool_environment(pool(env=variables).spec.env, {"TOKEN": "t", "HOME": "/home"}) == {
        "TOKEN": "t",
        "EMPTY": "",
        "TEXT": "t $(TOKEN) $(HOME) $(LATER) $HOME",
        "LATER": "x",
    }


def test_restarts_back_off_until_a_child_stays_up():
    delays = [0.0]
    for _ in range(9):
        delays.append(restart_delay(delays[-1], lived_seconds=1))
    assert delays[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert restart_delay(30, lived_seconds=60) == 0.25
