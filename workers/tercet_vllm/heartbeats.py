"""The connections between a replica's launchers: how they find each other, and notice that one is gone.

Each follower connects to the leader and names its replica and rank. From then on both send one line, their
state, at every beat. The leader listens only until all have come, so nothing can join a running replica.
"""

import socket
import sys
import threading
from contextlib import suppress

BEAT_SECONDS = 0.2
READY = "ready"
_SILENT_BEATS = 16
"""Beats are counted instead of seconds, so that a launcher that was itself paused blames nobody."""
_SILENT_BEATS_UNTIL_READY = 150
"""Until a replica is ready no request waits for it, and loading weights can stall a node."""
_WAITING = "waiting"
_MAX_BYTES = 4096


class Link:
    """One end of a connection between a follower's launcher and the leader's. It never blocks."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer = peer
        """The other end's IP address."""
        self._connection, self._partial, self._last, self._silent = connection, b"", _WAITING, 0
        self._limit = _SILENT_BEATS_UNTIL_READY

    def exchange(self, message: str) -> str | None:
        """Call it at every beat. Returns the other end's latest message, or None once that end is lost."""
        self._silent += 1
        try:
            data = self._connection.recv(_MAX_BYTES)
        except BlockingIOError:
            pass
        except OSError:
            return None
        else:
            if not data:
                return None
            *lines, self._partial = (self._partial + data)[-_MAX_BYTES:].split(b"\n")
            if lines:
                self._last, self._silent = lines[-1].decode(errors="replace"), 0
        with suppress(OSError):  # A broken connection shows at the next beat.
            self._connection.send(f"{message}\n".encode())
        if READY in (message, self._last):
            self._limit = _SILENT_BEATS
        return self._last if self._silent <= self._limit else None

    def close(self) -> None:
        self._connection.close()


def wait_for_followers(
    address: tuple[str, int], replica: str, nodes: int, stop: threading.Event
) -> dict[int, Link] | None:
    """Each follower's link by its rank, once all are there at the same time. None after `stop`."""
    ranks = {_greeting(replica, rank): rank for rank in range(1, nodes)}
    links: list[Link] = []
    announced: list[int] = []
    with socket.create_server(address, family=family_of(address[0]), backlog=nodes) as listener:
        listener.setblocking(False)
        while not stop.wait(BEAT_SECONDS):
            with suppress(OSError):
                while len(links) < 2 * nodes:
                    connection, peer = listener.accept()
                    links.append(Link(connection, peer[0]))
            heard = {link: link.exchange(_WAITING) for link in links}
            # A stale DNS answer can bring another replica's follower here.
            links = [link for link, message in heard.items() if message == _WAITING or message in ranks]
            followers = {ranks[message]: link for link, message in heard.items() if message in ranks}
            missing = [rank for rank in ranks.values() if rank not in followers]
            for link in heard.keys() - (links if missing else followers.values()):
                link.close()
            if not missing:
                return followers
            if missing != announced:
                announced = missing
                _log(f"waiting for pod {', '.join(map(str, missing))} of this replica")
    return None


def connect_to_leader(address: tuple[str, int], rank: int, stop: threading.Event) -> Link | None:
    """The link to the leader, once that has all its followers. None after `stop`."""
    _log(f"waiting for the leader of this replica, {address[0]}")
    link, heard = None, None
    while not stop.wait(BEAT_SECONDS):
        if link is None:
            with suppress(OSError):
                connection = socket.create_connection(address, timeout=1)
                link = Link(connection, connection.getpeername()[0])
        if link and (heard := link.exchange(_greeting(address[0], rank))) is None:
            link.close()
            link = None
        elif link and heard != _WAITING:
            return link
    return None


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _greeting(replica: str, rank: int) -> str:
    return f"{replica} {rank}"


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
