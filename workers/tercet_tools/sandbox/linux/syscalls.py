"""The seccomp filters. A system call that is not named here fails as if the kernel lacked it.

Landlock controls access to paths. These filters block what it does not control, what its early versions miss,
and each way to hold memory or disk that `python/usage.py` could not measure. An MCP command is allowed more
than a `python` call.
"""

import errno
import fcntl
import mmap
import os
import resource
import socket
import termios

from tercet_tools.sandbox.linux import landlock, metadata
from tercet_tools.sandbox.linux.seccomp import ALLOW, NOTIFY, SeccompFilter, SeccompRule, bits, fail, nonzero

_SIGNALLING = "kill tkill tgkill"
"""Each has its target as the first argument."""

_ALLOWED = (
    # Files. Landlock decides which.
    "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close dup dup2 dup3",
    "open openat creat stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2",
    "getdents getdents64 getcwd chdir fchdir readlink readlinkat umask ftruncate fsync fdatasync fadvise64",
    "mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat flock",
    "mknod mknodat",
    # Memory
    "brk munmap mremap mprotect madvise msync membarrier",
    # Pipes, socket pairs and waiting
    "pipe pipe2 eventfd2 sendto recvfrom recvmsg shutdown getsockname getpeername getsockopt",
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2",
    "futex sched_yield nanosleep clock_nanosleep pause restart_syscall",
    # Its own processes and signals
    "fork vfork execve exit exit_group wait4 waitid setsid setpgid set_tid_address set_robust_list rseq",
    "arch_prctl rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait",
    "sigaltstack alarm getitimer setitimer timer_create timer_settime timer_gettime timer_delete",
    _SIGNALLING,
    # Information
    "getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid",
    "getgroups getrlimit getrusage getpriority getcpu sched_getaffinity times uname sysinfo getrandom",
    "time gettimeofday clock_gettime clock_getres",
)

_ERRORS = {
    # Landlock does not control modes and times. These do nothing and succeed, or `shutil.copy` would fail.
    0: ("chmod fchmod fchmodat fchmodat2 utime utimes futimesat utimensat",),
    # Only so that the message says "not permitted".
    errno.EPERM: (
        "socket bind connect listen sendmsg setsockopt ptrace process_vm_readv process_vm_writev",
        "setpriority sched_setaffinity chown fchown lchown fchownat truncate memfd_create",
    ),
    # On this error, libraries fall back to another way.
    errno.EOPNOTSUPP: (
        "fallocate getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr",
        "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
    ),
}

_IOCTLS = (termios.TCGETS, termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.FIONCLEX)
# No owners, leases or notifications, which signal and stall other processes, and no larger pipes.
_FCNTLS = (
    *(fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL),
    *(fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW),
)
_PRCTLS = (1, 15, 16)
"""PR_SET_PDEATHSIG, PR_SET_NAME and PR_GET_NAME."""
_CLOSE_RANGE_UNSHARE = 2
_MAP_GROWSDOWN, _MAP_HUGETLB = 0x100, 0x40000
_CLONE_VM, _CLONE_FILES, _CLONE_VFORK, _CLONE_THREAD = 0x100, 0x400, 0x4000, 0x10000
_CLONE_PIDFD = 0x1000
_CLONE_ORDINARY = 0x017D4FFF
"""The flags of fork, vfork and pthread_create. Not namespaces, another parent, or escape from the tracer."""
_INT = 0xFFFFFFFF
# Before its third version, Landlock lets an open that is not for writing truncate.
_NO_TRUNCATING_OPEN = tuple(
    SeccompRule(fail(errno.EPERM), call, (bits(flags, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC),))
    for call, flags in (("open", 1), ("openat", 2))
    for mode in (os.O_RDONLY, os.O_ACCMODE)
)

# No inotify, which would show the names of files that Landlock hides.
_COMMAND_ALLOWED = (
    "bind connect listen accept accept4 setsockopt sendmsg sendmmsg recvmmsg",
    "sendfile splice tee copy_file_range fallocate readahead sync_file_range memfd_create close_range",
    "mmap mincore mlock munlock get_mempolicy pkey_alloc pkey_free pkey_mprotect",
    "eventfd signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime futex_waitv pidfd_open",
    "execveat setrlimit capget setuid setgid setreuid setregid setresuid setresgid",
    "sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min",
    metadata.CALLS,
)
_COMMAND_REFUSED = (
    "ptrace process_vm_readv process_vm_writev chown fchown lchown fchownat utime utimes futimesat"
)
_COMMAND_IOCTLS = (termios.TIOCGWINSZ, 0x8910, 0x8912, 0x8913, 0x8933)
"""The last four ask about network interfaces: SIOCGIFNAME, SIOCGIFCONF, SIOCGIFFLAGS and SIOCGIFINDEX."""
_COMMAND_FCNTLS = (36, 37, 38, 1031, 1032, 1033, 1034)
"""Locks of open files, the sizes of pipes, and seals."""


def main_filter() -> SeccompFilter:
    """What a `python` call may use. Load it last, since it forbids loading further filters."""
    rules = [
        *(SeccompRule(ALLOW, calls) for calls in _ALLOWED),
        *(SeccompRule(fail(error), calls) for error, lines in _ERRORS.items() for calls in lines),
        # A pair of datagram sockets could send to any address.
        SeccompRule(ALLOW, "socketpair", (bits(0, _INT, socket.AF_UNIX), bits(1, 0xF, socket.SOCK_STREAM))),
        SeccompRule(ALLOW, "mmap", (bits(3, _MAP_GROWSDOWN | _MAP_HUGETLB, 0),)),
        SeccompRule(ALLOW, "clone", (bits(0, _INT & ~_CLONE_ORDINARY, 0),)),
        SeccompRule(ALLOW, "close_range", (bits(2, _CLOSE_RANGE_UNSHARE, 0),)),
        SeccompRule(ALLOW, "prlimit64", (bits(0, _INT, 0),)),
        *(SeccompRule(ALLOW, "ioctl", (bits(1, _INT, it),)) for it in _IOCTLS),
        *(SeccompRule(ALLOW, "fcntl", (bits(1, _INT, it),)) for it in _FCNTLS),
        *(SeccompRule(ALLOW, "prctl", (bits(0, _INT, it),)) for it in _PRCTLS),
    ]
    return SeccompFilter(fail(errno.ENOSYS), rules)


def exceptions_filter() -> SeccompFilter:
    """Forbids some uses of what the main filter allows. A system call must pass both."""
    refuse, shared = fail(errno.EPERM), mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    rules = [
        *_NO_TRUNCATING_OPEN,
        # Shared anonymous pages live on when they are unmapped, where no process is charged for them.
        SeccompRule(refuse, "mmap", (bits(3, shared, shared),)),
        # The supervisor assumes that threads share their files, and a child of vfork its memory.
        SeccompRule(refuse, "clone", (bits(0, _CLONE_THREAD | _CLONE_FILES, _CLONE_THREAD),)),
        SeccompRule(refuse, "clone", (bits(0, _CLONE_VFORK | _CLONE_VM, _CLONE_VFORK),)),
        SeccompRule(refuse, "prlimit64", (bits(1, _INT, resource.RLIMIT_CORE), nonzero(2))),
    ]
    return SeccompFilter(ALLOW, rules)


def signal_filter() -> SeccompFilter:
    """Lets the supervisor check each signal's target, where Landlock is too old to do that."""
    return SeccompFilter(ALLOW, [SeccompRule(NOTIFY, _SIGNALLING)])


def command_filters(abi: int) -> list[SeccompFilter]:
    """An MCP command's filters for this Landlock version, in loading order. The first needs a listener."""
    notified = metadata.CALLS if abi >= landlock.SCOPES_FROM else f"{metadata.CALLS} {_SIGNALLING}"
    families = [socket.AF_INET, socket.AF_INET6]
    allowed = [*_ALLOWED, *_COMMAND_ALLOWED]
    if abi >= landlock.TRUNCATE_FROM:
        allowed.append("truncate")
    if abi >= landlock.SCOPES_FROM:
        allowed.append("pidfd_send_signal rt_sigqueueinfo rt_tgsigqueueinfo")
    if abi >= landlock.UNIX_SOCKETS_FROM:  # Otherwise it could reach an SSH agent or a container runtime.
        families.append(socket.AF_UNIX)
    unsupported = (calls.replace("fallocate", "") for calls in _ERRORS[errno.EOPNOTSUPP])
    rules = [
        *(SeccompRule(ALLOW, calls) for calls in allowed),
        SeccompRule(fail(errno.EPERM), _COMMAND_REFUSED),
        *(SeccompRule(fail(errno.EOPNOTSUPP), calls) for calls in unsupported),
        *(SeccompRule(ALLOW, "socket", (bits(0, _INT, family),)) for family in families),
        # The C library lists the machine's addresses this way.
        SeccompRule(ALLOW, "socket", (bits(0, _INT, socket.AF_NETLINK), bits(2, _INT, socket.NETLINK_ROUTE))),
        *(
            SeccompRule(ALLOW, "socketpair", (bits(0, _INT, socket.AF_UNIX), bits(1, 0xF, kind)))
            for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
        ),
        SeccompRule(ALLOW, "clone", (bits(0, _INT & ~(_CLONE_ORDINARY | _CLONE_PIDFD), 0),)),
        SeccompRule(ALLOW, "prlimit64 sched_setaffinity", (bits(0, _INT, 0),)),
        SeccompRule(ALLOW, "setpriority", (bits(0, _INT, os.PRIO_PROCESS), bits(1, _INT, 0))),
        *(SeccompRule(ALLOW, "ioctl", (bits(1, _INT, it),)) for it in (*_IOCTLS, *_COMMAND_IOCTLS)),
        *(SeccompRule(ALLOW, "fcntl", (bits(1, _INT, it),)) for it in (*_FCNTLS, *_COMMAND_FCNTLS)),
        *(SeccompRule(ALLOW, "prctl", (bits(0, _INT, it),)) for it in _PRCTLS),
    ]
    return [
        SeccompFilter(ALLOW, [SeccompRule(NOTIFY, notified), *_NO_TRUNCATING_OPEN]),
        SeccompFilter(fail(errno.ENOSYS), rules),
    ]
