"""Seccomp filters, compiled by the system's libseccomp, which knows each machine's system calls."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from tercet_tools.sandbox.linux import libc
from tercet_tools.sandbox.types import SandboxError

ALLOW, NOTIFY, _FAIL, _KILL_PROCESS = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_NOT_EQUAL, _MASKED_EQUAL = 1, 7
_ON_FOREIGN_CALLS = 2
"""The filter attribute for system calls of another instruction set, such as 32-bit x86."""
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_INSTRUCTION_BYTES = 8

_RECEIVE, _NOTIFICATION = 0xC0502100, struct.Struct("=QI4xi12x6Q")
"""Of `struct seccomp_notif`, the id, the task, the call's number and its arguments."""
_SEND, _RESPONSE = 0xC0182101, struct.Struct("=QqiI")
_CONTINUE = 1


class SeccompCondition(ctypes.Structure):
    """A test of one argument of a system call: libseccomp's `struct scmp_arg_cmp`."""

    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


class SeccompRule(NamedTuple):
    """The action for some system calls, when their arguments meet the conditions."""

    action: int
    calls: str
    """Names, separated by spaces. One that this machine lacks is skipped, as `open` is on aarch64."""
    conditions: tuple[SeccompCondition, ...] = ()
    """All must hold. At most one for each argument."""


class SeccompNotification(NamedTuple):
    """A system call that waits for the listener's decision."""

    id: int
    task: int
    call: int
    arguments: tuple[int, ...]

    def int_argument(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def name(self, among: str) -> str | None:
        return next((name for name in among.split() if _number(name) == self.call), None)


def fail(error: int) -> int:
    return _FAIL | error


def bits(argument: int, mask: int, value: int) -> SeccompCondition:
    return SeccompCondition(argument, _MASKED_EQUAL, mask, value)


def nonzero(argument: int) -> SeccompCondition:
    return SeccompCondition(argument, _NOT_EQUAL, 0, 0)


class SeccompFilter:
    """A filter, compiled once for many processes. Rules have no order, so overlapping ones must agree."""

    def __init__(self, otherwise: int, rules: Iterable[SeccompRule]) -> None:
        library = _library()
        if not (context := ctypes.c_void_p(library.seccomp_init(otherwise))):
            raise SandboxError("libseccomp cannot make a filter: the kernel may have no seccomp")
        try:
            _check(library.seccomp_attr_set(context, _ON_FOREIGN_CALLS, ctypes.c_uint32(_KILL_PROCESS)))
            for action, calls, conditions in rules:
                array = (SeccompCondition * len(conditions))(*conditions)
                for name in calls.split():
                    if (call := _number(name)) >= 0:
                        _check(library.seccomp_rule_add_array(context, action, call, len(array), array))
            with os.fdopen(libc.memory_file("filter"), "rb") as file:
                _check(library.seccomp_export_bpf(context, file.fileno()))
                file.seek(0)
                code = file.read()
        finally:
            library.seccomp_release(context)
        self._code = ctypes.create_string_buffer(code)
        self._program = struct.pack("HP", len(code) // _INSTRUCTION_BYTES, ctypes.addressof(self._code))
        self._seccomp = _number("seccomp")

    def load(self) -> None:
        libc.syscall(self._seccomp, _SET_MODE_FILTER, 0, self._program)

    def load_with_listener(self) -> int:
        """Returns the descriptor for `receive` and `reply`."""
        return libc.syscall(self._seccomp, _SET_MODE_FILTER, _NEW_LISTENER, self._program)


def receive(listener: int) -> SeccompNotification:
    """The next system call whose action is `NOTIFY`."""
    data = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _RECEIVE, data)
    id, task, call, *arguments = _NOTIFICATION.unpack(data)
    return SeccompNotification(id, task, call, tuple(arguments))


def reply(listener: int, notification: SeccompNotification, error: int, *, done: bool = False) -> None:
    """With no error the system call proceeds, or just returns 0 if the listener has `done` its work."""
    flags = 0 if error or done else _CONTINUE
    fcntl.ioctl(listener, _SEND, _RESPONSE.pack(notification.id, 0, -error, flags))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise SandboxError(f"the sandbox needs libseccomp (libseccomp2 on Debian): {error}") from error
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _number(name: str) -> int:
    return int(_library().seccomp_syscall_resolve_name(name.encode()))


def _check(result: int) -> None:
    if result < 0:
        raise SandboxError(f"libseccomp cannot make a filter: {os.strerror(-result)}")
