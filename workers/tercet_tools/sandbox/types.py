"""The sandbox's limits, results and errors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

LimitName = Literal["time", "memory", "output", "processes", "disk"]


@dataclass(frozen=True)
class SandboxLimits:
    """The limits of one call, summed over all the processes that it starts."""

    seconds: float
    memory_bytes: int
    output_bytes: int
    """Standard output and standard error together."""
    processes: int
    """Threads count too."""
    disk_bytes: int


class SandboxResult(NamedTuple):
    """A call's output, and how it ended."""

    stdout: str
    stderr: str
    exit_status: int
    """Negative for a signal."""
    limit: LimitName | None
    """The limit that ended the call, if one did."""


class SandboxError(Exception):
    """The sandbox itself failed. The code may have run."""


class ConfinementUnavailableError(SandboxError):
    """This machine lacks something that confinement needs. Nothing has run."""
