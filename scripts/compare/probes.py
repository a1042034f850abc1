"""Asking a running server things, for the rows that read its own counters."""

import json
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from compare.run import MeasurementError
from compare.servers import MODEL, ServerProcess

_ANSWER_SECONDS = 900
_WELCOME_POLLS = 100
_open = build_opener(ProxyHandler({})).open


def complete(server: ServerProcess, prompt: list[int], **fields: object) -> Any:
    """The reply to a completion of one token."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 1, "temperature": 0, **fields}
    headers = {"Content-Type": "application/json"}
    request = Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    with _open(request, timeout=_ANSWER_SECONDS) as reply:
        return json.load(reply)


def totals(url: str, **labels: str) -> Counter[str]:
    """A metrics page's samples that have `labels`, summed by name. Subtract two to see what has grown."""
    with _open(url, timeout=_ANSWER_SECONDS) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    sums: Counter[str] = Counter()
    for family in families:
        for sample in family.samples:
            if labels.items() <= sample.labels.items():
                sums.update({sample.name: sample.value})
    return sums


def metrics_url(pool: ServerProcess, role: str) -> str:
    """As `tercet up` prints it, a moment after the pool is ready."""
    for _ in range(_WELCOME_POLLS):
        if found := re.search(rf"^ +{role} +pid .* metrics (\S+)", pool.log.read_text(), re.MULTILINE):
            return found[1]
        time.sleep(0.05)
    raise MeasurementError(f"{pool.log} does not say where the metrics of {role} are")


def role_of(process: psutil.Process) -> str:
    words = process.cmdline()
    return words[words.index("run") + 1] if "run" in words else "up"


def peak_bytes(process: psutil.Process) -> int:
    """Resident memory at its highest since the process began, so loading counts."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(kibibytes)


def drop_page_cache(folder: Path) -> None:
    """Of the KV pages and packed weights below it. What a worker has mapped stays."""
    os.sync()
    for path in folder.rglob("?" * 64):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
