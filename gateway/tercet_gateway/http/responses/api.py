"""The handler of `/v1/responses`."""

from contextlib import nullcontext
from functools import partial

from aiohttp import web

from tercet_gateway.agent.executor import ToolDurations, ToolExecutor
from tercet_gateway.agent.loop import AgentLoop, LoopEnding
from tercet_gateway.http.common.auth import refuse_web_pages
from tercet_gateway.http.common.body import dumps, read_object, warning_headers
from tercet_gateway.http.common.errors import record_error
from tercet_gateway.http.common.parameters import with_service_tier
from tercet_gateway.http.common.sse import SseWriter
from tercet_gateway.http.common.state import CONTEXT, GATEWAY, TENANT
from tercet_gateway.http.responses.preparation import prepare
from tercet_gateway.http.responses.reply import ResponseReply
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.types.errors import RequestError

TOOL_DURATIONS = web.AppKey("tool_durations", ToolDurations)
_RETRY_COUNT = "X-Stainless-Retry-Count"
"""OpenAI's SDKs repeat a request by themselves after a lost connection, and count the attempts here."""


async def create_response(request: web.Request) -> web.StreamResponse:
    gateway, tenant, warnings = request.app[GATEWAY], request[TENANT], list[str]()
    body = parse_response_body(await read_object(request))
    gateway.models.require(body.model)
    check_access = partial(refuse_web_pages, request)
    retried = request.headers.get(_RETRY_COUNT, "0") != "0"
    prepared = await prepare(body, gateway.tools, tenant, warnings, check_access, retried=retried)
    prepared = prepared._replace(inference=with_service_tier(prepared.inference, body, request))
    sampling = (await gateway.models.find(body.model)).text.with_defaults(prepared.inference.sampling)
    reply = ResponseReply(body, prepared, sampling, warnings)
    executor = ToolExecutor(
        gateway.tools,
        prepared.tool_set.targets,
        reply,
        request.app[TOOL_DURATIONS],
        tenant=tenant,
        calls_left=prepared.max_calls,
        needing_approval=prepared.tool_set.needing_approval,
    )
    with SseWriter(request, warnings) if body.stream else nullcontext() as stream:
        reply.begin(stream.send_named if stream else None)
        loop = AgentLoop(gateway, request[CONTEXT], reply, warnings, stream, executor)
        approved = [it.call for it in prepared.approved if not it.refusal]
        ending: LoopEnding | RequestError
        try:
            ending = await loop.run(prepared.inference, approved)
        except Exception as failure:
            if isinstance(failure, RequestError) and (failure.param or "").startswith("messages"):
                failure.param = "input"
            # Clients retry after an HTTP error, which would run the tools again.
            if isinstance(failure, ConnectionError) or not (executor.has_run or (stream and stream.started)):
                raise
            ending = record_error(request, failure)
        if executor.targets:
            label = "failed" if isinstance(ending, RequestError) else ending
            gateway.metrics.agents.loops.labels(label).inc()
        response = reply.end(ending, loop.totals)
        if stream:
            return await stream.close()
    return web.json_response(response, headers=warning_headers(warnings), dumps=dumps)
