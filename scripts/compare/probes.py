"""Reads figures from a running server: its replies, its metrics and its memory."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from compare.run import RowError
from compare.servers import MODEL, Server
from tercet.bench.request import RequestRecord

_ANSWER_SECONDS = 900
_WELCOME_POLLS = 100
_open = build_opener(ProxyHandler({})).open


def complete(server: Server, prompt: list[int], **fields: object) -> Any:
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


def metrics_url(pool: Server, role: str) -> str:
    """Reads a role's metrics URL from the log. `tercet up` prints it soon after the pool is ready."""
    for _ in range(_WELCOME_POLLS):
        if found := re.search(rf"^ +{role} +pid .* metrics (\S+)", pool.log.read_text(), re.MULTILINE):
            return found[1]
        time.sleep(0.05)
    raise RowError(f"{pool.log} does not say where the metrics of {role} are")


def role_of(process: psutil.Process) -> str:
    words = process.cmdline()
    return words[words.index("run") + 1] if "run" in words else "up"


def peak_bytes(process: psutil.Process) -> int:
    """Resident memory at its highest since the process began, so loading counts."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(kibibytes)


def require_success(records: Iterable[RequestRecord]) -> None:
    if errors := [record.error for record in records if not record.ok]:
        raise RowError(f"a request failed: {errors[0]}")


def longest_gap(times: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))


def handoff_rate(decode: Counter[str]) -> float:
    """GB/s, from the growth of a decode worker's metrics."""
    return decode["tercet_handoff_bytes_total"] / decode["tercet_handoff_seconds_sum"] / 1e9


def drop_page_cache(folder: Path) -> None:
    """Drops the KV pages and packed weights in `folder` from the OS's cache, unless they are mapped."""
    os.sync()
    for path in folder.rglob("?" * 64):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
