"""A response's output items, and the events that each emits as it grows.

An item is changed in place, so the receiver of an event must serialise it at once.
"""

import itertools
import json
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tercet_gateway.agent.turn import GeneratedCall
from tercet_gateway.http.common.body import Json
from tercet_gateway.http.common.logprobs import chat_logprobs
from tercet_gateway.http.responses.tool_definitions import ToolId
from tercet_gateway.text.output.processor import ScoredToken
from tercet_gateway.types.tools import ToolListResult, ToolResult


class ResponseOutput:
    """A response's output items, and the stream that gets their events, if there is one."""

    def __init__(self) -> None:
        self.items: list[OutputItem] = []
        self.send: Callable[[Json], None] | None = None
        self._numbers = itertools.count()

    def emit(self, kind: str, fields: Json) -> None:
        if self.send:
            self.send({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})


class OutputItem:
    """An entry of a response's `output`. Creating one appends it and emits `output_item.added`."""

    def __init__(self, output: ResponseOutput, prefix: str, /, **fields: Any) -> None:
        self.fields: Json = {"id": f"{prefix}_{secrets.token_hex(12)}", **fields}
        self.open = True
        self._emit = output.emit
        self._index = len(output.items)
        output.items.append(self)
        self._emit("output_item.added", {"output_index": self._index, "item": self.fields})

    def close(self, status: str) -> None:
        if self.open:
            self.open = False
            if "status" in self.fields:
                self.fields["status"] = status
            self._emit("output_item.done", {"output_index": self._index, "item": self.fields})

    def emit_part(self, kind: str, **fields: Any) -> None:
        self._emit(kind, {"item_id": self.fields["id"], "output_index": self._index, **fields})


class TextItem(OutputItem):
    """A `message` or `reasoning` item."""

    def __init__(self, output: ResponseOutput, *, reasoning: bool) -> None:
        self.reasoning = reasoning
        self._texts: list[str] = []
        empty = {"status": "in_progress", "content": []}
        if reasoning:
            super().__init__(output, "rs", type="reasoning", summary=[], **empty)
            self._part: Json = {"type": "reasoning_text", "text": ""}
        else:
            super().__init__(output, "msg", type="message", role="assistant", **empty)
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self.emit_part("content_part.added", content_index=0, part=self._part)

    def add(self, text: str, scored: Sequence[ScoredToken] = ()) -> None:
        self._texts.append(text)
        extra = {} if self.reasoning else {"logprobs": chat_logprobs(scored)}
        if scored:
            self._part["logprobs"] += extra["logprobs"]
        self.emit_part(f"{self._part['type']}.delta", content_index=0, delta=text, **extra)

    def close(self, status: str) -> None:
        if self.open:
            part = self._part | {"text": "".join(self._texts)}
            self.fields["content"] = [part]
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            self.emit_part(f"{part['type']}.done", content_index=0, **whole)
            self.emit_part("content_part.done", content_index=0, part=part)
        super().close(status)


class CallItem(OutputItem):
    """An item for one tool call. Only a call that the pool runs gets `on_running` and `on_result`."""

    def on_delta(self, call: GeneratedCall, text: str) -> None:
        raise NotImplementedError

    def on_running(self) -> None:
        pass

    def on_result(self, result: ToolResult) -> None:
        pass

    def _stream_arguments(self, kind: str, call: GeneratedCall, text: str) -> None:
        self.fields["arguments"] = call.arguments
        self.emit_part(f"{kind}.delta", delta=text)
        if call.complete:
            self.emit_part(f"{kind}.done", arguments=call.arguments)

    def _send_string(self, kind: str, field: str, call: GeneratedCall) -> None:
        """Sends the call's only argument as plain text."""
        self.fields[field] = text = json.loads(call.arguments)[field]
        self.emit_part(f"{kind}.delta", delta=text)
        self.emit_part(f"{kind}.done", **{field: text})


class ClientCallItem(CallItem):
    """A `function_call` or `custom_tool_call` item."""

    def __init__(self, output: ResponseOutput, call: GeneratedCall, tool_id: ToolId) -> None:
        self._custom = tool_id.kind == "custom"
        namespace = {"namespace": tool_id.group} if tool_id.group else {}
        fields = {"call_id": call.id, "name": tool_id.name, **namespace}
        if self._custom:
            super().__init__(output, "ctc", type="custom_tool_call", **fields, input="", status="in_progress")
        else:
            super().__init__(output, "fc", type="function_call", **fields, arguments="", status="in_progress")

    def on_delta(self, call: GeneratedCall, text: str) -> None:
        if not self._custom:
            self._stream_arguments("function_call_arguments", call, text)
        elif call.complete:
            self._send_string("custom_tool_call_input", "input", call)
        if call.complete:
            self.close("completed")


class SearchCallItem(CallItem):
    """A `tool_search_call` item."""

    def __init__(self, output: ResponseOutput, call: GeneratedCall) -> None:
        fields = {"call_id": call.id, "execution": "client", "arguments": {}}
        super().__init__(output, "tsc", type="tool_search_call", **fields, status="in_progress")

    def on_delta(self, call: GeneratedCall, text: str) -> None:
        if call.complete:
            self.fields["arguments"] = json.loads(call.arguments, parse_float=_finite)
            self.close("completed")


class CodeCallItem(CallItem):
    """A `code_interpreter_call` item."""

    def __init__(self, output: ResponseOutput, *, with_outputs: bool) -> None:
        self._with_outputs = with_outputs
        fields = {"container_id": f"cntr_{secrets.token_hex(12)}", "code": "", "outputs": None}
        super().__init__(output, "ci", type="code_interpreter_call", **fields, status="in_progress")
        self.emit_part("code_interpreter_call.in_progress")

    def on_delta(self, call: GeneratedCall, text: str) -> None:
        if call.complete:
            self._send_string("code_interpreter_call_code", "code", call)

    def on_running(self) -> None:
        self.emit_part("code_interpreter_call.interpreting")

    def on_result(self, result: ToolResult) -> None:
        if self._with_outputs:
            self.fields["outputs"] = [{"type": "logs", "logs": result.text}]
        else:  # Nothing is stored, so the item must carry the output for the client's next request.
            self.fields["logs"] = result.text
        self.emit_part("code_interpreter_call.completed")
        self.close("failed" if result.failed else "completed")


class McpCallItem(CallItem):
    """An `mcp_call` item."""

    def __init__(self, output: ResponseOutput, tool_id: ToolId, approval_id: str | None = None) -> None:
        tool = {"approval_request_id": approval_id, "server_label": tool_id.group, "name": tool_id.name}
        empty = {"arguments": "", "output": None, "error": None}
        super().__init__(output, "mcp", type="mcp_call", **tool, **empty, status="in_progress")
        self.emit_part("mcp_call.in_progress")

    def on_delta(self, call: GeneratedCall, text: str) -> None:
        self._stream_arguments("mcp_call_arguments", call, text)

    def on_result(self, result: ToolResult) -> None:
        status = "failed" if result.failed else "completed"
        if error := result.error:
            kind = "http_error" if error.kind == "http" else "mcp_protocol_error"
            self.fields["error"] = {"type": kind, "code": error.code, "message": result.text}
        elif result.failed:
            self.fields["error"] = {"type": "mcp_tool_execution_error", "content": result.text}
        else:
            self.fields["output"] = result.text
        self.emit_part(f"mcp_call.{status}")
        self.close(status)


def add_tool_list(output: ResponseOutput, label: str, listing: ToolListResult) -> None:
    item = OutputItem(output, "mcpl", type="mcp_list_tools", server_label=label, tools=[])
    item.emit_part("mcp_list_tools.in_progress")
    item.fields |= {"tools": [tool._asdict() for tool in listing.tools], "error": listing.error}
    item.emit_part("mcp_list_tools.failed" if listing.error else "mcp_list_tools.completed")
    item.close("")


def add_approval_request(output: ResponseOutput, call: GeneratedCall, tool_id: ToolId) -> None:
    """The API has no events for this item's parts, so it is sent complete."""
    fields = {"server_label": tool_id.group, "name": tool_id.name, "arguments": call.arguments}
    OutputItem(output, "mcpr", type="mcp_approval_request", **fields).close("")


def _finite(number: str) -> float:
    """A model can write 1e999, which would go out as Infinity. That is not JSON."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))
