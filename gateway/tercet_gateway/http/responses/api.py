"""The handler of `/v1/responses`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from aiohttp import web

from tercet_gateway.agent.executor import ToolDurations, ToolExecutor
from tercet_gateway.agent.loop import AgentLoop, LoopEnding
from tercet_gateway.http.common.body import dumps, read_object
from tercet_gateway.http.common.errors import record_error
from tercet_gateway.http.common.origins import refuse_web_pages
from tercet_gateway.http.common.sse import SseWriter
from tercet_gateway.http.common.tools import warning_headers
from tercet_gateway.http.middleware import CONTEXT
from tercet_gateway.http.responses.preparation import prepare
from tercet_gateway.http.responses.reply import ResponseReply
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.types.errors import RequestError

_RETRY_COUNT = "X-Stainless-Retry-Count"
"""OpenAI's SDKs repeat a request by themselves after a lost connection, and count the attempts here."""


class ResponsesApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._durations = ToolDurations()

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/responses", self._respond)]

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        gateway, context, warnings = self._gateway, request[CONTEXT], list[str]()
        body = parse_response_body(await read_object(request))
        gateway.models.require(body.model)
        prepared = await prepare(
            body,
            gateway.tools,
            context.tenant,
            warnings,
            check_access=lambda: refuse_web_pages(request) if gateway.keys is None else None,
            retried=request.headers.get(_RETRY_COUNT, "0") != "0",
        )
        flex = body.is_flex(by_default=context.tenant in gateway.settings.flex_tenants)
        inference = replace(prepared.inference, flex=flex)
        sampling = (await gateway.models.find(body.model)).text.with_defaults(inference.sampling)

        headers = partial(warning_headers, warnings)

        reply = ResponseReply(body, prepared, sampling, warnings, "flex" if flex else "default")
        executor = ToolExecutor(
            gateway.tools,
            prepared.tool_set.targets,
            reply,
            self._durations,
            tenant=context.tenant,
            max_calls=prepared.max_calls,
            needing_approval=prepared.tool_set.needing_approval,
        )
        async with SseWriter(request, headers) if body.stream else nullcontext() as stream:
            reply.begin(stream.add if stream else None)
            loop = AgentLoop(gateway, context, reply, client=stream, executor=executor, warnings=warnings)
            ending: LoopEnding | RequestError
            try:
                ending = await loop.run(inference, [it.call for it in prepared.approved if not it.refusal])
            except Exception as error:
                if isinstance(error, RequestError) and (error.param or "").startswith("messages"):
                    error.param = "input"
                # Clients retry after an HTTP error, and that would run the tools again.
                if isinstance(error, ConnectionError) or not (executor.has_run or (stream and stream.begun)):
                    raise
                ending = record_error(request, error, gateway)
            if executor.targets:
                label = "failed" if isinstance(ending, RequestError) else ending
                gateway.metrics.agents.loops.labels(label).inc()
            response = reply.end(ending, loop.totals)
            if stream:
                return await stream.finish()
        return web.json_response(response, headers=headers(), dumps=dumps)
