"""Writes a response as one object or as a stream of events."""

import time
from collections.abc import Callable, Sequence

from tercet_core.runtime.tracing import reply_id
from tercet_gateway.agent.loop import LoopEnding
from tercet_gateway.agent.turn import GeneratedCall, LoopTotals
from tercet_gateway.http.common.body import Json
from tercet_gateway.http.responses import items
from tercet_gateway.http.responses.preparation import PreparedRequest
from tercet_gateway.http.responses.request import ResponseBody
from tercet_gateway.text.output.processor import ScoredToken
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.request import SamplingParams
from tercet_gateway.types.tools import ToolResult

_ECHOED = (
    *("model", "instructions", "tools", "tool_choice", "parallel_tool_calls", "metadata"),
    *("top_logprobs", "max_output_tokens", "max_tool_calls"),
)


class ResponseReply:
    """The reply of `/v1/responses`, built from what the agent loop and the tool executor report."""

    def __init__(
        self, body: ResponseBody, prepared: PreparedRequest, sampling: SamplingParams, warnings: list[str]
    ) -> None:
        """`sampling` has the model's defaults filled in."""
        self._tool_set = prepared.tool_set
        self._approved = prepared.approved
        self._prewarm = body.prompt_cache_options.prewarm
        self._warnings = warnings
        self._with_outputs = "code_interpreter_call.outputs" in body.include
        self._head: Json = {
            "id": reply_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            **{name: getattr(body, name) for name in _ECHOED},
            **body.settings_in_use(),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "service_tier": "flex" if prepared.inference.flex else "default",
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("previous_response_id", "error", "incomplete_details", "usage")),
        }
        self._output = items.ResponseOutput()
        self._calls: dict[GeneratedCall, items.CallItem] = {}
        self._text_item: items.TextItem | None = None

    def begin(self, send: Callable[[Json], None] | None) -> None:
        self._output.send = send
        for kind in ("created", "in_progress"):
            self._output.emit(kind, {"response": self._response("in_progress")})
        for label, listing in () if self._prewarm else self._tool_set.listings:
            items.add_tool_list(self._output, label, listing)
        for request, call, refusal in self._approved:
            self._calls[call] = items.McpCallItem(self._output, request.tool, request.id)
            self.on_call_delta(call, call.arguments)
            if refusal:
                self.on_call_result(call, refusal)

    def on_reasoning(self, text: str) -> None:
        self._open_text(reasoning=True).add(text)

    def on_text(self, text: str, scored: Sequence[ScoredToken]) -> None:
        self._open_text(reasoning=False).add(text, scored)

    def on_call_start(self, call: GeneratedCall) -> None:
        self._close_text()
        tool_id, output = self._tool_set.ids[call.name], self._output
        match tool_id.kind:
            case "function" | "custom":
                self._calls[call] = items.ClientCallItem(output, call, tool_id)
            case "tool_search":
                self._calls[call] = items.SearchCallItem(output, call)
            case "code_interpreter":
                self._calls[call] = items.CodeCallItem(output, with_outputs=self._with_outputs)
            case "mcp" if call.name not in self._tool_set.needing_approval:
                self._calls[call] = items.McpCallItem(output, tool_id)

    def on_call_delta(self, call: GeneratedCall, text: str) -> None:
        if item := self._calls.get(call):
            item.on_delta(call, text)

    def on_approval_needed(self, call: GeneratedCall) -> None:
        items.add_approval_request(self._output, call, self._tool_set.ids[call.name])

    def on_call_running(self, call: GeneratedCall) -> None:
        self._calls[call].on_running()

    def on_call_result(self, call: GeneratedCall, result: ToolResult) -> None:
        self._calls.pop(call).on_result(result)

    def end(self, ending: LoopEnding | RequestError, totals: LoopTotals) -> Json:
        status, details = "completed", Json()
        if isinstance(ending, RequestError):
            code = "server_error" if ending.status >= 500 else "invalid_prompt"
            error = {"code": code, "type": ending.code, "message": str(ending), "param": ending.param}
            status, details = "failed", {"error": error}
        elif ending == "length" and not self._prewarm:
            status, details = "incomplete", {"incomplete_details": {"reason": "max_output_tokens"}}
        elif ending == "deadline":
            self._warnings.append("the tool loop was stopped at the pool's tools.loopTimeout")
            status, details = "incomplete", {"incomplete_details": {"reason": "reasoning_deadline_exceeded"}}
        else:
            details = {"completed_at": int(time.time())}
            has_message = self._text_item and not self._text_item.reasoning
            if ending == "stop" and not (has_message or self._prewarm):
                self._open_text(reasoning=False)  # Clients take a last message as the sign that it is done.
        for item in self._output.items:
            item.close("completed" if status == "completed" else "incomplete")
        response = self._response(status) | details | _totals(totals)
        self._output.emit(status, {"response": response})
        return response

    def _response(self, status: str) -> Json:
        output = [item.fields for item in self._output.items]
        return self._head | {"status": status, "output": output, "warnings": self._warnings}

    def _open_text(self, *, reasoning: bool) -> items.TextItem:
        if not self._text_item or self._text_item.reasoning != reasoning:
            self._close_text()
            self._text_item = items.TextItem(self._output, reasoning=reasoning)
        return self._text_item

    def _close_text(self) -> None:
        if self._text_item:
            self._text_item.close("completed")
        self._text_item = None


def _totals(totals: LoopTotals) -> Json:
    prompt, cached, output, reasoning = totals.usage
    usage = {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }
    return {"usage": usage, "timings": totals.timings._asdict()}
