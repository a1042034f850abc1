"""The folder in which a pool keeps cold KV, packed weights and MCP commands' files between runs."""

import errno
import os
import tempfile
from pathlib import Path

from tercet.local.processes import cold_dir, commands_dir, packed_dir
from tercet_core.engines.group import worker_groups
from tercet_core.errors import TercetError
from tercet_core.resources.pool import InferencePool


def prepare_state_dir(pool: InferencePool, given: Path | None) -> Path:
    """Makes the folders that will be used, so that a bad one is refused before any download.

    Unless one is given, nothing is made for a pool that keeps nothing on disk.
    """
    state_dir = given.absolute() if given else _default_dir(pool)
    folders = [state_dir] if given else []
    for group in worker_groups(pool.spec):
        if group.enabled and group.spec.kv_cache.cold:
            folders.append(cold_dir(state_dir, group.name))
        if group.enabled and group.spec.weight_memory is not None:
            folders.append(packed_dir(state_dir))
    if pool.spec.tools and any(server.command for server in pool.spec.tools.mcp_servers):
        folders.append(commands_dir(state_dir))
    if folders and not state_dir.is_absolute():
        raise TercetError("there is no home folder to keep the pool's state in; choose one with --state-dir")
    for folder in folders:
        _make_writable(folder)
    return state_dir


def _default_dir(pool: InferencePool) -> Path:
    """A relative path if the user has no home. The XDG specification ignores a relative XDG_STATE_HOME."""
    root = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not root.is_absolute():
        root = Path(os.path.expanduser("~/.local/state"))  # noqa: PTH111 - never raises
    return root / "tercet" / pool.metadata.name


def _make_writable(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # A full disk only loses cached pages, for now.
            return
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise TercetError(f"cannot write to {folder}: {cause}; choose another --state-dir") from None
