"""Reserves ports for a pool's processes, and explains why a port is unavailable."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tercet.local.processes import LOOPBACK
from tercet_core.errors import TercetError
from tercet_core.runtime.sockets import listening_socket


@contextmanager
def reserve_port(port: int, host: str = LOOPBACK) -> Iterator[int]:
    """Binds a port, or with 0 any free one, so that nothing else takes it meanwhile."""
    try:
        holder = listening_socket(host, port) if ":" in host else socket.create_server((host, port))
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise TercetError(f"{host} is not an address of this machine; choose another --host") from None
        raise port_error(port, error, "--port") from None
    with holder:
        yield holder.getsockname()[1]


def port_error(port: int, error: OSError, option: str) -> TercetError:
    reason = os.strerror(error.errno) if error.errno else error
    fault = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({reason})"
    return TercetError(f"port {port} {fault}; choose another with {option}")


def free_ports(held: ExitStack) -> Iterator[int]:
    """Yields distinct free ports, which the system gives to no other socket until `held` is closed.

    A server that sets SO_REUSEADDR can listen on one meanwhile, on loopback. So a port stays safe for the
    minutes that vLLM takes to start, and while a process is restarted. Each port follows the last one if
    that is free, because vLLM needs runs of ports.
    """
    wanted = 0
    while True:
        holder = held.enter_context(socket.socket())
        try:  # It never listens. On macOS, only a wildcard can share a port with loopback.
            holder.bind(("", wanted))
        except (OSError, OverflowError):
            holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield (port := holder.getsockname()[1])
        wanted = port + 1
