"""Parses a request's body. Each parameter is honoured, refused, or has no bearing on the output."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tercet_gateway.http.common.body import Integer, LenientModel, NeutralValues, StrictModel, parse_body
from tercet_gateway.http.common.parameters import MAX_MESSAGES, MAX_STOPS, Stop, TemplatedBody
from tercet_gateway.http.common.tools import MAX_TOOLS
from tercet_gateway.http.messages import history
from tercet_gateway.http.messages.tools import AnthropicToolChoice, AnthropicToolSet
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.normalise import normalise
from tercet_gateway.text.tools import JsonSchema
from tercet_gateway.types.errors import invalid, quoted, unsupported

_IGNORED_FIELDS = {
    *("metadata", "cache_control", "diagnostics", "speed", "inference_geo"),
    *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
}
_UNSUPPORTED: NeutralValues = {
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("container", "compaction", "thread", "safeguards"), ()),
}
"""When `safeguards` is refused, Claude Code asks again without it, and has its user approve the calls."""


class _AnthropicFormat(StrictModel):
    """A JSON schema that the output must fit."""

    type: Literal["json_schema"]
    body: dict[str, Any] = Field(alias="schema")


class _OutputConfig(history.TurnConfig):
    """The `output_config` of a request."""

    format: _AnthropicFormat | None = None
    task_budget: object = None


class _ThinkingConfig(StrictModel):
    """The `thinking` of a request."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    budget_tokens: Integer | None = None
    block_binding: object = None


class _KeptTurns(LenientModel):
    """How many turns keep their reasoning. Without a value, all do."""

    value: Integer | None = Field(None, ge=0)


class _ContextEdit(LenientModel):
    """An entry of `context_management.edits`."""

    type: str
    keep: Annotated[_KeptTurns, BeforeValidator(lambda it: {} if it == "all" else it)] = _KeptTurns(value=1)


class _ContextManagement(StrictModel):
    """The `context_management` of a request."""

    edits: list[_ContextEdit] = Field(default_factory=list, max_length=16, fail_fast=True)


class CountTokensBody(TemplatedBody):
    """The body of `/v1/messages/count_tokens`."""

    messages: list[history.AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: history.Blocks = Field(default_factory=list)
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: _ThinkingConfig = _ThinkingConfig(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _AnthropicFormat | None = None
    context_management: _ContextManagement = _ContextManagement()
    stop_sequences: list[Stop] = Field(default_factory=list, max_length=MAX_STOPS, fail_fast=True)
    max_tokens: Integer | None = Field(None, ge=0)

    def to_request(self, warnings: list[str]) -> InferenceRequest:
        hints = {
            "thinking.budget_tokens": self.thinking.budget_tokens,
            "output_config.task_budget": self.output_config.task_budget,
        }
        warnings += [f"{name} is ignored; only max_tokens limits the output" for name in hints if hints[name]]
        tool_set = AnthropicToolSet(self.tools, warnings)
        given = history.AnthropicHistory(tool_set, warnings).read(self.system, self.messages)
        if not (messages := normalise(self._edited(given), warnings)):
            raise invalid("messages has no content", "messages")
        tools, choice = tool_set.offer(self.tool_choice)
        # In this API `thinking` turns reasoning on, and the effort only says how much.
        configs = [self.output_config, *(it.output_config for it in self.messages)]
        effort = next((it.effort for it in reversed(configs) if it.effort), None)
        inference = InferenceRequest(
            model=self.model,
            sampling=self.sampling(None),
            messages=messages,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            tools=tools,
            tool_choice=choice,
            schema=self._schema(),
            template_options=self.template_options(effort, thinking=self.thinking.type != "disabled"),
        )
        return inference.continuing("messages") if messages[-1].role == "assistant" else inference

    def _edited(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        for edit in self.context_management.edits:
            if not edit.type.startswith("clear_thinking"):
                message = f"context_management: the edit {quoted(edit.type)} is not supported"
                raise unsupported(f"{message}; shorten the history in the client", "context_management")
            if edit.keep.value is not None:
                messages = history.with_recent_reasoning(messages, edit.keep.value)
        return messages

    def _schema(self) -> JsonSchema | None:
        if self.output_config.format:
            return JsonSchema(self.output_config.format.body, "output_config.format.schema", strict=True)
        if self.output_format:
            return JsonSchema(self.output_format.body, "output_format.schema", strict=True)
        return None


class MessageBody(CountTokensBody):
    """The body of `/v1/messages`."""

    max_tokens: Integer = Field(ge=0)

    def to_request(self, warnings: list[str]) -> InferenceRequest:
        if any(block.get("type") == "tool_use" for block in self.messages[-1].content):
            raise unsupported("messages ends with a tool_use; send its tool_result too", "messages")
        return super().to_request(warnings)


def parse_count_body(fields: dict[str, Any]) -> CountTokensBody:
    return parse_body(CountTokensBody, fields, _IGNORED_FIELDS, _UNSUPPORTED)


def parse_message_body(fields: dict[str, Any]) -> MessageBody:
    if fields.get("service_tier") == "standard_only":
        fields = fields | {"service_tier": "default"}
    return parse_body(MessageBody, fields, _IGNORED_FIELDS, _UNSUPPORTED)
