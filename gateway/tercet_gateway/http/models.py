"""The handlers of `/v1/models`. Anthropic's clients get their own fields beside OpenAI's."""

from datetime import UTC, datetime

from aiohttp import web

from tercet_gateway.http.common.body import Json
from tercet_gateway.http.common.errors import is_anthropic_client
from tercet_gateway.http.common.state import GATEWAY


async def list_models(request: web.Request) -> web.Response:
    names = request.app[GATEWAY].models.names
    page: Json = {"object": "list", "data": [_describe(request, name) for name in names]}
    if is_anthropic_client(request):
        first, last = (names[0], names[-1]) if names else (None, None)
        page |= {"has_more": False, "first_id": first, "last_id": last}
    return web.json_response(page)


async def retrieve_model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    request.app[GATEWAY].models.require(name)
    return web.json_response(_describe(request, name))


def _describe(request: web.Request, name: str) -> Json:
    gateway = request.app[GATEWAY]
    model, created = gateway.models.choose(name), gateway.started
    context = model.context if model else None
    card = {"id": name, "object": "model", "created": created, "owned_by": "tercet", "max_model_len": context}
    if not is_anthropic_client(request):
        return card
    return card | {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
