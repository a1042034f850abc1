"""Turns a request's body into an `InferenceRequest`, its tools, and the approved calls that run first."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tercet_gateway.agent.turn import GeneratedCall
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.http.responses.active_tools import ActiveTools
from tercet_gateway.http.responses.approvals import ApprovalRequest
from tercet_gateway.http.responses.history import ResponseHistory, call_and_result
from tercet_gateway.http.responses.request import ResponseBody
from tercet_gateway.http.responses.tool_definitions import ClientTool
from tercet_gateway.http.responses.tool_set import ToolSet
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.types.errors import RequestError, quoted
from tercet_gateway.types.tools import ToolResult


class ApprovedCall(NamedTuple):
    """A call that the client has approved in this request."""

    request: ApprovalRequest
    call: GeneratedCall
    refusal: ToolResult | None
    """Its result, if it may not run after all."""


class PreparedRequest(NamedTuple):
    """Everything that the agent loop needs to start a response."""

    inference: InferenceRequest
    """Its messages end with the approved calls. Those that are to run have an empty result."""
    tool_set: ToolSet
    approved: list[ApprovedCall]
    max_calls: int
    """How many calls the pool may run for it."""


async def prepare(
    body: ResponseBody,
    pool: ToolPoolClient,
    tenant: str,
    warnings: list[str],
    check_access: Callable[[], None] = lambda: None,
    *,
    retried: bool = False,
) -> PreparedRequest:
    """Calls `check_access` before it asks the pool for any tool. Raises RequestError.

    A request that the SDK has `retried` is refused if it would run an approved call, since an earlier
    attempt may have run it. The approval stays valid.
    """
    active = ActiveTools(body.tools, body.input, warnings)
    if not all(isinstance(it.fields, ClientTool) for it in active.definitions()):
        check_access()
    tool_set = ToolSet(active, pool)
    await tool_set.open(tenant, warnings)
    warnings += [f"{label} offers no tools: {it.error}" for label, it in tool_set.listings if it.error]
    limit = pool.settings.max_calls
    max_calls = limit if body.max_tool_calls is None else min(body.max_tool_calls, limit)
    turn_id = body.client_metadata.get("turn_id")
    messages, requests = ResponseHistory(tool_set.name_of, warnings).read(body.input, turn_id)
    choice = tool_set.choice(body.tool_choice, parallel=body.parallel_tool_calls)
    approved, left = [], max_calls
    for request in () if body.prompt_cache_options.prewarm else requests:
        reason = tool_set.why_not_runnable(request.tool)
        if not reason and (left := left - 1) < 0:
            reason = f"this response may make only {max_calls} calls"
        refusal = ToolResult(f"the call did not run: {reason}", failed=True) if reason else None
        if retried and not refusal:
            message = (
                f"the SDK repeated this request, and an earlier attempt may have run the approved call "
                f"{quoted(request.id)}; send the request again to run the call, or deny it"
            )
            raise RequestError(400, "approval_retried", message, "input")
        call = GeneratedCall(tool_set.name_of(request.tool), arguments=request.arguments, complete=True)
        approved.append(ApprovedCall(request, call, refusal))
        messages += call_and_result(call.id, call.name, call.arguments, refusal.text if refusal else "")
    inference = replace(body.to_request(messages, warnings), tools=tool_set.tools, tool_choice=choice)
    return PreparedRequest(inference, tool_set, approved, max_calls)
