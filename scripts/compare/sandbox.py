"""What the sandbox adds to a call: a trivial one, against the start of a bare interpreter."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from compare.measurement import TERCET, Measurement, Target, against_best
from compare.rounds import interleave
from compare.run import BenchRun, MissingPeerError, RowError
from tercet_core.settings.process import SandboxSettings
from tercet_tools.sandbox.python.client import Sandbox
from tercet_tools.sandbox.types import SandboxLimits

_CODE, _PRINTED = "print(6 * 7)", "42\n"


def measure(run: BenchRun) -> Iterator[Measurement]:
    with (
        run.state_folder() as scratch,
        closing(Sandbox(SandboxLimits(**dict(SandboxSettings())), scratch)) as sandbox,
        asyncio.Runner() as loop,
    ):
        if sandbox.unavailable:
            raise MissingPeerError(sandbox.unavailable)
        sides = {TERCET: lambda: loop.run(_confined(sandbox)), "python -I -S": _bare}
        times = interleave(sides, run.rounds(101))
    yield against_best("A trivial call in the sandbox", "ms", times, Target(0.5), lower_is_better=True)


async def _confined(sandbox: Sandbox) -> float:
    """Until its processes and its folder are gone."""
    start = time.perf_counter()
    return _checked((await sandbox.run(_CODE)).stdout, start)


def _bare() -> float:
    """Without `site`, whose time depends on what is installed."""
    start = time.perf_counter()
    return _checked(subprocess.check_output([sys.executable, "-I", "-S", "-c", _CODE], text=True), start)


def _checked(printed: str, start: float) -> float:
    took = 1000 * (time.perf_counter() - start)
    if printed != _PRINTED:
        raise RowError(f"{_CODE} printed {printed!r}")
    return took
