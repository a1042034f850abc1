"""The handlers of `/v1/models`. Anthropic's clients get their own fields beside OpenAI's."""

from datetime import UTC, datetime

from aiohttp import web

from tercet_gateway.http.common.auth import authenticate
from tercet_gateway.http.common.body import Json
from tercet_gateway.http.common.errors import is_anthropic_client
from tercet_gateway.serving.gateway import Gateway


class ModelsApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/models", self._list), web.get("/v1/models/{name:.+}", self._retrieve)]

    async def _list(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        names = self._gateway.models.names
        page: Json = {"object": "list", "data": [self._describe(request, name) for name in names]}
        if is_anthropic_client(request):
            first, last = (names[0], names[-1]) if names else (None, None)
            page |= {"has_more": False, "first_id": first, "last_id": last}
        return web.json_response(page)

    async def _retrieve(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        name = request.match_info["name"]
        self._gateway.models.require(name)
        return web.json_response(self._describe(request, name))

    def _describe(self, request: web.Request, name: str) -> Json:
        model, created = self._gateway.models.choose(name), self._gateway.started
        context = model.context if model else None
        fields = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tercet",
            "max_model_len": context,
        }
        if not is_anthropic_client(request):
            return fields
        return fields | {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }

    def _authenticate(self, request: web.Request) -> None:
        authenticate(request, self._gateway.keys, self._gateway.settings.tenant_header)
