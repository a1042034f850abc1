"""Tracks every process and thread (task) of a confined program, with ptrace.

A new task does not run until it has been counted, and the kernel kills them all if the supervisor dies. They
stop only to fork, exec or take a signal, not for other system calls.
"""

import errno
import os
import signal
from contextlib import suppress

from tercet_tools.sandbox.linux import libc
from tercet_tools.sandbox.types import LimitName, SandboxError

_CONT, _SEIZE, _INTERRUPT, _LISTEN = 7, 0x4206, 0x4207, 0x4208
_SIGNAL, _FORK, _VFORK, _CLONE, _EXEC, _VFORK_DONE, _STOP = 0, 1, 2, 3, 4, 5, 128
_EXITKILL = 1 << 20
_OPTIONS = _EXITKILL | sum(1 << event for event in (_FORK, _VFORK, _CLONE, _EXEC, _VFORK_DONE))
_THREADS_TOO = 0x40000000
_EVENTS_AT_ONCE = 256


class TaskTracer:
    """Traces a child process and all that it starts, and limits their number."""

    def __init__(self, first: int, maximum: int) -> None:
        self._first, self._maximum = first, maximum
        self.alive = {first}
        self._zombies: set[int] = set()
        """These count too, since each holds a pid until its parent waits for it."""
        self._vfork_child_of: dict[int, int] = {}
        """For each task that is in vfork, the child that runs in its memory."""
        self.exit_status: int | None = None
        """The exit status of the first process."""
        self.limit: LimitName | None = None

    def trace(self) -> None:
        try:
            libc.ptrace(_SEIZE, self._first, _OPTIONS)
        except OSError as error:
            raise SandboxError(
                f"a process may not trace its child here ({error.strerror}): kernel.yama.ptrace_scope "
                "must be below 2, and the seccomp profile must allow ptrace"
            ) from error

    @property
    def vfork_children(self) -> frozenset[int]:
        """The tasks that run in their parent's memory."""
        return frozenset(self._vfork_child_of.values())

    def handle_events(self) -> bool:
        """Counts and resumes the tasks that have stopped. Returns whether more may be waiting."""
        for _ in range(_EVENTS_AT_ONCE):
            if self.exit_status is not None or self.limit:
                return False
            task, status = os.waitpid(-1, os.WNOHANG | _THREADS_TOO)
            if not task:
                return False
            self._vfork_child_of.pop(task, None)
            if os.WIFSTOPPED(status):
                with suppress(ProcessLookupError):
                    self._stopped(task, status >> 16, os.WSTOPSIG(status))
            else:
                self._ended(task, status)
        return True

    def freeze(self) -> None:
        """Stops every task until the next `handle_events`."""
        for task in self.alive:
            with suppress(ProcessLookupError):
                libc.ptrace(_INTERRUPT, task)

    def kill(self) -> None:
        """Kills all tasks and waits for them. One that is just starting is killed at its first stop."""
        for task in self.alive:
            _kill(task)
        with suppress(ChildProcessError):
            while True:
                task, status = os.waitpid(-1, _THREADS_TOO)
                if os.WIFSTOPPED(status):
                    _kill(task)
                else:
                    self._ended(task, status)
        self.alive.clear()

    def _stopped(self, task: int, event: int, number: int) -> None:
        self._count(task)
        if event in (_FORK, _VFORK, _CLONE):
            if is_traced(child := libc.event_message(task)):
                self._count(child)
                if event == _VFORK:
                    self._vfork_child_of[task] = child
        elif event == _EXEC and (former := libc.event_message(task)) != task:
            self.alive.discard(former)
        elif event == _SIGNAL and number == signal.SIGXFSZ:
            self.limit = "disk"

        if self.limit:
            return
        if event == _STOP and number != signal.SIGTRAP:
            libc.ptrace(_LISTEN, task)  # A signal stopped it, and SIGCONT resumes it.
        else:
            libc.ptrace(_CONT, task, number if event == _SIGNAL else 0)

    def _count(self, task: int) -> None:
        if task not in self.alive:
            self.alive.add(task)
            self._zombies = {dead for dead in self._zombies if os.access(f"/proc/{dead}", os.F_OK)}
            if len(self.alive | self._zombies) > self._maximum:
                self.limit = "processes"

    def _ended(self, task: int, status: int) -> None:
        self.alive.discard(task)
        self._zombies.add(task)
        if task == self._first and self.exit_status is None:
            self.exit_status = os.waitstatus_to_exitcode(status)


def is_traced(task: int) -> bool:
    """Whether this process traces the task, whose id cannot then be given to another."""
    try:
        os.waitid(os.P_PID, task, os.WEXITED | os.WNOHANG | os.WNOWAIT | _THREADS_TOO)
    except (OSError, OverflowError):
        return False
    return True


def signal_error(target: int) -> int:
    """EPERM for a target outside the sandbox, or else 0.

    The program has its own session, so a group with one of its tasks holds no outside process.
    """
    return 0 if target == 0 or is_traced(abs(target)) else errno.EPERM


def _kill(task: int) -> None:
    if is_traced(task):
        with suppress(ProcessLookupError):
            os.kill(task, signal.SIGKILL)
