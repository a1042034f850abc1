"""The system calls that `os` lacks, always or in a Python that was built for an old C library, as conda's is.

Their numbers and layouts are the same on x86-64 and aarch64.
"""

import ctypes
import os
import signal
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_CAPABILITY_VERSION_3 = 0x20080522
_PTRACE_GETEVENTMSG = 0x4201
_CLOSE_RANGE = 436
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _ptrace, _capset, _syscall = _libc.prctl, _libc.ptrace, _libc.capset, _libc.syscall
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
_ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_ptrace.restype = _syscall.restype = ctypes.c_long
_Header, _Sets = ctypes.c_uint32 * 2, ctypes.c_uint32 * 6


def adopt_orphans() -> None:
    _check(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def die_with_parent() -> None:
    _check(_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))


def drop_privileges() -> None:
    """Drops all capabilities. Not even root regains them through exec."""
    _check(_prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _check(_capset(_Header(_CAPABILITY_VERSION_3, 0), _Sets()))


def prefer_for_oom_kill() -> None:
    """Makes this process the kernel's first choice when memory runs out, where that is permitted."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:  # noqa: PTH123
        score.write(b"1000")


def close_from(descriptor: int) -> None:
    """Closes all descriptors from this one on. `os.closerange` may try two billion numbers in turn."""
    syscall(_CLOSE_RANGE, descriptor, 2**32 - 1, 0)


def memory_file(name: str) -> int:
    return _check(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def ptrace(request: int, task: int, data: int = 0) -> None:
    _check(_ptrace(request, task, None, data))


def event_message(task: int) -> int:
    """After a fork, the new task. After an exec, the id that the task had."""
    message = ctypes.c_ulong()
    ptrace(_PTRACE_GETEVENTMSG, task, ctypes.addressof(message))
    return message.value


def syscall(*arguments: int | bytes | None) -> int:
    """Bytes are passed by address, for the kernel to read."""
    return _check(_syscall(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments)))


def _check(result: int) -> int:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
