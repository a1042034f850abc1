"""What the kernel enforces on an MCP command: the paths that it may use, and its system calls.

Unlike a `python` call, a command has the network, lives long, and may install and run programs in its folder.
"""

import os
import resource
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tercet_tools.sandbox import runtime
from tercet_tools.sandbox.command import installation
from tercet_tools.sandbox.command.spec import CommandSpec
from tercet_tools.sandbox.linux import landlock, libc, metadata, seccomp, syscalls
from tercet_tools.sandbox.linux.tasks import signal_error
from tercet_tools.sandbox.types import ConfinementUnavailableError, SandboxError

NEWEST_ABI = landlock.UNIX_SOCKETS_FROM

_READ_FILE = landlock.READ_FILE | landlock.EXECUTE
_WRITE_FILE = _READ_FILE | landlock.WRITE_FILE | landlock.TRUNCATE | landlock.RESOLVE_UNIX
_READ_FOLDER = _READ_FILE | landlock.READ_DIR
_WRITE_FOLDER = _WRITE_FILE | landlock.CHANGE_FOLDER | landlock.MAKE_SOCK


class CommandConfinement:
    """The rules for one command. The supervisor prepares them, and the command's process enters them."""

    def __init__(self, spec: CommandSpec, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        """Raises `ConfinementUnavailableError`, or `SandboxError` if a grant is refused."""
        try:
            self._abi = min(landlock.checked_abi(), NEWEST_ABI)
            self._filters = syscalls.command_filters(self._abi)
        except SandboxError as error:
            raise ConfinementUnavailableError(str(error)) from None
        protected = [Path(path).resolve() for path in spec.protected]
        scratch = Path(spec.scratch).resolve()
        self._writable = [Path(spec.folder).resolve()]
        self._paths = {spec.folder: _WRITE_FOLDER, os.devnull: _WRITE_FILE}
        for name, writable in spec.grants.items():
            # By descriptor, so that a link that changes after the check does not change the grant.
            held = Path(f"/proc/self/fd/{os.open(name, os.O_PATH)}")
            _check_grant(name, path := held.readlink(), protected, scratch, writable=writable)
            self._paths[str(held)] = _rights(held, writable=writable)
            if writable:
                self._writable.append(path)
        files = installation.ProgramFiles(arguments, env, self._writable, scratch)
        for path in files.readable:
            for part in _without(path, protected):
                self._allow(part, _rights(part, writable=False))
        # The right to list extends to subfolders, whose names would reveal other tenants.
        folders = [it for it in protected if not it.is_file()]
        for path in files.listable:
            if not any(_overlap(path, it) for it in folders):
                self._allow(path, landlock.READ_DIR)

    def enter(self) -> int:
        """Confines this process. Returns the seccomp listener for `handle_notification`."""
        os.setsid()
        # Unlike 0, a limit of 1 also keeps a dump from the host's crash handler. But 0 cannot be raised.
        if resource.getrlimit(resource.RLIMIT_CORE)[1] != 0:
            resource.setrlimit(resource.RLIMIT_CORE, (1, 1))
        libc.prefer_for_oom_kill()
        landlock.restrict(self._paths | {"/proc/self": _READ_FOLDER}, self._abi, network=True)
        notifying, *others = self._filters
        listener = notifying.load_with_listener()
        for it in others:
            it.load()
        return listener

    def handle_notification(self, listener: int) -> None:
        """Decides one system call that Landlock cannot judge."""
        notification = seccomp.receive(listener)
        if notification.name(metadata.CALLS):
            seccomp.reply(listener, notification, metadata.change(notification, self._writable), done=True)
        else:
            seccomp.reply(listener, notification, signal_error(notification.int_argument(0)))

    def _allow(self, path: Path, rights: int) -> None:
        self._paths[str(path)] = self._paths.get(str(path), 0) | rights


def _check_grant(name: str, path: Path, protected: Sequence[Path], scratch: Path, *, writable: bool) -> None:
    exposed = [it for it in (*protected, Path("/proc")) if _overlap(path, it)]
    if scratch.is_relative_to(path):
        exposed.append(scratch)
    if exposed:
        raise SandboxError(
            f"the path {name} is refused: through {exposed[0]} it would expose the pool's credentials "
            "or other tenants' data; grant a narrower one"
        )
    own_code = (*runtime.readable(), Path(__file__).resolve().parents[3])  # The supervisors' import root.
    if writable and (code := next((it for it in own_code if _overlap(path, it)), None)):
        raise SandboxError(f"the path {name} cannot be writable: the worker runs code from {code}")


def _rights(path: Path, *, writable: bool) -> int:
    if path.is_dir():
        return _WRITE_FOLDER if writable else _READ_FOLDER
    return _WRITE_FILE if writable else _READ_FILE


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _without(path: Path, protected: Sequence[Path]) -> Iterator[Path]:
    """The largest parts of `path` that hold nothing protected."""
    if not any(_overlap(path, it) for it in protected):
        yield path
    elif not any(path.is_relative_to(it) for it in protected):
        for child in path.iterdir():
            if not child.is_symlink():
                yield from _without(child, protected)
