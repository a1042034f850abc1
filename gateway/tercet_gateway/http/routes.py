"""Every route of the gateway. To add one, list it here and describe it in `docs/reference/http-api.md`.

Its handler goes in its API's `api.py`, or else in a module beside `models.py` that `importlinter.toml` lists.
"""

from aiohttp import web

from tercet_gateway.http import embeddings, mcp, models
from tercet_gateway.http.common.errors import MCP_PATH
from tercet_gateway.http.common.state import GATEWAY
from tercet_gateway.http.completions import api as completions
from tercet_gateway.http.completions import tokenize
from tercet_gateway.http.messages import api as messages
from tercet_gateway.http.responses import api as responses

API_ROUTES = [
    web.get("/v1/models", models.list_models),
    web.get("/v1/models/{name:.+}", models.retrieve_model),
    web.post("/v1/chat/completions", completions.create_chat_completion),
    web.post("/v1/completions", completions.create_completion),
    web.post("/v1/embeddings", embeddings.create_embeddings),
    web.post("/v1/responses", responses.create_response),
    web.post("/v1/messages", messages.create_message),
    web.post("/v1/messages/count_tokens", messages.count_tokens),
    web.post("/tokenize", tokenize.tokenize),
    web.post("/detokenize", tokenize.detokenize),
    web.get("/tokenizer_info", tokenize.tokenizer_info),
    web.post(MCP_PATH, mcp.relay),
    web.delete(MCP_PATH, mcp.end_session),
]
"""The middleware authenticates all of these. A POST also passes admission and gets a usage record."""


async def _liveness(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _readiness(request: web.Request) -> web.Response:
    reason = request.app[GATEWAY].unready_reason()
    return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")


PROBE_ROUTES = [
    web.get("/healthz", _liveness),
    web.get("/readyz", _readiness),
    web.get("/health", _readiness),  # Load generators that were written for vLLM ask here.
]
"""These need no API key, and answer while the gateway drains."""
