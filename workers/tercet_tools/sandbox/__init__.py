"""Runs untrusted Python with no privileges of its own: no root, namespaces or cgroups.

    worker (client.py) -> launcher (launcher.py) -> a warden per call (warden.py) -> the code (program.py)

The kernel enforces what the code may do (confinement.py). The warden enforces how much (tasks.py, usage.py).

An MCP command is confined by the same means, with other rules (command_confinement.py):

    worker -> a supervisor per command (command.py) -> the command

Filters are compiled by libseccomp, which container runtimes also use. It and Landlock's three system calls
are reached with `ctypes`, because their Python bindings are too young, partial or unkept to be a security
boundary.
"""

from typing import TYPE_CHECKING

from tercet_tools.sandbox.types import SandboxError, SandboxLimits, SandboxResult

if TYPE_CHECKING:
    from tercet_tools.sandbox.python.client import Sandbox
else:

    def __getattr__(name: str) -> object:
        """The launcher imports this package too, and asyncio would make each of its forks slower."""
        if name != "Sandbox":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tercet_tools.sandbox.python.client import Sandbox

        return Sandbox


__all__ = ["Sandbox", "SandboxError", "SandboxLimits", "SandboxResult"]
