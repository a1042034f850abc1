"""The handlers of `/v1/chat/completions` and `/v1/completions`."""

from dataclasses import replace

from aiohttp import web

from tercet_gateway.http.common.body import dumps, read_object
from tercet_gateway.http.common.tools import warning_headers
from tercet_gateway.http.completions.outbox import Outbox
from tercet_gateway.http.completions.reply import ChatReply, CompletionReply, CompletionReplyBase
from tercet_gateway.http.completions.request import ChatBody, CompletionBody, parse_request
from tercet_gateway.http.completions.stream import stream_answer
from tercet_gateway.http.middleware import CONTEXT
from tercet_gateway.serving.gateway import Gateway


class CompletionsApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._outbox = Outbox()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completions),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody, ChatReply)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody, CompletionReply)

    async def _generate(
        self,
        request: web.Request,
        body_kind: type[ChatBody | CompletionBody],
        reply_kind: type[CompletionReplyBase],
    ) -> web.StreamResponse:
        gateway, context, warnings = self._gateway, request[CONTEXT], list[str]()
        body = parse_request(body_kind, await read_object(request))
        inference = body.to_request(warnings)
        if body.is_flex(by_default=context.tenant in gateway.settings.flex_tenants):
            inference = replace(inference, flex=True)
        tier = "flex" if inference.flex else None if body.service_tier == "auto" else "default"
        logprobs = inference.sampling.top_logprobs is not None
        reply = reply_kind(
            body.model, tier, logprobs=logprobs, include_usage=body.stream_options.include_usage
        )
        async with gateway.generate(inference, context) as output:
            headers = warning_headers([*warnings, *output.warnings])
            if body.stream:
                return await stream_answer(request, output, reply, headers, self._outbox)
            return web.json_response(
                reply.to_json(await output.all_deltas(), output), headers=headers, dumps=dumps
            )
