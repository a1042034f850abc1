"""Parses a request's body. Each parameter is honoured, refused, or has no bearing on the output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from tercet_gateway.http.common import parameters
from tercet_gateway.http.common.body import Integer, Json, NeutralValues, StrictModel, parse, parse_body
from tercet_gateway.http.common.tools import ANY_OBJECT, MAX_TOOLS
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.normalise import normalise
from tercet_gateway.text.tools import JsonSchema
from tercet_gateway.types.errors import invalid, unsupported

MAX_METADATA_PAIRS = 16

_IGNORED_HERE = {"stream_options", "storage_routing", "access_programs", "image"}
_IGNORED_FIELDS = parameters.OPENAI_IGNORED_FIELDS - {"metadata"} | _IGNORED_HERE
_UNSUPPORTED: NeutralValues = {
    "background": (False,),
    "background_options": (),
    "context_management": ([],),
    "moderation": (),
    "prompt": (),
    "truncation": ("disabled",),
}

_Includable = Literal[
    "code_interpreter_call.outputs",
    "message.output_text.logprobs",
    # These have no effect. Reasoning is returned as plain text, and the other items are never produced.
    "reasoning.encrypted_content",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]
_Summary = Literal["auto", "concise", "detailed"]
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _TextFormat(StrictModel):
    """The `text.format` of a request."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str = ""
    body: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def to_schema(self, param: str) -> JsonSchema | None:
        if (self.type == "json_schema") != (self.body is not None):
            raise invalid(f'{param} needs both "type": "json_schema" and a schema', f"{param}.schema")
        if self.body is not None:
            return JsonSchema(self.body, f"{param}.schema", self.strict)
        return JsonSchema(ANY_OBJECT, param) if self.type == "json_object" else None


class _TextConfig(StrictModel):
    """The `text` of a request."""

    format: _TextFormat = _TextFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"


class _ReasoningConfig(StrictModel):
    """The `reasoning` of a request."""

    effort: parameters.Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    summary: _Summary | None = None
    generate_summary: _Summary | None = None


class _ConfigurationUpdate(StrictModel):
    """An input item that changes settings from there on. `ActiveTools` reads its `tools`."""

    type: str
    id: str | None = None
    reasoning: _ReasoningConfig = _ReasoningConfig()
    text: _TextConfig = _TextConfig()
    tools: object = None


class _ResponseCacheOptions(parameters.PromptCacheOptions):
    """`prompt_cache_options`, which in this API may also ask for diagnostics. That is ignored."""

    comparison_response_id: object = None


class ResponseBody(parameters.TemplatedBody):
    """The body of `/v1/responses`."""

    input: list[Any] = Field(min_length=1, max_length=parameters.MAX_MESSAGES)
    instructions: str | None = None
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Integer | None = Field(None, ge=1)
    max_tool_calls: Integer | None = Field(None, ge=0)
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    include: list[_Includable] = Field(default_factory=list, max_length=64, fail_fast=True)
    top_logprobs: Integer = Field(0, ge=0, le=parameters.MAX_TOP_LOGPROBS)
    metadata: _Metadata = Field(default_factory=dict, max_length=MAX_METADATA_PAIRS)
    client_metadata: Json = Field(default_factory=dict)
    prompt_cache_options: _ResponseCacheOptions = _ResponseCacheOptions()
    _format_param: str = "text.format"

    def updated(self) -> Self:
        """Returns a copy with the settings that hold after the input's `configuration_update` items."""
        text, reasoning, format_param = self.text, self.reasoning, self._format_param
        for index, item in enumerate(self.input):
            if isinstance(item, dict) and item.get("type") == "configuration_update":
                update = parse(_ConfigurationUpdate, item, f"input[{index}]")
                text = text.model_copy(update=_set_fields(update.text))
                reasoning = reasoning.model_copy(update=_set_fields(update.reasoning))
                if "format" in update.text.model_fields_set:
                    format_param = f"input[{index}].text.format"
        body = self.model_copy(update={"text": text, "reasoning": reasoning})
        body._format_param = format_param
        return body

    def to_request(self, history: Sequence[ChatMessage], warnings: list[str]) -> InferenceRequest:
        """The result has no tools yet."""
        if self.text.verbosity != "medium":
            warnings.append("text.verbosity has no effect")
        if self.reasoning.summary or self.reasoning.generate_summary:
            warnings.append("reasoning.summary has no effect: reasoning comes whole, in its item's content")
        if self.reasoning.context == "current_turn":
            history = _without_earlier_reasoning(history)
        instructions = [ChatMessage("system", (self.instructions,))] if self.instructions else []
        if not (messages := normalise([*instructions, *history], warnings)):
            raise invalid("input has no message", "input")
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return InferenceRequest(
            model=self.model,
            sampling=self.sampling(self.top_logprobs if scored else None),
            messages=messages,
            max_tokens=0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            schema=self.text.format.to_schema(self._format_param),
            schema_description=self.text.format.description,
            template_options=self.template_options(self.reasoning.effort),
        )

    def settings_in_use(self) -> Json:
        """`text` and `reasoning` as a response shows them, without the hints that had no effect."""
        chosen = self.text.format.model_dump(by_alias=True, exclude_unset=True)
        reasoning = {"effort": self.reasoning.effort, "context": self.reasoning.context, "summary": None}
        return {"text": {"format": {"type": "text"} | chosen}, "reasoning": reasoning}


def _set_fields(settings: StrictModel) -> Json:
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def _without_earlier_reasoning(history: Sequence[ChatMessage]) -> list[ChatMessage]:
    asked = max((at for at, it in enumerate(history) if it.role == "user"), default=0)
    earlier = (replace(it, reasoning="") for it in history[:asked])
    return [*(it for it in earlier if it != ChatMessage("assistant")), *history[asked:]]


def parse_response_body(fields: dict[str, Any]) -> ResponseBody:
    for name in ("previous_response_id", "conversation"):
        if fields.get(name) is not None:
            message = f"responses are not stored, so {name} cannot be used; send the history in input instead"
            raise unsupported(message, name)
    if isinstance(text := fields.get("input"), str):
        fields = fields | {"input": [{"role": "user", "content": text}]}
    return parse_body(ResponseBody, fields, _IGNORED_FIELDS, _UNSUPPORTED).updated()
