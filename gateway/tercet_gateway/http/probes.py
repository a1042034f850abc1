"""The handlers of the liveness and readiness probes."""

from aiohttp import web

from tercet_gateway.http.common.state import GATEWAY


async def liveness(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def readiness(request: web.Request) -> web.Response:
    reason = request.app[GATEWAY].unready_reason()
    return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")
