"""What the kernel enforces on the code of a `python` call."""

import os
import resource
import socket
from pathlib import Path

from tercet_tools.sandbox import runtime
from tercet_tools.sandbox.linux import landlock, libc, syscalls
from tercet_tools.sandbox.types import SandboxError, SandboxLimits

_CORES = 4
"""Bounds how fast a call can outgrow a limit, and how many threads NumPy starts."""

_READ_FILE = landlock.READ_FILE | landlock.EXECUTE
_WRITE_FILE = landlock.READ_FILE | landlock.WRITE_FILE | landlock.TRUNCATE
_SCRATCH = _WRITE_FILE | landlock.CHANGE_FOLDER


class PythonConfinement:
    """Landlock rules, seccomp filters and rlimits, which the launcher builds once for all calls."""

    def __init__(self, limits: SandboxLimits, scratch: Path, newest_abi: int) -> None:
        """Raises `SandboxError` if this machine cannot confine code."""
        self.limits = limits
        self._abi = min(landlock.checked_abi(), newest_abi)
        readable = runtime.readable()
        if shared := next((path for path in readable if scratch.is_relative_to(path)), None):
            raise SandboxError(f"the scratch folder {scratch} is within {shared}, which every call can read")

        self._paths = {
            str(path): _READ_FILE | landlock.READ_DIR if path.is_dir() else _READ_FILE for path in readable
        } | {os.devnull: _WRITE_FILE, ".": _SCRATCH}
        self._filters = syscalls.exceptions_filter(), syscalls.main_filter()
        self._signal_filter = syscalls.signal_filter() if self._abi < landlock.SCOPES_FROM else None

    def enter(self, supervisor: socket.socket) -> None:
        """Confines this process to its working directory. May send `supervisor` a seccomp listener."""
        os.setsid()
        self._lower_priority()
        self._set_limits()
        libc.drop_privileges()
        landlock.restrict(self._paths, self._abi)
        if self._signal_filter:
            listener = self._signal_filter.load_with_listener()
            socket.send_fds(supervisor, [b"listener"], [listener])
            os.close(listener)
        for it in self._filters:
            it.load()

    def _lower_priority(self) -> None:
        """Puts the worker and the supervisor first, for the CPU and when memory runs out."""
        os.nice(10)
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) > _CORES:
            first = int.from_bytes(os.urandom(2))
            os.sched_setaffinity(0, [cores[(first + step) % len(cores)] for step in range(_CORES)])
        libc.prefer_for_oom_kill()

    def _set_limits(self) -> None:
        """rlimits stop one process at once. The supervisor's sums over all processes lag a moment."""
        for which, maximum in (
            (resource.RLIMIT_DATA, self.limits.memory_bytes),
            (resource.RLIMIT_FSIZE, self.limits.disk_bytes),
            (resource.RLIMIT_STACK, 8 << 20),
            (resource.RLIMIT_NOFILE, 256),
            (resource.RLIMIT_SIGPENDING, 1024),
            (resource.RLIMIT_CORE, 1),  # Unlike 0, this also keeps a dump from the host's crash handler.
        ):
            hard = resource.getrlimit(which)[1]
            allowed = maximum if hard == resource.RLIM_INFINITY else min(maximum, hard)
            resource.setrlimit(which, (allowed, allowed))
