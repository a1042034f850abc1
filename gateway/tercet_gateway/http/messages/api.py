"""The handlers of `/v1/messages`."""

from contextlib import nullcontext

from aiohttp import web

from tercet_gateway.agent.loop import AgentLoop
from tercet_gateway.http.common.body import read_object, warning_headers
from tercet_gateway.http.common.errors import anthropic_error, record_error
from tercet_gateway.http.common.parameters import with_service_tier
from tercet_gateway.http.common.sse import SseWriter
from tercet_gateway.http.common.state import CONTEXT, GATEWAY
from tercet_gateway.http.messages.reply import MessageReply
from tercet_gateway.http.messages.request import parse_count_body, parse_message_body

_PING = 'event: ping\ndata: {"type":"ping"}\n\n'


async def create_message(request: web.Request) -> web.StreamResponse:
    warnings: list[str] = []
    body = parse_message_body(await read_object(request))
    inference = with_service_tier(body.to_request(warnings), body, request)
    with SseWriter(request, warnings, _PING) if body.stream else nullcontext() as stream:
        reply = MessageReply(body, stream.send_named if stream else lambda _: None)
        loop = AgentLoop(request.app[GATEWAY], request[CONTEXT], reply, warnings, stream)
        try:
            ending = await loop.run(inference)
        except Exception as failure:
            if isinstance(failure, ConnectionError) or not (stream and stream.started):
                raise
            stream.send_named(anthropic_error(record_error(request, failure), request))
        else:
            reply.end(ending, loop.stop_string, loop.totals)
        if stream:
            return await stream.close()
    return web.json_response(text=reply.to_json(), headers=warning_headers(warnings))


async def count_tokens(request: web.Request) -> web.Response:
    warnings: list[str] = []
    inference = parse_count_body(await read_object(request)).to_request(warnings)
    count = await request.app[GATEWAY].count_tokens(inference, request[CONTEXT].tenant, warnings)
    return web.json_response({"input_tokens": count}, headers=warning_headers(warnings))
