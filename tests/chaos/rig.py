"""A pool with two workers of each role behind wires: what can be done to it, and what it holds."""

import os
import resource
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain

import psutil

from support.processes import gateway, running, wait_until, worker
from support.tools import tool_worker
from support.wire import Wire
from tercet_core.settings.process import CredentialSettings, QueueSettings
from tercet_proto.transport import SILENCE_SECONDS

FAULTS = [
    *((fault, role) for role in ("decode", "prefill", "tools") for fault in ("kill", "drain")),
    *((fault, role) for role in ("decode", "prefill", "tools") for fault in ("freeze", "cut")),
    *(("slow", role) for role in ("decode", "prefill")),
    ("fill_disk", "decode"),
]
_HELD = {
    "gateway": ["tercet_gateway_active_requests", "tercet_gateway_backlog", "tercet_agent_waiting"]
    + [f"tercet_gateway_queued_{what}" for what in ("requests", "tokens", "flex_requests")],
    "tools": ["tercet_tool_active_calls"],
}


class Rig:
    def __init__(self, front, workers, wires, disk, scratch):
        self.front = front
        self.workers = workers
        self.processes = [front, *chain(*workers.values())]
        self._wires = wires
        self._disk = disk
        self._scratch = scratch
        self._descendants = set()

    def kill(self, process):
        self._replace(process, process.kill)

    def drain(self, process):
        def stop():
            assert process.stop() == 0, process.log()

        self._replace(process, stop)

    def freeze(self, process):
        process.signal(signal.SIGSTOP)
        time.sleep(SILENCE_SECONDS + 1)
        process.signal(signal.SIGCONT)

    def cut(self, process):
        self._wires[process].cut = True
        time.sleep(SILENCE_SECONDS + 1)
        self._wires[process].cut = False

    def slow(self, process):
        """A fifth of its CPU time, and a long way off."""
        self._wires[process].delay = 0.1
        for _ in range(8):
            process.signal(signal.SIGSTOP)
            time.sleep(0.2)
            process.signal(signal.SIGCONT)
            time.sleep(0.05)
        self._wires[process].delay = 0

    def fill_disk(self, process):
        """Where no small file system can be mounted, the worker's writes fail by a limit on their size."""

        def failures():
            return process.metric("tercet_kv_dropped_pages_total", cause="disk")

        before = failures()
        with _filled(self._disk) if os.path.ismount(self._disk) else _limited(process):
            wait_until(lambda: failures() > before, "a write to fail")
            time.sleep(1)

    def whole(self):
        return self.front.metric("tercet_gateway_workers") == len(self.processes) - 1

    def holdings(self):
        """Everything that a request could leave behind, by process."""
        found = {"scratch files": sum(it.is_file() for it in self._scratch.rglob("*"))}
        children = set()
        for number, process in enumerate(self.processes):
            name, samples, own = (
                f"{process.role} {number}",
                process.samples(),
                psutil.Process(process.popen.pid),
            )
            for metric in (
                *_HELD.get(process.role, ["tercet_worker_sequences", "tercet_kv_pages"]),
                "tercet_tasks",
            ):
                values = [it.value for it in samples if it.name == metric]
                assert values, metric
                found[f"{name} {metric}"] = sum(values)
            found[f"{name} pages in use"] = process.metric("tercet_kv_pages", state="used")
            found[f"{name} sockets"] = self._sockets(process, own)
            children |= (descendants := set(own.children(recursive=True)))
            found[f"{name} children"] = len(descendants)
        return found | {"orphans": sum(map(_is_alive, self._descendants - children))}

    def _sockets(self, process, own):
        """Workers keep an idle connection to each other for a while. That is one for each peer, both ways."""
        connections = [
            it
            for it in own.net_connections()
            if it.status != psutil.CONN_LISTEN and it.laddr.port != process.settings.metrics_port
        ]
        if process.role in ("gateway", "tools"):
            return len(connections)
        outgoing = {it.raddr.port for it in connections if it.raddr} & {
            it.port for it in self._wires.values()
        }
        incoming = sum(it.laddr.port == process.settings.port for it in connections)
        return len(connections) - len(outgoing) - min(incoming, 4)

    def _replace(self, process, end):
        self._descendants |= set(psutil.Process(process.popen.pid).children(recursive=True))
        end()
        process.start().wait_ready()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def _filled(disk):
    """It is kept full, since a worker that evicts a page would make room for the next."""
    ballast = disk / "ballast"
    with subprocess.Popen(
        ["timeout", "120", "sh", "-c", 'while :; do cat /dev/zero >>"$0"; sleep 0.01; done', ballast],
        stderr=subprocess.DEVNULL,
    ) as filler:
        try:
            yield
        finally:
            filler.terminate()
    ballast.unlink()


@contextmanager
def _limited(process):
    before = resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (1024, before[1]))
    try:
        yield
    finally:
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, before)


@contextmanager
def _small_disk(folder, size):
    folder.mkdir(mode=0o700)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", folder]
    mounted = os.geteuid() == 0 and subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield folder
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def running_rig(model, page_bytes, folder):
    """The tiers are small, so that pages keep moving and sequences are preempted."""
    trust, scratch = CredentialSettings(secret="a-secret-for-chaos"), folder / "scratch"
    scratch.mkdir()
    with ExitStack() as stack:
        disk = stack.enter_context(_small_disk(folder / "disk", 1024 * page_bytes))
        tiers = {"hot_bytes": 128 * page_bytes, "warm_bytes": 32 * page_bytes, "cold_bytes": 256 * page_bytes}
        workers = {
            role: [
                worker(role, (model,), trust=trust, drain_seconds=0, cold_dir=disk / role, **tiers)
                for _ in range(2)
            ]
            for role in ("prefill", "decode")
        }
        workers["tools"] = [tool_worker(trust=trust, scratch_dir=scratch) for _ in range(2)]
        wires = {it: stack.enter_context(Wire(it)) for it in chain(*workers.values())}
        prefill, decode, tools = ([wires[it] for it in some] for some in workers.values())
        settings = {"trust": trust, "tenant_header": "X-Tenant", "queue": QueueSettings(requests=24)}
        front = gateway(prefill, decode, (model,), tool_workers=tools, **settings)
        rig = Rig(front, workers, wires, disk, scratch)
        for process in rig.processes:
            process.printed_lines = 30
        stack.enter_context(running(*rig.processes))
        yield rig
