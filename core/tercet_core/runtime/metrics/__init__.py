"""Metric definitions, a module per role, and the port that serves them.

Each role has a class whose attributes are its metrics, in a registry of its own. Label values come from the
pool's settings or from fixed sets, so that clients cannot create series. Tenants are limited in number.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)
from prometheus_client.registry import Collector

from tercet_core.errors import TercetError
from tercet_core.runtime.loopback import is_local_request, is_loopback

TOKEN_BUCKETS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075),
    *(0.01, 0.015, 0.02, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
"""OpenTelemetry's bounds for time per token, with more below 25 ms, where fast decoders are."""

WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60)
"""OpenTelemetry's bounds for time to first token, and two more for long prompts."""

Pages = dict[str, Callable[[], str | None]]
"""JSON to serve beside the metrics, by path. None stands for 503."""


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def task_gauge(registry: CollectorRegistry) -> Gauge:
    text = "Tasks on the event loop. With no requests, it comes back to what it was."
    return Gauge("tercet_tasks", text, registry=registry)


def count_tasks(gauge: Gauge) -> None:
    """Those of the running loop."""
    loop = asyncio.get_running_loop()
    gauge.set_function(lambda: len(asyncio.all_tasks(loop)))


@dataclass(frozen=True, eq=False)
class _Labelled(Collector):
    registry: CollectorRegistry
    labels: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            family.samples = [each._replace(labels={**self.labels, **each.labels}) for each in family.samples]
            yield family


@contextmanager
def serving_metrics(
    registry: CollectorRegistry, host: str, port: int, pages: Pages | None = None, **labels: str
) -> Iterator[None]:
    """Serve `/metrics` from a thread, so that a busy event loop can still be observed.

    Each series gets those of the `labels` that it lacks, so that queries work however a process is scraped.
    """
    served = CollectorRegistry(auto_describe=True)
    served.register(_Labelled(registry, labels))
    try:
        server, _ = start_http_server(port, host, served)
    except OSError as error:
        raise TercetError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    app = _with_pages(cast(WSGIApplication, server.get_app()), {} if pages is None else pages)
    server.set_app(_local_only(app) if is_loopback(host) else app)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _with_pages(metrics: WSGIApplication, pages: Pages) -> WSGIApplication:
    def app(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        page = pages.get(request["PATH_INFO"])
        if page is None:
            return metrics(request, start)
        body = page()
        start("200 OK" if body else "503 Service Unavailable", [("Content-Type", "application/json")])
        return [(body or "{}").encode()]

    return app


def _local_only(inner: WSGIApplication) -> WSGIApplication:
    def app(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if is_local_request(request.get("HTTP_HOST"), request.get("HTTP_ORIGIN")):
            return inner(request, start)
        start("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"Host and Origin must be localhost\n"]

    return app
