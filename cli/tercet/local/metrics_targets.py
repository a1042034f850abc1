"""Tells Prometheus where the processes' metrics are, since their ports differ from run to run.

The same list serves `http_sd_configs` and `file_sd_configs`.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

from tercet.local.ports import port_error
from tercet.local.processes import LOOPBACK, ProcessPlan
from tercet_core.errors import TercetError
from tercet_core.runtime.loopback import is_local_request

DEFAULT_PORT = 9190
PATH = "/targets"
FILE = "metrics-targets.json"
NAMESPACE = "local"
"""Dashboards and alerts tell pools apart by namespace and name."""


def list_targets(plan: ProcessPlan) -> str:
    """The list as JSON. Tercet's processes label their own series with pool and role; others get labels."""
    groups = [
        {
            "targets": [f"{LOOPBACK}:{process.settings.metrics_port}"],
            "labels": {"namespace": NAMESPACE, "instance": f"{process.settings.pool}-{process.name}"}
            | ({"pool": process.settings.pool, "role": process.role} if process.program else {}),
        }
        for process in plan.processes
    ]
    return json.dumps(groups, indent=2) + "\n"


class TargetServer(ThreadingTCPServer):
    """Serves the list of targets to Prometheus's HTTP service discovery."""

    allow_reuse_address = True
    daemon_threads = True
    targets = "[]\n"

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.server_address[1]}{PATH}"


class _TargetsHandler(BaseHTTPRequestHandler):
    """Answers one request to a `TargetServer`."""

    server: TargetServer
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if not is_local_request(self.headers["Host"], self.headers["Origin"]):
            self.send_error(HTTPStatus.FORBIDDEN, "Host and Origin must be localhost")
            return
        if self.path.partition("?")[0] != PATH:
            self.send_error(HTTPStatus.NOT_FOUND, f"try {PATH}")
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(self.server.targets.encode())

    def log_message(self, *_: object) -> None:
        """Logs nothing, because Prometheus asks every few seconds."""


@contextmanager
def serve_discovery(port: int | None) -> Iterator[TargetServer]:
    """With no port given, uses the default, or any port if that is taken, so that a second pool starts."""
    with bind_discovery(port) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def bind_discovery(port: int | None) -> TargetServer:
    try:
        return TargetServer((LOOPBACK, DEFAULT_PORT if port is None else port), _TargetsHandler)
    except OSError as error:
        if port is None:
            return bind_discovery(0)
        raise port_error(port, error, "--discovery-port") from None


@contextmanager
def targets_file(targets: str, folder: Path) -> Iterator[None]:
    path = folder / FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(targets)
    except OSError as error:
        raise TercetError(f"cannot write {path}: {error.strerror}; choose another --state-dir") from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
