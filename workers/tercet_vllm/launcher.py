"""Starts `vllm serve`. In a replica of several pods, it makes the pods start, drain and fail together.

vLLM does not: when a follower's worker dies, the follower exits with 0 and the leader's `/health` stays 200.
So each pod's launcher exchanges heartbeats with the leader's, and ends its own server if any pod is lost.
Whatever restarts the launchers then starts the replica anew. The operator has no part in this.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tercet_vllm import health
from tercet_vllm.heartbeats import BEAT_SECONDS, READY, Link, connect_to_leader, wait_for_followers
from tercet_vllm.pinned_files import require_unchanged

DRAIN_FILE_VARIABLE = "TERCET_DRAIN_FILE"
_STARTING, _STOP, _STOPPED, _LOST = "starting", "stop", "stopped", "lost"
"""The leader sends its state, or `lost RANK`. `stop` asks for a drain, or from the leader announces one."""
_EXIT_SECONDS = 2.0
"""vLLM's followers exit a moment before the leader of a drained replica has sent its last replies."""
_CAUSE_BEATS = 50
"""How long a leader whose vLLM has ended by itself waits to see whether a follower's has too."""
_NOT_STARTED = 127


class ReplicaLostError(Exception):
    """Another pod of the replica has failed, or cannot be heard."""

    def __init__(self, rank: object) -> None:
        super().__init__(f"pod {rank} of this replica was lost, so all its pods restart")


@dataclass(frozen=True)
class Pod:
    """This pod's place in its replica."""

    command: Sequence[str]
    nodes: int
    rank: int
    leader_host: str
    launcher_port: int
    address: str
    """Where the other pods reach this one."""
    http_address: tuple[str, int]
    """Where the leader's vLLM listens."""


def launch(command: Sequence[str]) -> int:
    """Returns the exit code. A replica of one pod needs no launcher, so vLLM takes this process's place."""
    command = with_pod_family(command, os.environ.get("VLLM_HOST_IP", ""))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    options, _ = parser.parse_known_args(command)
    _share_cpus()
    _free_shared_memory()
    try:
        require_unchanged(command)
        if "TERCET_NODE_RANK" not in os.environ:
            os.execvp(command[0], list(command))
        pod = Pod(
            command,
            options.nnodes,
            rank=int(os.environ["TERCET_NODE_RANK"]),
            leader_host=os.environ["TERCET_LEADER_HOST"],
            launcher_port=int(os.environ["TERCET_LAUNCHER_PORT"]),
            address=os.environ["VLLM_HOST_IP"],
            http_address=(options.host, options.port),
        )
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        return _follow(pod, stop) if pod.rank else _lead(pod, stop)
    except (ReplicaLostError, OSError) as error:
        missing = isinstance(error, FileNotFoundError)
        print(f"error: there is no program {command[0]}" if missing else f"error: {error}", file=sys.stderr)
        return _NOT_STARTED if missing else 1


def with_pod_family(command: Sequence[str], pod_address: str) -> list[str]:
    """To vLLM 0.0.0.0 is IPv4 alone, and `::` fails if the kernel has IPv6 off. So each pod chooses."""
    return ["--host=::" if it == "--host=0.0.0.0" and ":" in pod_address else it for it in command]


def _share_cpus() -> None:
    """Divides a pod's CPUs between its ranks. Each would otherwise take all of the node's."""
    if ranks := int(os.environ.get("TERCET_CPU_RANKS", 0)):
        cpus = min(len(os.sched_getaffinity(0)), int(os.environ["TERCET_CPU_LIMIT"]))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cpus // ranks, 1)))


def _free_shared_memory() -> None:
    """A killed server leaves its message queues behind. A pod's /dev/shm outlives it, and would fill up."""
    if folder := os.environ.get("TERCET_OWN_SHM"):
        for segment in Path(folder).glob("psm_*"):
            with suppress(OSError):
                segment.unlink()


def _lead(pod: Pod, stop: threading.Event) -> int:
    address = (pod.address, pod.launcher_port)
    if (followers := wait_for_followers(address, pod.leader_host, pod.nodes, stop)) is None:
        return 0
    ready, draining, lost = health.watch(*pod.http_address), False, None
    command = [*pod.command, "--node-rank=0", f"--master-addr={pod.address}"]
    if "VLLM_USE_RUST_FRONTEND" not in os.environ:  # That runs no Python middleware.
        command.append("--middleware=tercet_vllm.draining.DrainingMiddleware")
    with _drain_file() as drain_file, _running(command) as server:
        while lost is None and server.poll() is None:
            time.sleep(BEAT_SECONDS)
            heard = _exchange(followers, _STOP if draining else READY if ready.is_set() else _STARTING)
            lost = _first_lost(heard)
            if not draining and (stop.is_set() or _STOP in heard.values()):
                drain_file.touch()
                server.terminate()
                draining = True
        if draining:
            with suppress(subprocess.TimeoutExpired):
                server.wait(_EXIT_SECONDS)
            _exchange(followers, _STOPPED)
            return 0
        if lost is None and server.returncode == 0:
            lost = _wait_for_loss(followers, stop)
        if lost is None:
            return _failure(server.returncode)
        _exchange(followers, f"{_LOST} {lost}")
        raise ReplicaLostError(lost)


def _follow(pod: Pod, stop: threading.Event) -> int:
    """The server gets no SIGTERM, because it would leave at once, while the leader still needs it."""
    ready = health.serve(*pod.http_address)
    if (leader := connect_to_leader((pod.leader_host, pod.launcher_port), pod.rank, stop)) is None:
        return 0
    place = (f"--node-rank={pod.rank}", f"--master-addr={leader.peer}")
    with _running([*pod.command, *place, "--headless", "--api-server-count=0"]) as server:
        while server.poll() is None:
            heard = leader.exchange(_STOP if stop.is_set() else _STARTING)
            if heard == _STOPPED:
                return 0
            if heard is None or heard.startswith(_LOST):
                raise ReplicaLostError(heard.split()[-1] if heard else 0)
            if heard == _STOP:
                stop.set()
            if heard == READY:
                ready.set()
            time.sleep(BEAT_SECONDS)
        return 0 if stop.is_set() else _failure(server.returncode)


@contextmanager
def _drain_file() -> Iterator[Path]:
    """Where `draining.py` looks. A new folder, since a pod's /tmp outlives a launcher that is killed."""
    with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
        os.environ[DRAIN_FILE_VARIABLE] = f"{folder}/draining"
        yield Path(os.environ[DRAIN_FILE_VARIABLE])


@contextmanager
def _running(command: Sequence[str]) -> Iterator["subprocess.Popen[bytes]"]:
    """The server's own children end with the container, or under `tercet up` with the process group."""
    with subprocess.Popen(command) as server:
        try:
            yield server
        finally:
            server.kill()


def _exchange(followers: dict[int, Link], message: str) -> dict[int, str | None]:
    return {rank: link.exchange(message) for rank, link in followers.items()}


def _first_lost(heard: dict[int, str | None]) -> int | None:
    return next((rank for rank, message in heard.items() if message is None), None)


def _wait_for_loss(followers: dict[int, Link], stop: threading.Event) -> int | None:
    """A follower's worker that dies during a step ends the leader's vLLM too, often before its own."""
    for _ in range(_CAUSE_BEATS):
        if (lost := _first_lost(_exchange(followers, _STARTING))) is not None or stop.wait(BEAT_SECONDS):
            return lost
    return None


def _failure(code: int) -> int:
    """The exit code for a server that ended by itself. If its code is above 0, its log gives the cause."""
    if code <= 0:
        cause = f"on signal {-code}" if code else "by itself, as it does when one of its workers dies"
        print(f"error: vLLM ended {cause}", file=sys.stderr)
    return max(code, 1)
