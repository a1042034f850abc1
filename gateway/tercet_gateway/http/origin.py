"""With no key to stop it, a web page could have its visitor's browser run tools, through DNS rebinding."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from tercet_gateway.errors import RequestError, quoted


def refuse_web_pages(request: web.Request, listening_on: str) -> None:
    """A browser names the page in `Origin`. A gateway on loopback also knows which `Host` can be its own."""
    for origin in request.headers.getall("Origin", ()):
        if not _is_loopback(_host_of(origin)):
            message = f"a page from {quoted(origin)} may run tools only in a pool with API keys"
            raise RequestError(403, "forbidden_origin", message)
    host = request.headers.get("Host", "localhost")
    if _is_loopback(listening_on) and not _is_loopback(_host_of(f"//{host}")):
        message = f"without API keys, tools run only for the host localhost, not {quoted(host)}"
        raise RequestError(403, "forbidden_origin", message)


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
