"""Finds the caller's tenant. It scopes the prefix cache, so it never comes from the request's body."""

from aiohttp import web

from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys
from tercet_gateway.types.errors import RequestError, invalid

_MAX_TENANT_CHARACTERS = 256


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
