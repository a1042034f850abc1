"""The launchers of one replica, as real processes on loopback, around a stand-in for vLLM."""

import asyncio
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from starlette.responses import Response

from support.processes import free_port, wait_until
from tercet_core.engines.plugins import copy_plugins

FAKE = Path(__file__).parents[2] / "support" / "fake_vllm.py"
NODES = 3


class Replica:
    def __init__(self, folder, host="127.0.0.1"):
        copy_plugins("tercet_vllm", folder / "plugins")
        self.folder, self.host, self.launchers = folder, host, {}
        self.ports, self.launcher_port = [free_port() for _ in range(NODES)], free_port()

    def start(self, rank, program=(sys.executable, "-S", FAKE), **variables):
        """With -S, no Python here can import the rest of Tercet."""
        env = {"FOLDER": self.folder, "TMPDIR": self.folder, **variables}
        if rank is not None:
            env = {"TERCET_NODE_RANK": rank, "TERCET_LAUNCHER_PORT": self.launcher_port} | env
            env = dict.fromkeys(("TERCET_LEADER_HOST", "VLLM_HOST_IP"), self.host) | env
        options = (f"--host={self.host}", f"--port={self.ports[rank or 0]}", f"--nnodes={NODES}")
        self.launchers[rank] = subprocess.Popen(
            [sys.executable, "-S", self.folder / "plugins" / "tercet_vllm", *program, "serve", *options],
            env={name: str(value) for name, value in env.items()},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self.launchers[rank]

    def start_all(self):
        (self.folder / "loaded").touch()
        for rank in range(NODES):
            self.start(rank)
        wait_until(lambda: all(self.status(rank) == 200 for rank in range(NODES)), "every pod to be ready")
        self.pids = [self.server(rank)["pid"] for rank in range(NODES)]

    def server(self, rank):
        wait_until((self.folder / f"{rank}.json").exists, "its server to start")
        return json.loads((self.folder / f"{rank}.json").read_text())

    def status(self, rank, path="/health"):
        url = httpx.URL(scheme="http", host=self.host, port=self.ports[rank], path=path)
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False, verify=False).status_code

    def end_of(self, rank):
        """The launcher's exit code and its last line. A leader that never had to wait has printed none."""
        _, log = self.launchers[rank].communicate(timeout=60)
        return self.launchers[rank].returncode, log.rstrip("\n").rpartition("\n")[2]

    def close(self):
        for launcher in self.launchers.values():
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.communicate()


@pytest.fixture
def replica(tmp_path):
    yield (replica := Replica(tmp_path))
    replica.close()


def test_servers_start_once_all_pods_are_there_and_become_ready_as_one(replica):
    replica.start(1)
    leader = replica.start(0)
    while leader.stderr.readline() != "waiting for pod 2 of this replica\n":
        assert leader.poll() is None
    assert not list(replica.folder.glob("*.json"))
    replica.start(2)
    given = [replica.server(rank)["options"] for rank in range(NODES)]
    assert [(it["--node-rank"], it["--master-addr"], "--headless" in it) for it in given] == [
        (str(rank), "127.0.0.1", rank > 0) for rank in range(NODES)
    ]
    assert [replica.status(rank) for rank in range(NODES)] == [503] * NODES
    (replica.folder / "loaded").touch()
    wait_until(lambda: all(replica.status(rank) == 200 for rank in range(NODES)), "every pod to be ready")
    assert (replica.status(1, "/metrics"), replica.status(1, "/v1/models")) == (200, 404)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((replica.host, replica.launcher_port))


@pytest.mark.parametrize(
    ("rank", "fault"),
    [(2, "exits with 0"), (0, "server killed"), (1, "pod killed"), (0, "pod frozen"), (2, "pod frozen")],
)
def test_losing_any_pod_ends_every_server_and_names_that_pod(replica, rank, fault):
    replica.start_all()
    if fault.startswith("pod"):
        os.killpg(replica.launchers[rank].pid, signal.SIGKILL if fault == "pod killed" else signal.SIGSTOP)
    else:
        os.kill(replica.pids[rank], signal.SIGUSR1 if fault == "exits with 0" else signal.SIGKILL)
        code, line = replica.end_of(rank)
        assert code == 1 and line.startswith("error: vLLM ended")
    for other in {*range(NODES)} - {rank}:
        message = f"error: pod {rank} of this replica was lost, so all its pods restart"
        assert replica.end_of(other) == (1, message)
        assert not psutil.pid_exists(replica.pids[other])


@pytest.mark.parametrize("cause", [0, 2])
def test_a_leader_whose_server_ends_first_is_named_only_if_no_followers_does(replica, cause):
    replica.start_all()
    os.kill(replica.pids[0], signal.SIGUSR1)
    wait_until(lambda: not psutil.pid_exists(replica.pids[0]), "the leader's server to end")
    if cause:
        os.kill(replica.pids[cause], signal.SIGUSR1)
    else:
        replica.launchers[0].terminate()  # It then stops waiting for a follower to fail.
    assert replica.end_of(cause)[1].startswith("error: vLLM ended by itself")
    for other in {*range(NODES)} - {cause}:
        assert replica.end_of(other)[1].startswith(f"error: pod {cause} of this replica was lost")


@pytest.mark.parametrize("told", [[0], [2], [0, 1, 2]])
def test_followers_stay_until_the_leader_has_drained(replica, told):
    replica.start_all()
    for rank in told:
        replica.launchers[rank].terminate()
    wait_until((replica.folder / "draining").exists, "the leader to drain")
    with pytest.raises(subprocess.TimeoutExpired):
        replica.launchers[2].wait(0.5)
    assert all(map(psutil.pid_exists, replica.pids))
    (replica.folder / "drained").touch()
    assert [replica.end_of(rank)[0] for rank in range(NODES)] == [0] * NODES
    assert not any(map(psutil.pid_exists, replica.pids))


def test_a_leader_that_drains_for_a_follower_refuses_new_calls_but_stays_healthy(replica, monkeypatch):
    replica.start_all()
    for name, value in psutil.Process(replica.pids[0]).environ().items():
        monkeypatch.setenv(name, value)
    app = pkgutil.resolve_name(replica.server(0)["options"]["--middleware"])(Response())

    async def statuses():
        paths = ("/v1/completions", "/v1/models", "/health", "/metrics")
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return [(await client.get(f"http://server{path}")).status_code for path in paths]

    assert asyncio.run(statuses()) == [200] * 4
    replica.launchers[2].terminate()
    wait_until((replica.folder / "draining").exists, "the leader to drain")
    assert asyncio.run(statuses()) == [503, 503, 200, 200]


def test_a_pod_that_waits_for_the_others_stops_at_once(replica):
    for rank in (0, 1):
        assert replica.start(rank).stderr.readline().startswith("waiting for")
    for rank in (1, 0):
        replica.launchers[rank].terminate()
        assert replica.launchers[rank].wait(30) == 0


def test_only_the_replicas_own_followers_count(replica):
    leader = replica.start(0)
    assert leader.stderr.readline() == "waiting for pod 1, 2 of this replica\n"
    for greeting in (b"another-leader 1\n", b"127.0.0.1 3\n", b"127.0.0.1 0\n", b"GET / HTTP/1.0\r\n"):
        with socket.create_connection((replica.host, replica.launcher_port), timeout=30) as stranger:
            stranger.sendall(greeting)
            assert set(stranger.makefile("rb").read().split()) <= {b"waiting"}
    assert leader.poll() is None and not list(replica.folder.glob("*.json"))


def test_a_replica_runs_on_ipv6(tmp_path):
    replica = Replica(tmp_path, "::1")
    try:
        for rank in range(NODES):
            replica.start(rank)
        assert {replica.server(rank)["options"]["--master-addr"] for rank in range(NODES)} == {"::1"}
        assert replica.status(1) == 503
    finally:
        replica.close()


@pytest.mark.parametrize(("limit", "ranks", "threads"), [(1, 1, 1), (1, 2, 1), (4096, 1, None)])
def test_a_single_server_takes_the_launchers_place_with_its_share_of_the_cpus(replica, limit, ranks, threads):
    launcher = replica.start(None, PYTHONPATH="/the/images", TERCET_CPU_LIMIT=limit, TERCET_CPU_RANKS=ranks)
    server = replica.server(0)
    assert server["pid"] == launcher.pid and "--node-rank" not in server["options"]
    assert server["env"]["PYTHONPATH"] == f"{replica.folder}/plugins:/the/images"
    assert server["env"]["OMP_NUM_THREADS"] == str(threads or len(os.sched_getaffinity(0)))


def test_a_missing_program_is_named(replica):
    replica.start(None, program=("no-such-vllm",))
    assert replica.end_of(None) == (127, "error: there is no program no-such-vllm")


def test_a_restart_frees_the_shared_memory_of_the_server_that_was_killed(replica, tmp_path):
    (shm := tmp_path / "shm").mkdir()
    for name in ("psm_0120ff89", "a-sidecars-file"):
        (shm / name).touch()
    replica.start(None, TERCET_OWN_SHM=shm)
    replica.server(0)
    assert [it.name for it in shm.iterdir()] == ["a-sidecars-file"]
