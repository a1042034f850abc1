"""The handlers of `/v1/chat/completions` and `/v1/completions`."""

from aiohttp import web

from tercet_gateway.http.common.body import dumps, read_object, warning_headers
from tercet_gateway.http.common.parameters import with_service_tier
from tercet_gateway.http.common.sse import SseWriter
from tercet_gateway.http.common.state import CONTEXT, GATEWAY
from tercet_gateway.http.completions.echo import ScoredEchoReply
from tercet_gateway.http.completions.reply import ChatReply, CompletionReply
from tercet_gateway.http.completions.request import ChatBody, CompletionBody, parse_request
from tercet_gateway.serving.request_output import RequestOutput


async def create_chat_completion(request: web.Request) -> web.StreamResponse:
    return await _complete(request, ChatBody, ChatReply)


async def create_completion(request: web.Request) -> web.StreamResponse:
    return await _complete(request, CompletionBody, CompletionReply)


async def _complete(
    request: web.Request, body_type: type[ChatBody | CompletionBody], reply_type: type[CompletionReply]
) -> web.StreamResponse:
    warnings: list[str] = []
    body = parse_request(body_type, await read_object(request))
    inference = with_service_tier(body.to_request(warnings), body, request)
    reply = (ScoredEchoReply if inference.scores_prompts else reply_type)(body, inference)
    async with request.app[GATEWAY].generate(inference, request[CONTEXT]) as output:
        warnings += output.warnings
        if body.stream:
            with SseWriter(request, warnings) as stream:
                if isinstance(reply, ScoredEchoReply):
                    return await reply.stream(output, stream)
                return await _stream(output, reply, stream)
        deltas, headers = await output.all_deltas(), warning_headers(warnings)
        if isinstance(reply, ScoredEchoReply):
            return web.json_response(text=await reply.to_text(deltas, output), headers=headers)
        return web.json_response(reply.to_json(deltas, output), headers=headers, dumps=dumps)


async def _stream(output: RequestOutput, reply: CompletionReply, stream: SseWriter) -> web.StreamResponse:
    """Raises the output's error if nothing has been sent yet, and otherwise sends it as the last event."""
    # Plain text bypasses the loop below for as long as the client keeps up.
    output.try_send_now = lambda choice, text: stream.try_send_now(reply.text_event(choice, text))
    try:
        while True:
            deltas = await output.next_deltas()
            if output.error and not stream.started:
                raise output.error
            stream.send(reply.events(deltas, output))
            if output.ended:
                return await stream.close()
            await stream.flush()
    finally:
        output.try_send_now = None
