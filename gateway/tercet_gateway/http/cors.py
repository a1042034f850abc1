"""Lets the web pages in `gateway.cors.origins` read the gateway's replies.

API keys travel in a header that the page sets, so cookies are never allowed.
"""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from tercet_gateway.http.common.state import GATEWAY
from tercet_gateway.types.errors import RequestError, quoted

_PREFLIGHT = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}


@web.middleware
async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A browser sends no key with its preflight, so this comes before authentication."""
    if request.method != hdrs.METH_OPTIONS or hdrs.ACCESS_CONTROL_REQUEST_METHOD not in request.headers:
        return await handler(request)
    if not _allowed_origin(request):
        origin = quoted(request.headers.get(hdrs.ORIGIN, ""))
        raise RequestError(403, "forbidden_origin", f"the origin {origin} is not in gateway.cors.origins")
    response = web.Response(status=204, headers=_PREFLIGHT)
    # SDKs add headers of their own, and `*` would not cover Authorization.
    if (names := request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")).isascii():
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = names
    if request.headers.get("Access-Control-Request-Private-Network") == "true":
        response.headers["Access-Control-Allow-Private-Network"] = "true"
    return response


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Runs as any reply begins, so errors and streams get them too."""
    if request.app[GATEWAY].settings.cors_origins:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if origin := _allowed_origin(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"


def _allowed_origin(request: web.Request) -> str | None:
    listed, origin = request.app[GATEWAY].settings.cors_origins, request.headers.get(hdrs.ORIGIN)
    return origin and next((it for it in (origin, "*") if it in listed), None)
