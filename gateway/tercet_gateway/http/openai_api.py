"""The handlers of OpenAI's endpoints."""

from dataclasses import replace

from aiohttp import web

from tercet_gateway.gateway import Gateway
from tercet_gateway.http.auth import authenticate
from tercet_gateway.http.body import read_object
from tercet_gateway.http.door import VISIT
from tercet_gateway.http.messages.errors import speaks_anthropic
from tercet_gateway.http.messages.models import model_fields, page_fields
from tercet_gateway.http.openai_replies import ChatReply, CompletionReply, Reply, dumps, model_object
from tercet_gateway.http.openai_requests import ChatBody, CompletionBody, parse_request
from tercet_gateway.http.outbox import Outbox
from tercet_gateway.http.sse import stream_answer
from tercet_gateway.http.tool_rules import warning_headers


class OpenAiApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._outbox = Outbox()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completions),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        self._tenant(request)
        names = list(self._gateway.catalog.names)
        page = {"object": "list", "data": [self._describe(request, name) for name in names]}
        return web.json_response(page | (page_fields(names) if speaks_anthropic(request) else {}))

    async def _model(self, request: web.Request) -> web.Response:
        self._tenant(request)
        name = request.match_info["name"]
        self._gateway.catalog.require(name)
        return web.json_response(self._describe(request, name))

    def _describe(self, request: web.Request, name: str) -> dict[str, object]:
        model = self._gateway.catalog.choose(name)
        facts = name, self._gateway.started, model.context if model else None
        return model_object(*facts) | (model_fields(*facts) if speaks_anthropic(request) else {})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody, ChatReply)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody, CompletionReply)

    async def _generate(
        self, request: web.Request, body_kind: type[ChatBody | CompletionBody], reply_kind: type[Reply]
    ) -> web.StreamResponse:
        gateway, visit = self._gateway, request[VISIT]
        body = parse_request(body_kind, await read_object(request))
        question = body.question()
        if body.is_flex(by_default=visit.tenant in gateway.settings.flex_tenants):
            question = replace(question, flex=True)
        tier = "flex" if question.flex else None if body.service_tier == "auto" else "default"
        logprobs = question.sampling.top_logprobs is not None
        reply = reply_kind(
            body.model, tier, logprobs=logprobs, include_usage=body.stream_options.include_usage
        )
        async with gateway.answering(question, visit) as answer:
            headers = warning_headers(answer.warnings)
            if body.stream:
                return await stream_answer(request, answer, reply, headers, self._outbox)
            return web.json_response(reply.whole(await answer.whole(), answer), headers=headers, dumps=dumps)

    def _tenant(self, request: web.Request) -> str:
        return authenticate(request, self._gateway.keys, self._gateway.settings.tenant_header)
