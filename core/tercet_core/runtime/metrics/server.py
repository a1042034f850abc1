"""The metrics port: Prometheus's `/metrics`, and the JSON reports that the operator polls."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from tercet_core.errors import TercetError
from tercet_core.runtime.loopback import is_local_request, is_loopback
from tercet_core.runtime.sockets import listening_socket, reason_of

Pages = dict[str, Callable[[], str | None]]
"""JSON to serve beside the metrics, by path. A page that returns None answers 503."""


@dataclass(frozen=True, eq=False)
class _DefaultLabels(Collector):
    """A collector that adds labels to each series of a registry, unless the series sets them itself."""

    registry: CollectorRegistry
    labels: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            family.samples = [each._replace(labels={**self.labels, **each.labels}) for each in family.samples]
            yield family


class _Server(ThreadingWSGIServer):
    """The library's server, which by itself would listen on one address family."""

    def __init__(self, host: str, port: int) -> None:
        super().__init__((host, port), _QuietHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening_socket(host, port)
        self.server_name, self.server_port = host, port
        self.setup_environ()


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def serving_metrics(
    registry: CollectorRegistry, host: str, port: int, pages: Pages | None = None, **labels: str
) -> Iterator[None]:
    """Serves `/metrics` from a thread, so that a busy event loop can still be observed.

    Every series gets the `labels`, so that queries do not depend on the labels that a scraper adds.
    """
    served = CollectorRegistry(auto_describe=True)
    served.register(_DefaultLabels(registry, labels))
    try:
        server = _Server(host, port)
    except OSError as error:
        raise TercetError(f"cannot serve metrics on {host}:{port}: {reason_of(error)}") from None
    metrics = cast(WSGIApplication, make_wsgi_app(served))

    def app(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if is_loopback(host) and not is_local_request(request.get("HTTP_HOST"), request.get("HTTP_ORIGIN")):
            start("403 Forbidden", [("Content-Type", "text/plain")])
            return [b"Host and Origin must be localhost\n"]
        if not (page := (pages or {}).get(request["PATH_INFO"])):
            return metrics(request, start)
        body = page()
        start("200 OK" if body else "503 Service Unavailable", [("Content-Type", "application/json")])
        return [(body or "{}").encode()]

    server.set_app(app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
