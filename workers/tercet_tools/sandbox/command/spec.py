"""What the worker tells the supervisor of an MCP command."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ENV_PREFIX = "TERCET_COMMAND_"
"""Prefixes each of the command's environment variables, so that none of them affects the supervisor."""
NOT_STARTED = "tercet: "
"""Begins the line of standard error in which the supervisor says why the command did not start."""

_BOOT = """\
import sys
sys.path.insert(0, sys.argv[1])
from tercet_tools.sandbox.command.supervisor import main
main(sys.argv[2])
"""


class CommandSpec(NamedTuple):
    """One command and what it may reach. It holds no secret, since it travels as an argument."""

    arguments: Sequence[str]
    folder: str
    """The command's private folder, which is also its working directory."""
    grants: Mapping[str, bool]
    """The paths that the manifest grants, and whether each is writable."""
    protected: Sequence[str]
    """Files and folders of the pool that the command must not reach."""
    scratch: str
    """The parent of the `python` calls' folders, which may hold other things too."""
    confinement: str
    """`required`, `preferred` or `none`."""
    worker_pid: int

    def supervisor_command(self) -> list[str]:
        """The supervisor's command line. Start it as the leader of a new session."""
        import_root = str(Path(__file__).parents[3])  # An isolated Python may not find this package.
        return [sys.executable, "-I", "-c", _BOOT, import_root, json.dumps(self._asdict())]
