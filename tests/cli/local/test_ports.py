import errno
import socket
from contextlib import ExitStack
from itertools import islice

import pytest

from tercet.local.ports import free_ports


def test_a_reserved_port_is_kept_from_others_before_and_after_its_server_runs():
    with ExitStack() as held:
        ports = set(islice(free_ports(held), 50))
        assert len(ports) == 50
        for port in ports:
            with socket.create_server(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)):
                pass
            with socket.socket() as other, pytest.raises(OSError) as refused:
                other.bind(("127.0.0.1", port))
            assert refused.value.errno == errno.EADDRINUSE
        for _ in range(3000):
            with socket.create_server(("127.0.0.1", 0)) as other:
                assert other.getsockname()[1] not in ports
