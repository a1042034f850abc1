"""Reads a request's input items as a conversation."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import Field

from tercet_gateway.http.common.body import LenientModel, parse, parse_field, warn_once
from tercet_gateway.http.common.history import RequestMessage, read_parts
from tercet_gateway.http.responses.approvals import ApprovalLog, ApprovalRequest, ApprovalResponse
from tercet_gateway.http.responses.tool_definitions import CODE, SEARCH, ToolId
from tercet_gateway.text.conversation import Attachment, ChatMessage, Part, Role, ToolCall
from tercet_gateway.types.errors import invalid, quoted, unsupported

_UUID7 = re.compile(r"(?:msg_)?([0-9a-f]{8}-[0-9a-f]{4})-7[-0-9a-f]{21}")
"""Its first 48 bits are the time at which it was made."""
_TEXT_FIELDS = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), "text"),
    **{"refusal": "refusal", "logs": "logs"},
}


class _MessageInput(RequestMessage):
    """A `message` item."""

    role: Literal["system", "developer", "user", "assistant"]
    content: object
    phase: object = None


class _ReasoningInput(LenientModel):
    """A `reasoning` item."""

    content: object = ""
    summary: object = ""
    encrypted_content: str = ""


class _ClientCallInput(LenientModel):
    """A `function_call` or `custom_tool_call` item."""

    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""


class _ClientResultInput(LenientModel):
    """The output of a client's tool. It has no `call_id` if the tool sent it without being called."""

    call_id: str | None = None
    name: str = "tool"
    namespace: str | None = None
    output: object


class _SearchCallInput(LenientModel):
    """A `tool_search_call` item."""

    call_id: str
    arguments: object = Field(default_factory=dict)


class _FoundTool(LenientModel):
    """A tool, a namespace or a server that the client's search has found."""

    name: str = ""
    server_label: str = ""
    tools: list["_FoundTool"] = Field(default_factory=list, fail_fast=True)


class _SearchResultInput(LenientModel):
    """A `tool_search_output` item."""

    call_id: str
    tools: list[_FoundTool] = Field(fail_fast=True)

    def text(self) -> str:
        names = ", ".join(it.name or it.server_label for found in self.tools for it in found.tools or [found])
        return f"These tools can now be called: {names}" if names else "No tool was found."


class _CodeCallInput(LenientModel):
    """A `code_interpreter_call` item, which has both the call and its result."""

    id: str
    code: str = ""
    outputs: object = None
    logs: str = "[the output was not kept]"


class _McpCallInput(LenientModel):
    """An `mcp_call` item, which has both the call and its result."""

    id: str
    server_label: str
    name: str
    arguments: str = "{}"
    approval_request_id: str | None = None
    output: str | None = None
    error: object = "the call did not finish"

    def result(self) -> str:
        if self.output is not None:
            return self.output
        error = self.error
        if isinstance(error, dict):
            error = error.get("content") or error.get("message")
        return error if isinstance(error, str) else json.dumps(error)


def _call_message(call_id: str, name: str, arguments: str) -> ChatMessage:
    return ChatMessage("assistant", tool_calls=(ToolCall.from_json(call_id, name, arguments),))


def call_and_result(call_id: str, name: str, arguments: str, *result: Part) -> list[ChatMessage]:
    return [_call_message(call_id, name, arguments), ChatMessage("tool", result, call_id=call_id)]


class ResponseHistory:
    """Turns input items into chat messages, and finds the approved calls that have not run."""

    def __init__(self, name_of: Callable[[ToolId], str], warnings: list[str]) -> None:
        self._name_of = name_of
        self._warnings = warnings
        self._approvals = ApprovalLog()

    def read(self, items: Sequence[Any], turn_id: object) -> tuple[list[ChatMessage], list[ApprovalRequest]]:
        """Returns the messages, and apart from them the approved calls that have not run."""
        earlier = _earlier_messages(items, turn_id)
        by_item = [self._messages(item, index, earlier=index in earlier) for index, item in enumerate(items)]
        approved = []
        for request, index, result in self._approvals.outcomes():
            if result is None:
                approved.append(request)
            else:
                name = self._name_of(request.tool)
                by_item[index] = call_and_result(request.id, name, request.arguments, result)
        return [message for messages in by_item for message in messages], approved

    def _messages(self, item: Any, index: int, *, earlier: bool) -> list[ChatMessage]:
        param = f"input[{index}]"
        untyped = "item_reference" if isinstance(item, dict) and [*item] == ["id"] else "message"
        match kind := parse_field("type", str, item, param, "") or untyped:
            case "message":
                message = parse(_MessageInput, item, param)
                if message.role == "assistant":
                    self._approvals.add_reply(index)
                parts = read_parts(message.content, _TEXT_FIELDS, f"{param}.content")
                parts += tuple(message.read_added_fields(param, self._warnings))
                return [_chat_message(message.role, parts, earlier=earlier)]
            case "agent_message":
                content = parse_field("content", object, item, param)
                parts = read_parts(content, _TEXT_FIELDS, f"{param}.content")
                return [_chat_message("user", parts, earlier=True)]
            case "current_time_reminder":
                time = parse_field("current_time", str, item, param)
                return [ChatMessage("developer", (f"The time is {time}.",))]
            case "reasoning":
                self._approvals.add_reply(index)
                return self._reasoning(parse(_ReasoningInput, item, param), param)
            case "function_call" | "custom_tool_call":
                call, custom = parse(_ClientCallInput, item, param), kind == "custom_tool_call"
                tool_id = ToolId("custom" if custom else "function", call.name, call.namespace)
                arguments = json.dumps({"input": call.input}) if custom else call.arguments
                return [_call_message(call.call_id, self._name_of(tool_id), arguments)]
            case "function_call_output" | "custom_tool_call_output":
                result = parse(_ClientResultInput, item, param)
                name = self._name_of(ToolId("function", result.name, result.namespace))
                parts = read_parts(result.output, _TEXT_FIELDS, f"{param}.output")
                return [ChatMessage("tool", parts, call_id=result.call_id, name=name)]
            case "tool_search_call" if item.get("execution") == "client":
                search = parse(_SearchCallInput, item, param)
                return [_call_message(search.call_id, self._name_of(SEARCH), json.dumps(search.arguments))]
            case "tool_search_output" if item.get("execution") == "client":
                found = parse(_SearchResultInput, item, param)
                return [ChatMessage("tool", (found.text(),), call_id=found.call_id)]
            case "code_interpreter_call":
                code = parse(_CodeCallInput, item, param)
                parts = read_parts(code.outputs or code.logs, _TEXT_FIELDS, f"{param}.outputs")
                return call_and_result(code.id, self._name_of(CODE), json.dumps({"code": code.code}), *parts)
            case "mcp_call":
                mcp = parse(_McpCallInput, item, param)
                tool_id = ToolId("mcp", mcp.name, mcp.server_label)
                self._approvals.add_call(index, tool_id, mcp.arguments, mcp.approval_request_id)
                return call_and_result(mcp.id, self._name_of(tool_id), mcp.arguments, mcp.result())
            case "mcp_approval_request":
                self._approvals.add_request(index, parse(ApprovalRequest, item, param))
            case "mcp_approval_response":
                self._approvals.add_response(index, parse(ApprovalResponse, item, param))
            case "mcp_list_tools":
                self._approvals.add_reply(index)
            case "additional_tools" | "configuration_update" | "tool_search_output":
                pass  # `ActiveTools` and `ResponseBody.updated` read these.
            case "web_search_call" | "tool_search_call":
                warning = f"input items of type {quoted(kind)} hold no result, and are left out"
                warn_once(self._warnings, warning)
            case "item_reference":
                raise unsupported("item_reference: nothing is stored, so send the item itself", param)
            case "compaction" | "compaction_trigger":
                reason = f"{kind} items are not supported; send the history's items, or a summary of them"
                raise unsupported(reason, param)
            case _:
                raise unsupported(f"input items of type {quoted(kind)} are not supported", f"{param}.type")
        return []

    def _reasoning(self, item: _ReasoningInput, param: str) -> list[ChatMessage]:
        for field, content in (("content", item.content), ("summary", item.summary)):
            parts = read_parts(content, _TEXT_FIELDS, f"{param}.{field}")
            if any(isinstance(part, Attachment) for part in parts):
                raise invalid(f"{param}.{field} can hold only text", f"{param}.{field}")
            if text := ChatMessage("assistant", parts).text:
                return [ChatMessage("assistant", reasoning=text)]
        if item.encrypted_content:
            warning = "reasoning that has only encrypted_content cannot be read, and is left out"
            warn_once(self._warnings, warning)
        return []


def _chat_message(role: Role, parts: Sequence[Part], *, earlier: bool) -> ChatMessage:
    marked = tuple(it if isinstance(it, str) else it._replace(earlier=earlier) for it in parts)
    return ChatMessage(role, marked)


def _earlier_messages(items: Sequence[Any], turn_id: object) -> set[int]:
    """The indices of the user's messages from before this turn. Only Codex names a turn.

    Codex keeps a message that was refused for its picture, and sends it again with each later one. No reply
    stands between them, so without this the session could never go on. Where the ids hold no time, all but
    the last message count as earlier.
    """
    if not isinstance(turn_id, str):
        return set()
    objects = ((at, it) for at, it in enumerate(items) if isinstance(it, dict))
    ids = {at: it.get("id") for at, it in objects if it.get("role") == "user"}
    began, last = _time_of(turn_id), max(ids, default=0)
    return {at for at, it in ids.items() if (made < began if began and (made := _time_of(it)) else at < last)}


def _time_of(item_id: object) -> str | None:
    found = _UUID7.fullmatch(item_id) if isinstance(item_id, str) else None
    return found[1] if found else None
