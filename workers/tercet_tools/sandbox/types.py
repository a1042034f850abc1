"""What a call may use, and how it ended."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

LimitName = Literal["time", "memory", "output", "processes", "disk"]


@dataclass(frozen=True)
class SandboxLimits:
    """Each is for a whole call, with all the processes that it starts."""

    seconds: float = 30
    memory_bytes: int = 1 << 30
    output_bytes: int = 64 << 10
    """Standard output and standard error together."""
    processes: int = 64
    """Threads count too."""
    disk_bytes: int = 256 << 20


class SandboxResult(NamedTuple):
    stdout: str
    stderr: str
    exit_status: int
    """Negative for a signal."""
    limit: LimitName | None
    """The one that ended the call."""


class SandboxError(Exception):
    """The sandbox itself failed. The code may have run."""


class ConfinementUnavailableError(SandboxError):
    """This machine lacks something that confinement needs. Nothing has run."""
