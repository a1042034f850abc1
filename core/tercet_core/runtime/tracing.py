"""Traces one request across processes: its id for the logs, and its spans for OpenTelemetry.

Spans are sent, and the SDK imported, only if the environment names a collector. A span is recorded after it
has ended, from timestamps that the caller takes anyway. Neither spans nor logs hold a client's text.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from tercet_core.errors import TercetError

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

Fields = dict[str, str | int | float]

_tracer: "Tracer | None" = None
_ID_CHARACTERS = 64


class RequestTrace(NamedTuple):
    """The id and the parent span under which a request's work is logged and traced."""

    request_id: str = ""
    parent: str = ""
    """The request's own span, as a W3C `traceparent`. Empty: it is not being traced."""

    def span(self, name: str, began: float, **fields: str | int | float) -> None:
        """Records a span that ends now. `began` is from `time.monotonic`."""
        if _tracer and self.parent:
            start = time.time_ns() - round((time.monotonic() - began) * 1e9)
            span = _tracer.start_span(name, _context(self.parent), start_time=start)
            _end(span, {"request_id": self.request_id, **fields})

    def record(self, log: logging.Logger, name: str, began: float, **fields: str | int | float) -> None:
        """Records a span and logs a line, unless the work belongs to no request."""
        if self.request_id:
            self.span(name, began, **fields)
            self.log(log, name, began, **fields)

    def log(self, log: logging.Logger, name: str, began: float, **fields: str | int | float) -> None:
        milliseconds = round((time.monotonic() - began) * 1000, 1)
        entry = {"request_id": self.request_id[:_ID_CHARACTERS], **fields, "duration_ms": milliseconds}
        log.info(name, extra={"fields": entry})


current_trace: ContextVar[RequestTrace] = ContextVar("trace", default=RequestTrace())  # noqa: B039
"""The trace of the request that the current task serves. Its id is added to whatever the task logs."""


def new_request_id() -> str:
    return secrets.token_hex(12)


def reply_id(prefix: str) -> str:
    """A reply's id. It contains the request id, so that a stored reply can be found in the logs."""
    return prefix + (current_trace.get().request_id or new_request_id())


@contextmanager
def tracing_request(name: str, request_id: str, parent: str, fields: Fields) -> Iterator[RequestTrace]:
    """Opens a request's root span under the client's `traceparent`, if any. `fields` are read at the end."""
    span = None
    if _tracer:
        from opentelemetry.trace import SpanKind

        span = _tracer.start_span(name, _context(parent), SpanKind.SERVER)
    trace = RequestTrace(request_id, _traceparent(span) if span and span.is_recording() else "")
    previous = current_trace.set(trace)
    try:
        yield trace
    finally:
        current_trace.reset(previous)
        if span:
            _end(span, {"request_id": request_id, **fields})


def configure_tracing(role: str) -> None:
    """Reads OpenTelemetry's variables. The provider is not the global one, so libraries add no spans."""
    global _tracer
    if not _setting("ENDPOINT"):
        return
    if (protocol := _setting("PROTOCOL")) not in ("", "http/protobuf"):
        raise TercetError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; Tercet sends only http/protobuf")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    service = os.environ.get("OTEL_SERVICE_NAME") or f"tercet-{role}"
    provider = TracerProvider(resource=Resource.create({"service.name": service, "tercet.role": role}))
    # A collector that is down must not hold up a pod that is stopping.
    exporter = OTLPSpanExporter(timeout=None if _setting("TIMEOUT") else 2)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("tercet")


def _setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general


def _context(traceparent: str) -> "Context":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})


def _traceparent(span: "Span") -> str:
    ids = span.get_span_context()
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"


def _end(span: "Span", fields: Fields) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attributes({f"tercet.{name}": value for name, value in fields.items()})
    if fields.get("outcome", "ok") not in ("ok", "cancelled"):
        span.set_status(StatusCode.ERROR)
    span.end()
