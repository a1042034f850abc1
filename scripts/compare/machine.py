"""Confines the run to two cores and to loopback, and says what it ran on."""

import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

_ISOLATED = "TERCET_BENCH_ISOLATED"
_UNSHARE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
_FEATURES = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "bf16")


def isolate() -> None:
    """Starts this program again in a network namespace with only loopback: peers bind other addresses."""
    if _ISOLATED in os.environ:
        return
    if _output(*_UNSHARE, "echo", "yes") != "yes":
        print("No network namespace can be made here, so peers can reach the network.", file=sys.stderr)
        return
    command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
    os.execvpe(command[0], command, {**os.environ, _ISOLATED: "1", "HF_HUB_OFFLINE": "1"})


def two_cores() -> list[int]:
    """The first two CPUs of ours that are not threads of one core, if there are such."""
    allowed = sorted(os.sched_getaffinity(0))
    apart = [cpu for cpu in allowed[1:] if _siblings(cpu) != _siblings(allowed[0])]
    return allowed[:1] + (apart or allowed[1:])[:1]


def features() -> list[str]:
    return [it for it in (_cpu("flags") or _cpu("Features")).split() if it in _FEATURES]


def describe(peers: Mapping[str, Path]) -> dict[str, Any]:
    versions = {
        "tercet": _output("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"),
        "python": platform.python_version(),
    }
    if "llama" in peers:
        versions["llama.cpp"] = _output(peers["llama"] / "llama-server", "--version")
    for peer, package in (("vllm", "vllm"), ("router", "sglang_router")):
        if peer in peers:  # Asking the program would take as long as starting it.
            found = peers[peer].parent.parent.glob(f"lib/*/site-packages/{package}*.dist-info")
            versions[package] = ", ".join(path.stem for path in found) or None
    machine = {
        "cpu": _cpu("model name") or platform.machine(),
        "features": features(),
        "cores": sorted(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "loopback_only": _ISOLATED in os.environ,
    }
    return {"machine": machine, "versions": versions}


def _cpu(field: str) -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == field), "")


def _siblings(cpu: int) -> str:
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return path.read_text() if path.is_file() else str(cpu)


def _output(*command: str | Path) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return (done.stdout or done.stderr).strip()
