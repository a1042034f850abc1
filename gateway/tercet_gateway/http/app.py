"""The web application: its routes, the probes, and the rule that every failure is an error object."""

import logging
from contextlib import nullcontext

from aiohttp import web
from aiohttp.typedefs import Handler

from tercet_core.loopback import is_loopback
from tercet_gateway.errors import RequestError, internal, quoted, shutting_down
from tercet_gateway.gateway import Gateway
from tercet_gateway.http.door import name_reply, request_fields, visiting
from tercet_gateway.http.mcp_relay import McpRelay
from tercet_gateway.http.messages.api import MessagesApi
from tercet_gateway.http.messages.errors import error_envelope, speaks_anthropic
from tercet_gateway.http.openai_api import OpenAiApi
from tercet_gateway.http.openai_replies import error_object
from tercet_gateway.http.origin import require_local
from tercet_gateway.http.responses.api import ResponsesApi
from tercet_gateway.http.stragglers import Stragglers
from tercet_gateway.http.traffic import Traffic

log = logging.getLogger(__name__)

_PROBES = ("/healthz", "/readyz", "/health")


def make_app(gateway: Gateway, traffic: Traffic, stragglers: Stragglers) -> web.Application:
    local = is_loopback(gateway.settings.host)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        stragglers.heard(request)
        try:
            if local and gateway.keys is None:
                require_local(request)
            if not traffic.admits(request) and request.path not in _PROBES:
                raise shutting_down()
            is_work = request.method == "POST" and not request.match_info.http_exception
            with traffic.serving(request), visiting(request, gateway) if is_work else nullcontext():
                return await handler(request)
        except ConnectionError:
            return web.Response(status=499)  # The client has left, and nothing is sent.
        except Exception as failure:
            error = _as_request_error(request, failure)
            gateway.metrics.errors.labels(error.code).inc()
            if request.writer.output_size:
                raise  # A reply has begun. Only a broken connection can still mark it as unfinished.
            return _error_response(request, error, failure)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        reason = gateway.unready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), *OpenAiApi(gateway).routes()])
    app.add_routes([*ResponsesApi(gateway).routes(), *MessagesApi(gateway).routes()])
    McpRelay(gateway).add_to(app)
    app.router.add_get("/health", ready)  # Where load generators that were written for vLLM look.
    app.on_response_prepare.extend([traffic.mark_last, name_reply])
    return app


def _as_request_error(request: web.Request, failure: Exception) -> RequestError:
    match failure:
        case RequestError():
            return failure
        case web.HTTPNotFound():
            return RequestError(404, "unknown_url", f"there is no {quoted(request.path)}; try /v1/models")
        case web.HTTPMethodNotAllowed():
            allowed = " or ".join(sorted(failure.allowed_methods))
            return RequestError(405, "method_not_allowed", f"{quoted(request.path)} takes {allowed}")
    log.error("a request failed", exc_info=failure, extra={"fields": request_fields(request)})
    return internal()


def _error_response(request: web.Request, error: RequestError, failure: Exception) -> web.Response:
    body = error_envelope(error) if speaks_anthropic(request) else error_object(error)
    response = web.json_response(body, status=error.status)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_seconds)
    if isinstance(failure, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = failure.headers["Allow"]
    if error.code == "shutting_down":
        response.force_close()
    return response
