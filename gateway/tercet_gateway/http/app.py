"""The web application: its routes, the probes, and the rule that every failure is an error object."""

from contextlib import nullcontext

from aiohttp import web
from aiohttp.typedefs import Handler

from tercet_core.runtime.loopback import is_loopback
from tercet_gateway.http.client_timeouts import ClientTimeouts
from tercet_gateway.http.common.body import dumps
from tercet_gateway.http.common.errors import error_response, record_error
from tercet_gateway.http.common.origins import require_local
from tercet_gateway.http.completions.api import CompletionsApi
from tercet_gateway.http.drain import ConnectionDrainer
from tercet_gateway.http.mcp.api import MCP_PATH, McpRelay
from tercet_gateway.http.mcp.jsonrpc import jsonrpc_error
from tercet_gateway.http.messages.api import MessagesApi
from tercet_gateway.http.middleware import add_request_id, visiting
from tercet_gateway.http.models import ModelsApi
from tercet_gateway.http.responses.api import ResponsesApi
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.types.errors import shutting_down

_PROBES = ("/healthz", "/readyz", "/health")


def make_app(gateway: Gateway, drainer: ConnectionDrainer, timeouts: ClientTimeouts) -> web.Application:
    local = is_loopback(gateway.settings.host)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        timeouts.on_request(request)
        try:
            if local and gateway.keys is None:
                require_local(request)
            if not drainer.admits(request) and request.path not in _PROBES:
                raise shutting_down()
            is_work = request.method == "POST" and not request.match_info.http_exception
            with drainer.serving(request), visiting(request, gateway) if is_work else nullcontext():
                return await handler(request)
        except ConnectionError:
            return web.Response(status=499)  # The client has left, and nothing is sent.
        except Exception as failure:
            error = record_error(request, failure, gateway)
            if request.writer.output_size:
                raise  # A reply has begun. Only a broken connection can still mark it as unfinished.
            response = error_response(request, error, failure)
            if request.path == MCP_PATH:
                response.text = dumps(jsonrpc_error(error))
            return response

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        reason = gateway.unready_reason()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
    for api in (ModelsApi, CompletionsApi, ResponsesApi, MessagesApi):
        app.add_routes(api(gateway).routes())
    McpRelay(gateway).add_to(app)
    app.router.add_get("/health", ready)  # Where load generators that were written for vLLM look.
    app.on_response_prepare.extend([drainer.close_if_draining, add_request_id])
    return app
