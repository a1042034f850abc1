"""Gives every pod of a replica the same health check, so that one pod template serves them all.

A follower's vLLM has no HTTP server. Its launcher answers in its place, and is healthy once the leader is.
"""

import http.client
import socketserver
import threading
import time
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from tercet_vllm.heartbeats import family_of

_POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 5
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "localhost"}


def watch(host: str, port: int) -> threading.Event:
    """An event that is set once the vLLM server that listens there has been healthy."""
    ready = threading.Event()

    def poll() -> None:
        while not ready.is_set():
            time.sleep(_POLL_SECONDS)
            server = http.client.HTTPConnection(_LOOPBACK.get(host, host), port, timeout=_TIMEOUT_SECONDS)
            with suppress(OSError, http.client.HTTPException), closing(server):
                server.request("GET", "/health")
                if server.getresponse().status == HTTPStatus.OK:
                    ready.set()

    threading.Thread(target=poll, daemon=True).start()
    return ready


def serve(host: str, port: int) -> threading.Event:
    """Serves an empty `/metrics`, and a `/health` that succeeds once the event that it returns is set."""
    ready = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        timeout = _TIMEOUT_SECONDS

        def do_GET(self) -> None:
            health = HTTPStatus.OK if ready.is_set() else HTTPStatus.SERVICE_UNAVAILABLE
            statuses = {"/health": health, "/metrics": HTTPStatus.OK}
            self.send_response_only(statuses.get(self.path, HTTPStatus.NOT_FOUND))
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", "0")
            self.end_headers()

    class Server(socketserver.ThreadingTCPServer):
        address_family, allow_reuse_address, daemon_threads = family_of(host), True, True

    threading.Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()
    return ready
