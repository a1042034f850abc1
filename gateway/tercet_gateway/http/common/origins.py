"""Checks `Host` and `Origin`, so that a web page cannot use a gateway through its visitor's browser."""

from aiohttp import web

from tercet_core.runtime.loopback import is_local_origin, is_local_request
from tercet_gateway.types.errors import RequestError, quoted


def require_local(request: web.Request) -> None:
    """Refuses a `Host` other than localhost, and pages from elsewhere. Only for a gateway on loopback."""
    if not is_local_request(host := request.headers.get("Host"), None):
        message = f"without API keys, this gateway answers only for localhost, not {quoted(host or '')}"
        raise RequestError(403, "forbidden_origin", message)
    refuse_web_pages(request, "use a local pool")


def refuse_web_pages(request: web.Request, action: str = "run tools") -> None:
    for origin in request.headers.getall("Origin", ()):
        if not is_local_origin(origin):
            message = f"a page from {quoted(origin)} may {action} only with an API key"
            raise RequestError(403, "forbidden_origin", message)


def refuse_other_origins(request: web.Request) -> None:
    """MCP requires this check even with API keys. A page on loopback or on this host may call."""
    for origin in request.headers.getall("Origin", ()):
        if not is_local_origin(origin) and origin.partition("://")[2].lower() != request.host.lower():
            raise RequestError(403, "forbidden_origin", f"a page from {quoted(origin)} may not use /mcp")
