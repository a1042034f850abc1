"""How `tercet up` starts and ends vLLM's processes. Shell scripts stand in for servers that misbehave."""

import asyncio
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import psutil
import pytest

from support.processes import wait_until
from support.vllm_pools import vllm_manifest
from tercet.local.child import ChildProcess
from tercet.local.external import ExternalProgram
from tercet.local.metrics_targets import list_targets
from tercet.local.models import fetch_models
from tercet.local.processes import ApiOptions, ProcessSpec, plan_processes
from tercet_core.engines.driver import ModelFacts
from tercet_core.engines.vllm.arguments import read_arguments
from tercet_core.errors import TercetError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators

H100 = {"accelerator": "nvidia-h100", "devices": 2}
STUBBORN = "trap '' TERM; sleep 60 & echo $!; wait"


def planned(inherited=None, free_ports=None, **spec):
    return plan_processes(
        parse_pool(vllm_manifest(**spec)),
        builtin_accelerators(),
        api=ApiOptions(port=80),
        secret="the-pools-secret",
        free_ports=free_ports or count(1),
        cpus=6,
        state_dir=Path("/state"),
        model_facts=ModelFacts([Path("/model")]),
        sizes=[None],
        environment=inherited,
        gpus=4,
    )


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_servers_stay_on_loopback_and_share_no_port():
    cluster = {"UCX_TLS": "rc", "VLLM_NIXL_SIDE_CHANNEL_HOST": "10.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": "9"}
    env = [{"name": name, "value": value} for name, value in cluster.items()]
    plan = planned(cluster | {"HF_TOKEN": "t"}, env=env, decode={"replicas": 2})
    programs = [worker.program for worker in plan.workers]
    options = [read_arguments(program.command) for program in programs]
    workers = plan.gateway.settings.workers
    assert workers.prefill + workers.decode == tuple(f"127.0.0.1:{it['--port']}" for it in options)
    assert {it["--host"] for it in options} == {"127.0.0.1"}
    side_channels = {int(program.env["VLLM_NIXL_SIDE_CHANNEL_PORT"]) for program in programs}
    assert len(side_channels | {it["--port"] for it in options}) == 6
    wanted = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self", "HF_TOKEN": "t"}
    for program, given in zip(programs, options, strict=True):
        assert program.command[:3] == ("vllm", "serve", "/model")
        assert program.env.items() >= (wanted | {"OMP_NUM_THREADS": "2"}).items()
        assert f'"127.0.0.1:{given["--port"]}"' in list_targets(plan)


def test_a_key_for_another_server_does_not_shut_the_gateway_out():
    plan = planned({"VLLM_API_KEY": "k"})
    assert {it.program.env["VLLM_API_KEY"] for it in plan.workers} == {plan.gateway.settings.trust.secret}


@pytest.mark.parametrize(("visible", "shares"), [(None, ["0,1", "2,3"]), ("7,5,3,1,0", ["7,5", "3,1"])])
def test_each_server_gets_its_own_gpus(visible, shares):
    plan = planned({"CUDA_VISIBLE_DEVICES": visible} if visible else {}, prefill=H100, decode=H100)
    assert [worker.env["CUDA_VISIBLE_DEVICES"] for worker in plan.workers] == shares


def test_each_pod_of_a_replica_gets_its_own_gpus():
    plan = planned(prefill={"replicas": 0}, decode=H100 | {"nodes": 2})
    assert [worker.env["CUDA_VISIBLE_DEVICES"] for worker in plan.workers] == ["0,1", "2,3"]


def test_tercets_own_workers_share_a_gpu_only_once_all_are_taken():
    role = {"accelerator": "nvidia-h100", "replicas": 5}
    plan = planned({"CUDA_VISIBLE_DEVICES": "7,5,3,1"}, engine="tercet", prefill={}, decode=role)
    assert [it.env.get("CUDA_VISIBLE_DEVICES") for it in plan.workers] == [None, "7", "5", "3", "1", "7"]


def test_a_replicas_processes_share_its_ports_and_gateways_see_only_its_leader():
    role = {"replicas": 2, "nodes": 2, "parallelism": {"data": 2}}
    ports = (port for port in count(1) if port % 7)
    plan = planned(prefill={"replicas": 0}, decode=role, free_ports=ports)
    assert [it.name for it in plan.workers] == ["decode-0", "decode-0.1", "decode-1", "decode-1.1"]
    assert [it.program.env["TERCET_NODE_RANK"] for it in plan.workers] == ["0", "1", "0", "1"]
    assert plan.gateway.settings.workers.decode == tuple(
        f"127.0.0.1:{it.settings.port}" for it in plan.workers[::2]
    )

    def shared(program):
        options, first = read_arguments(program.command), int(program.env["VLLM_NIXL_SIDE_CHANNEL_PORT"])
        named = (options["--master-port"], options["--data-parallel-rpc-port"])
        return (first, first + 1, int(program.env["TERCET_LAUNCHER_PORT"]), *named)

    first, follower, second, _ = (shared(it.program) for it in plan.workers)
    used = [*first, *second, *(it.settings.port for it in plan.workers)]
    assert first == follower and len(set(used)) == len(used) and all(port % 7 for port in used)


def test_gpus_that_suffice_for_each_role_but_not_for_both_are_refused(monkeypatch):
    monkeypatch.setattr("shutil.which", str)
    monkeypatch.setattr("tercet.local.models.nvidia_gpus", lambda: 3)
    pool = parse_pool(vllm_manifest(model={"source": "/absent"}, prefill=H100, decode=H100))
    with pytest.raises(TercetError, match="4 in all, and this machine has 3"):
        fetch_models(pool, builtin_accelerators())


def test_a_missing_vllm_is_named_before_any_download(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    pool = parse_pool(vllm_manifest(model={"source": str(tmp_path / "absent")}))
    with pytest.raises(TercetError, match="there is no `vllm` on the PATH"):
        fetch_models(pool, builtin_accelerators())


def child(*command):
    return ChildProcess(
        ProcessSpec(
            "decode", "decode", planned().workers[0].settings, ExternalProgram(command, dict(os.environ))
        )
    )


@pytest.mark.asyncio
async def test_a_server_that_dies_leaves_no_process_and_can_start_again(capsys):
    server = child("sh", "-c", "sleep 60 & echo $!; exit 3")
    for _ in range(2):
        await server.start()
        assert str(await asyncio.wait_for(server.run(), 30)) == "decode exited with code 3"
        pid = int(capsys.readouterr().err.removeprefix("[decode] "))
        wait_until(lambda pid=pid: is_gone(pid), "its child to end", 10)


@pytest.mark.asyncio
async def test_a_server_that_cannot_be_run_says_why(tmp_path):
    server = child(str(tmp_path))
    await server.start()
    assert str(await server.run()) == f"decode failed: cannot run {tmp_path}: Permission denied"


@pytest.mark.parametrize("ending", ["server", "supervisor"])
def test_no_process_outlives_a_killed_server_or_supervisor(ending):
    command = [sys.executable, "-m", "tercet.local.watchdog", "sh", "-c", STUBBORN]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as server:
        pid = int(server.stdout.readline())
        assert not is_gone(pid)
        if ending == "server":
            server.kill()
        else:
            server.stdin.close()
        assert server.wait(10) == -signal.SIGKILL
        wait_until(lambda: is_gone(pid), "its child to end", 10)
