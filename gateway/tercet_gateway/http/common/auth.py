"""Decides who may call: the tenant of an API key, and the web pages that may use a gateway.

The tenant scopes the prefix cache, so it never comes from the request's body.
"""

from aiohttp import web

from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys
from tercet_core.runtime.loopback import is_local_origin, is_local_request
from tercet_gateway.http.common.state import GATEWAY
from tercet_gateway.types.errors import RequestError, invalid, quoted

_MAX_TENANT_CHARACTERS = 256
_OR_LISTED = "or if gateway.cors.origins names it"


def authenticate(request: web.Request, keys: ApiKeys | None, tenant_header: str | None) -> str:
    """Returns the tenant: the key's owner, the header's value, or `owner/value` if there are both."""
    owner = _key_owner(request, keys) if keys is not None else None
    named = _named_tenant(request, tenant_header) if tenant_header else None
    return "/".join(filter(None, (owner, named))) or DEFAULT_TENANT


def _key_owner(request: web.Request, keys: ApiKeys) -> str:
    """Anthropic's clients send both headers when their environment has a key for each."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    headers = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    if not (given := [key for header in headers if (key := header.strip())]):
        message = "send an API key in the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise RequestError(401, "invalid_api_key", message)
    for key in given:
        if tenant := keys.tenant(key):
            return tenant
    raise RequestError(401, "invalid_api_key", "this API key is not one of the pool's")


def _named_tenant(request: web.Request, header: str) -> str | None:
    names = request.headers.getall(header, [])
    if len(names) > 1 or not all(0 < len(it) <= _MAX_TENANT_CHARACTERS and it.isprintable() for it in names):
        raise invalid(f"send {header} once, with 1 to {_MAX_TENANT_CHARACTERS} printable characters")
    return names[0] if names else None


def require_local(request: web.Request) -> None:
    """Refuses a `Host` other than localhost, and pages from elsewhere. Only for a gateway on loopback."""
    if not is_local_request(host := request.headers.get("Host"), None):
        message = f"without API keys, this gateway answers only for localhost, not {quoted(host or '')}"
        raise RequestError(403, "forbidden_origin", message)
    refuse_web_pages(request, "use a local pool")


def refuse_web_pages(request: web.Request, action: str = "run tools") -> None:
    """Without API keys, a page from another host must not use the gateway through its visitor's browser."""
    for origin in request.headers.getall("Origin", ()):
        if request.app[GATEWAY].keys is None and not _is_trusted(request, origin):
            message = f"a page from {quoted(origin)} may {action} only with an API key, {_OR_LISTED}"
            raise RequestError(403, "forbidden_origin", message)


def refuse_other_origins(request: web.Request) -> None:
    """MCP requires this check even with API keys. A trusted page, or one on this host, may call."""
    refuse_web_pages(request)
    for origin in request.headers.getall("Origin", ()):
        if not _is_trusted(request, origin) and origin.partition("://")[2].lower() != request.host.lower():
            raise RequestError(403, "forbidden_origin", f"a page from {quoted(origin)} may not use /mcp")


def _is_trusted(request: web.Request, origin: str) -> bool:
    """A page on loopback, or one that the manifest names. `*` names none."""
    return is_local_origin(origin) or (origin != "*" and origin in request.app[GATEWAY].settings.cors_origins)
