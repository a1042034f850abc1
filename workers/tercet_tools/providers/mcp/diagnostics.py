"""Explains why a connection to an MCP server failed, with the details that the SDK's errors leave out."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from tercet_tools.sandbox.command.spec import NOT_STARTED

http_errors: ContextVar[list[int]] = ContextVar("http_errors")
"""Set by a caller of the SDK. The transport appends the status of each of its requests that fails in HTTP."""


@dataclass
class ConnectionDiagnostics:
    """What the transport has observed on one connection."""

    on_exit: Callable[[], None]
    """Called when a command's standard error closes, which usually means that it has exited."""
    last_output: str = ""
    """The last HTTP error, or the most informative recent line of a command's standard error."""
    start_error: str = ""
    """Why the supervisor could not start the command."""
    has_session: bool = False
    called: bool = False
    """A tool has been called, so the command's output may now hold a tenant's data."""

    def record_stderr(self, line: str) -> None:
        if self.called:
            self.last_output = ""
        elif line.startswith(NOT_STARTED):
            self.start_error = line.removeprefix(NOT_STARTED)
        elif "error" in line.lower() or "error" not in self.last_output.lower():
            # Keep a line that names an error: Node ends a stack trace with its version.
            hint = "it may need a grant in paths; " if "permission denied" in line.lower() else ""
            self.last_output = f"{hint}it last wrote: {line}"


def root_cause(error: BaseException) -> str:
    """The most specific message in a chain of exceptions."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it does not answer"
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner)
    for link in reversed(chain):
        if isinstance(link, OSError) and link.errno:
            # asyncio replaces the system's message with the address.
            plain = isinstance(link, ConnectionError) or link.filename
            message = os.strerror(link.errno) if plain else link.strerror
            return f"{link.filename}: {message}" if link.filename else str(message)
    return str(error.__cause__ or "") or str(error) or type(error).__name__
