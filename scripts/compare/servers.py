"""Starts Tercet and its peers on loopback. None outlives the run, however that ends. Logs are kept."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import psutil

from compare.measurement import TERCET
from compare.run import BenchRun, RowError
from tercet.bench.client import BenchClient, BenchTarget
from tercet_core.engines.vllm.environment import loopback_environment

MODEL = "model"
"""What every server calls the model."""
CONTEXT = 4096
TOGETHER: Mapping[str, Any] = {"prefill": {"replicas": 0}, "decode": {"threads": 2}}
SPLIT: Mapping[str, Any] = {"prefill": {"threads": 1}, "decode": {"threads": 1}}

_GUARD = "tercet.local.watchdog"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}
_START_SECONDS = 900
_STOP_SECONDS = 8
_ports_given: set[int] = set()


@dataclass
class Server:
    """A running server, with its child processes."""

    name: str
    """Includes the settings that differ between servers of one kind."""
    url: str
    pid: int
    log: Path
    ready_seconds: float = 0.0
    """The time from its start until it was ready."""

    def client(self, model: str = MODEL, *, chat: bool = False) -> BenchClient:
        return BenchClient(BenchTarget(self.url, model, chat=chat))

    def processes(self) -> list[psutil.Process]:
        """It and its descendants, less the watcher that ends them if the run is killed."""
        found = []
        with suppress(psutil.NoSuchProcess):
            leader = psutil.Process(self.pid)
            for process in (leader, *leader.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    found += [] if _GUARD in process.cmdline() else [process]
        return found

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def send(self, number: signal.Signals) -> None:
        """To all of its processes."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


@contextmanager
def serving(
    run: BenchRun,
    name: str,
    command: Sequence[object],
    port: int,
    *,
    ready: str = "/health",
    env: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """Any program that listens on `port`, once its path `ready` answers with 200."""
    words = [str(word) for word in command]
    stem = re.sub(r"[^\w.]+", "-", f"{run.model} {name}")[:150]
    log = run.out / "logs" / f"{stem}-{port}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with log.open("w") as file:
        print(shlex.join([*(f"{k}={v}" for k, v in (env or {}).items()), *words]), file=file, flush=True)
        # The wrapper executes the program, and stops it when the pipe closes.
        popen = subprocess.Popen(
            [sys.executable, "-P", "-m", _GUARD, *words],
            env={**os.environ, **_OFFLINE, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    server = Server(name, f"http://127.0.0.1:{port}", popen.pid, log)
    with popen:
        try:
            while not _answers(server.url + ready):
                if popen.poll() is not None or time.monotonic() - started > _START_SECONDS:
                    raise RowError(f"{name} did not start; see {log}")
                time.sleep(0.02)
            server.ready_seconds = time.monotonic() - started
            yield server
        finally:
            _stop(server, popen)


@contextmanager
def tercet(
    run: BenchRun,
    spec: Mapping[str, Any] = TOGETHER,
    *,
    name: str = TERCET,
    env: Mapping[str, str] | None = None,
    state_dir: Path | None = None,
    **model: Any,
) -> Iterator[Server]:
    """`tercet up` with a pool's `spec`. `model` has more fields for its one model, such as `weights`."""
    models = [{"name": MODEL, "source": run.source, "maxContext": CONTEXT, **model}]
    pool = {"apiVersion": "tercet.dev/v1alpha1", "kind": "InferencePool", "metadata": {"name": "bench"}}
    port = free_port()
    with NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({**pool, "spec": {"models": models, **spec}}, file)
        file.flush()
        command = [sys.executable, "-P", "-m", "tercet", "up", file.name, "--port", port]
        command += ["--state-dir", state_dir] if state_dir else []
        with serving(run, name, [*command, "--discovery-port", 0], port, ready="/readyz", env=env) as server:
            yield server


def llama_server(run: BenchRun, settings: str, *, weights: str = "bf16") -> AbstractContextManager[Server]:
    """On two threads. `settings` are more of its arguments, such as `-np 8 -c 16384 -fa on`."""
    port = free_port()
    command = [
        *(run.llama("llama-server"), "-m", run.gguf(weights), "--alias", MODEL),
        *("--host", "127.0.0.1", "--port", port, "--offline", "--no-webui", "-t", 2, "--cache-ram", 0),
        *shlex.split(settings),
    ]
    return serving(run, f"llama.cpp {weights.upper()} {settings}", command, port)


def vllm(
    run: BenchRun, settings: str, *, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Server]:
    """Bound to the run's cores, unless `env` says otherwise. `settings` are more of its arguments."""
    port = free_port()
    command = [
        *(run.peer("vllm"), "serve", run.folder, "--served-model-name", MODEL, "--max-model-len", CONTEXT),
        *("--host", "127.0.0.1", "--port", port, "--generation-config", "vllm"),
        *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log", *shlex.split(settings)),
    ]
    usual = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, run.cores))}
    if "--enforce-eager" in command:  # Or its sampler is compiled during the first request.
        usual["TORCH_COMPILE_DISABLE"] = "1"
    return serving(
        run, f"vLLM {settings}", command, port, env={**usual, **loopback_environment(), **(env or {})}
    )


def _answers(url: str) -> bool:
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=5):
            return True
    except (URLError, OSError):
        return False


def _stop(server: Server, popen: "subprocess.Popen[bytes]") -> None:
    processes = server.processes() if popen.poll() is None else []
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            popen.wait(_STOP_SECONDS)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        popen.kill()
