"""Assembles the aiohttp application from the routes, the middleware and the handlers' shared state."""

from aiohttp import web

from tercet_gateway.agent.executor import ToolDurations
from tercet_gateway.http import cors, middleware
from tercet_gateway.http.common.sse import WRITE_BATCH, WriteBatch
from tercet_gateway.http.common.state import GATEWAY
from tercet_gateway.http.connections import ClientTimeouts, ConnectionDrainer
from tercet_gateway.http.mcp import worker_session
from tercet_gateway.http.responses.api import TOOL_DURATIONS
from tercet_gateway.http.routes import API_ROUTES, PROBE_ROUTES
from tercet_gateway.serving.gateway import Gateway


def make_app(gateway: Gateway, drainer: ConnectionDrainer, timeouts: ClientTimeouts) -> web.Application:
    check_connection = middleware.connection_checker(gateway, drainer, timeouts)
    middlewares = [middleware.render_errors, check_connection, cors.answer_preflight, middleware.admit]
    app = web.Application(middlewares=middlewares)
    app[GATEWAY] = gateway
    app[WRITE_BATCH] = WriteBatch()
    app[TOOL_DURATIONS] = ToolDurations()
    app.add_routes([*PROBE_ROUTES, *API_ROUTES])
    app.cleanup_ctx.append(worker_session)
    app.on_response_prepare.extend([drainer.close_if_draining, middleware.add_request_id, cors.add_headers])
    return app
