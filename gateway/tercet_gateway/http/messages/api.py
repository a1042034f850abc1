"""The handlers of `/v1/messages`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from aiohttp import web

from tercet_gateway.agent.loop import AgentLoop
from tercet_gateway.http.common.body import read_object
from tercet_gateway.http.common.errors import anthropic_error, record_error
from tercet_gateway.http.common.sse import SseWriter
from tercet_gateway.http.common.tools import warning_headers
from tercet_gateway.http.messages.reply import MessageReply
from tercet_gateway.http.messages.request import parse_count_body, parse_message_body
from tercet_gateway.http.middleware import CONTEXT
from tercet_gateway.serving.gateway import Gateway

_PING = 'event: ping\ndata: {"type":"ping"}\n\n'


class MessagesApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/messages", self._create), web.post("/v1/messages/count_tokens", self._count)]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        gateway, context, warnings = self._gateway, request[CONTEXT], list[str]()
        body = parse_message_body(await read_object(request))
        flex = body.is_flex(by_default=context.tenant in gateway.settings.flex_tenants)
        inference, reply = replace(body.to_request(warnings), flex=flex), MessageReply(body)

        headers = partial(warning_headers, warnings)

        async with SseWriter(request, headers, _PING) if body.stream else nullcontext() as stream:
            if stream:
                reply.begin(stream.add)
            loop = AgentLoop(gateway, context, reply, client=stream, warnings=warnings)
            try:
                ending = await loop.run(inference)
            except Exception as failure:
                if isinstance(failure, ConnectionError) or not (stream and stream.begun):
                    raise
                stream.add(anthropic_error(record_error(request, failure, gateway), request))
            else:
                reply.end(ending, loop.stop_string, loop.totals)
            if stream:
                return await stream.finish()
        return web.json_response(text=reply.to_json(), headers=headers())

    async def _count(self, request: web.Request) -> web.Response:
        gateway, warnings = self._gateway, list[str]()
        inference = parse_count_body(await read_object(request)).to_request(warnings)
        count = await gateway.count_tokens(inference)
        return web.json_response({"input_tokens": count}, headers=warning_headers(warnings))
