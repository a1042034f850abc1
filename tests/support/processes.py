"""Roles as real processes on loopback, started the way pods start them."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tercet_core.settings.process import (
    SETTINGS_VARIABLE,
    GatewaySettings,
    GatewayToolSettings,
    ModelSettings,
    StaticWorkers,
    ToolSettings,
    WorkerSettings,
)
from tercet_proto.transport import CHANNEL_OPTIONS

SMOL = ModelSettings(name="smol", source="HuggingFaceTB/SmolLM2-135M-Instruct")
# Below the ports that the system hands out, one of which a connection could take before a role listens on it.
_FIRST_PORT = 12_000 + 2500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8)
_ports = itertools.cycle(_FIRST_PORT + (os.getpid() * 97 + step) % 2500 for step in range(2500))


def free_port():
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def has_ipv6_loopback():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


needs_ipv6 = pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no IPv6")


def wait_until(condition, what, seconds=60):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


class Process:
    """One role. As a context manager it starts, and is stopped at the end; `wait_ready` is separate."""

    printed_lines = 300

    def __init__(self, settings, *, env=None, arguments=()):
        self.settings = settings
        self.role = "tools" if isinstance(settings, ToolSettings) else getattr(settings, "role", "gateway")
        self.address = f"127.0.0.1:{settings.port}"
        self.url = f"http://{self.address}"
        self._command = [sys.executable, "-m", "tercet", "run", self.role, *arguments]
        self._env = {**os.environ, SETTINGS_VARIABLE: settings.to_json(), **(env or {})}
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        print(f"--- {self.role} at {self.address}", *self.log().splitlines()[-self.printed_lines :], sep="\n")
        self._log.close()

    def start(self):
        """Also starts it again, behind the same address, after `kill` or `stop`."""
        self.popen = subprocess.Popen(
            self._command, env=self._env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log
        )
        return self

    def wait_ready(self):
        def ready():
            assert self.popen.poll() is None, f"{self.role} exited:\n{self.log()}"
            return self.is_ready()

        wait_until(ready, f"{self.role} to be ready", 120)
        return self

    def is_ready(self):
        if self.role != "gateway":
            return self.is_serving("")
        try:
            return httpx.get(f"{self.url}/readyz", trust_env=False, verify=False).status_code == 200
        except httpx.TransportError:
            return False

    def is_serving(self, service):
        trust = self.settings.trust
        address = f"127.0.0.1:{trust.health_port}" if trust.tls_dir else self.address
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            try:
                request = health_pb2.HealthCheckRequest(service=service)
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
            except grpc.RpcError:
                return False
        return reply.status == reply.SERVING

    def signal(self, number):
        self.popen.send_signal(number)

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.signal(signal.SIGTERM)
        return self.popen.wait(60)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def samples(self):
        url = f"http://127.0.0.1:{self.settings.metrics_port}/metrics"
        text = httpx.get(url, trust_env=False, verify=False).text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with that name and those labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


def worker(role, models=(SMOL,), *, env=None, **settings):
    settings = {"port": free_port(), "metrics_port": free_port(), "threads": 1, **settings}
    return Process(WorkerSettings(pool="test", role=role, models=models, **settings), env=env)


def offered(tool_workers, **limits):
    """What a gateway is told of those workers' tools."""
    builtin = {name for it in tool_workers for name in it.settings.builtin}
    servers = {server.name: server.url for it in tool_workers for server in it.settings.servers}
    return GatewayToolSettings(builtin=tuple(builtin), servers=servers, **limits)


def gateway(prefill, decode, models=(SMOL,), *, env=None, tool_workers=(), **settings):
    """It offers the tools of `tool_workers`, unless `tools` says otherwise."""
    roles = {"prefill": prefill, "decode": decode, "tools": tool_workers}
    workers = StaticWorkers(**{role: [it.address for it in some] for role, some in roles.items()})
    settings = {"port": free_port(), "metrics_port": free_port(), "tools": offered(tool_workers), **settings}
    return Process(GatewaySettings(pool="test", models=models, workers=workers, **settings), env=env)


@contextmanager
def running(*processes):
    """Start all at once, and wait until all are ready."""
    with ExitStack() as stack:
        for process in processes:
            stack.enter_context(process)
        yield [process.wait_ready() for process in processes]


@dataclass
class Pool:
    gateway: Process
    prefill: list
    decode: list


@contextmanager
def running_pool(models=(SMOL,), *, prefill=1, decode=1, hot_bytes=None, **gateway_settings):
    prefills = [worker("prefill", models, hot_bytes=hot_bytes) for _ in range(prefill)]
    decodes = [worker("decode", models, hot_bytes=hot_bytes) for _ in range(decode)]
    front = gateway(prefills, decodes, models, **gateway_settings)
    with running(*prefills, *decodes, front):
        yield Pool(front, prefills, decodes)
