"""Opens listening sockets. As in gRPC, either wildcard address means every address that the kernel has.

So a pod's settings are the same on an IPv4, IPv6 or dual-stack cluster, and on a node with IPv6 turned off.
"""

import os
import socket

WILDCARDS = ("0.0.0.0", "::")
_BACKLOG = 2048


def listening_socket(host: str, port: int) -> socket.socket:
    """Port 0 picks a free one. Raises OSError."""
    if host in WILDCARDS:
        if socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def reason_of(error: OSError) -> str | None:
    """Why a socket could not be opened, without the address that Python adds."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
