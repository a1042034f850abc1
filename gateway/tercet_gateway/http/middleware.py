"""What a request passes before its handler, outermost first: errors, connection checks and admission."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tercet_core.runtime.loopback import is_loopback
from tercet_core.runtime.tracing import Fields, new_request_id, tracing_request
from tercet_gateway.http.common.auth import authenticate, require_local
from tercet_gateway.http.common.errors import error_response, record_error
from tercet_gateway.http.common.state import CONTEXT, GATEWAY, REQUEST_ID, TENANT
from tercet_gateway.http.connections import ClientTimeouts, ConnectionDrainer
from tercet_gateway.http.routes import PROBE_ROUTES
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.tenants.context import open_context
from tercet_gateway.types.errors import shutting_down

_PROBE_PATHS = {route.path for route in PROBE_ROUTES}
_CLIENT_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turns any failure into the error object of the client's API."""
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=499)  # The client has left, and nothing is sent.
    except Exception as failure:
        error = record_error(request, failure)
        if request.writer.output_size:
            raise  # A reply has begun, so only a broken connection can mark it as unfinished.
        return error_response(request, error, failure)


def connection_checker(gateway: Gateway, drainer: ConnectionDrainer, timeouts: ClientTimeouts) -> Middleware:
    """The middleware that refuses web pages on a local gateway without keys, and new clients in a drain."""
    local = is_loopback(gateway.settings.host)

    @web.middleware
    async def check_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
        timeouts.on_request(request)
        if local and gateway.keys is None:
            require_local(request)
        if not drainer.admits(request) and request.path not in _PROBE_PATHS:
            raise shutting_down()
        with drainer.serving(request):
            return await handler(request)

    return check_connection


@web.middleware
async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Authenticates the caller. A POST also gets an id, a trace and a `RequestContext`."""
    if request.match_info.http_exception or request.path in _PROBE_PATHS:
        return await handler(request)
    gateway, is_post = request.app[GATEWAY], request.method == "POST"
    if is_post:
        request[REQUEST_ID] = new_request_id()  # First, so that a 401 has one too.
    tenant = request[TENANT] = authenticate(request, gateway.keys, gateway.settings.tenant_header)
    if not is_post:
        return await handler(request)
    fields: Fields = {"tenant": tenant, "path": request.path}
    if _CLIENT_ID.fullmatch(client_id := request.headers.get("X-Request-Id", "")):
        fields["client_request_id"] = client_id  # It is only logged, since two requests may share one.
    parent = request.headers.get("traceparent", "")
    with (
        tracing_request(f"POST {request.path}", request[REQUEST_ID], parent, fields) as trace,
        open_context(tenant, trace, fields, gateway.admission, gateway.metrics.tenants) as context,
    ):
        request[CONTEXT] = context
        return await handler(request)


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """OpenAI's clients read `X-Request-Id`, and Anthropic's read `Request-Id`."""
    if request_id := request.get(REQUEST_ID):
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = request_id
