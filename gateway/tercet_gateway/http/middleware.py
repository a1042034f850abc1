"""What every request for work passes: it is named, authenticated and admitted, and at its end recorded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from tercet_core.runtime.tracing import Fields, new_request_id, tracing_request
from tercet_gateway.http.common.auth import authenticate
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.tenants.context import RequestContext, open_context

CONTEXT = web.RequestKey("context", RequestContext)
_REQUEST_ID = web.RequestKey("request_id", str)
_CLIENT_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)


@contextmanager
def visiting(request: web.Request, gateway: Gateway) -> Iterator[None]:
    """A client's own `X-Request-Id` is only noted: two requests may share one."""
    request_id = request[_REQUEST_ID] = new_request_id()
    tenant = authenticate(request, gateway.keys, gateway.settings.tenant_header)
    fields: Fields = {"tenant": tenant, "path": request.path}
    if _CLIENT_ID.fullmatch(given := request.headers.get("X-Request-Id", "")):
        fields["client_request_id"] = given
    with (
        tracing_request(
            f"POST {request.path}", request_id, request.headers.get("traceparent", ""), fields
        ) as trace,
        open_context(tenant, trace, fields, gateway.admission, gateway.metrics.tenants) as context,
    ):
        request[CONTEXT] = context
        yield


def request_fields(request: web.Request) -> Fields:
    return {"request_id": request[_REQUEST_ID]} if _REQUEST_ID in request else {}


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """OpenAI's clients read the one header, and Anthropic's the other."""
    if request_id := request.get(_REQUEST_ID):
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = request_id
