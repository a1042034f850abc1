"""Parses a request's body. Each parameter is honoured, refused, or has no bearing on the output."""

from typing import Annotated, Any

from pydantic import Field

from tercet_gateway.http.common import parameters
from tercet_gateway.http.common.body import Integer, NeutralValues, StrictModel, parse_body
from tercet_gateway.http.common.parameters import MAX_MESSAGES, MAX_STOPS, Stop
from tercet_gateway.http.common.prompts import prompts_validator
from tercet_gateway.http.common.tools import MAX_TOOLS
from tercet_gateway.http.completions.history import CompletionMessage
from tercet_gateway.http.completions.tools import ResponseFormat, read_choice, read_tools
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.text.model import Prompt
from tercet_gateway.text.normalise import normalise
from tercet_gateway.types.errors import invalid, unsupported

MAX_CHOICES = 128
_DEFAULT_COMPLETION_TOKENS = 16

_UNSUPPORTED: NeutralValues = {
    # Each has the neutral values that are accepted, since clients often send them by default.
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "suffix": ("",),
    # Clients that were written for vLLM send these.
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "use_beam_search": (False,),
}
_ONLY_FOR_CHAT: NeutralValues = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "reasoning_effort": ("none",),
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
}


class _StreamOptions(StrictModel):
    """The `stream_options` of a request."""

    include_usage: bool = False
    # These only add to each chunk: padding, and vLLM's running counts.
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class _CompletionBodyBase(parameters.GenerationBody):
    """The fields that chat completions and text completions share."""

    stream_options: _StreamOptions = _StreamOptions()
    n: Integer = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    stop: list[Stop] = Field(default_factory=list, max_length=MAX_STOPS, fail_fast=True)
    ignore_eos: bool = False
    prompt_cache_options: parameters.PromptCacheOptions = parameters.PromptCacheOptions()

    def _to_request(self, top_logprobs: int | None, **prompt: Any) -> InferenceRequest:
        limit = self.max_completion_tokens or self.max_tokens
        return InferenceRequest(
            model=self.model,
            sampling=self.sampling(top_logprobs),
            n=self.n,
            max_tokens=0 if self.prompt_cache_options.prewarm else limit,
            stops=self.stop,
            ignore_eos=self.ignore_eos,
            **prompt,
        )


class ChatBody(_CompletionBodyBase, parameters.TemplatedBody):
    """The body of `/v1/chat/completions`."""

    messages: list[CompletionMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=parameters.MAX_TOP_LOGPROBS)
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: parameters.Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def to_request(self, warnings: list[str]) -> InferenceRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        given = [message.read(f"messages[{at}]", warnings) for at, message in enumerate(self.messages)]
        tools, wanted = read_tools(self.tools, warnings), self.response_format
        inference = self._to_request(
            self.top_logprobs if self.logprobs else None,
            messages=normalise(given, warnings),
            tools=tools,
            tool_choice=read_choice(self.tool_choice, tools, parallel=self.parallel_tool_calls),
            schema=wanted.to_schema(),
            schema_description=wanted.json_schema.description if wanted.json_schema else "",
            template_options=self.template_options(self.reasoning_effort),
        )
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message, and true without"
            raise unsupported(message, "add_generation_prompt")
        return inference.continuing("continue_final_message") if self.continue_final_message else inference


class CompletionBody(_CompletionBodyBase):
    """The body of `/v1/completions`."""

    prompt: Annotated[list[Prompt], prompts_validator(MAX_CHOICES)]
    logprobs: Integer | None = Field(None, ge=0, le=parameters.MAX_TOP_LOGPROBS)
    max_tokens: Integer | None = Field(_DEFAULT_COMPLETION_TOKENS, ge=0)
    echo: bool = False

    def to_request(self, warnings: list[str]) -> InferenceRequest:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise invalid(f"n times the number of prompts must be at most {MAX_CHOICES}", "n")
        return self._to_request(self.logprobs, prompts=self.prompt, echo=self.echo)


def parse_request(kind: type[ChatBody | CompletionBody], fields: dict[str, Any]) -> ChatBody | CompletionBody:
    # With best_of equal to n, every choice is returned, so it changes nothing.
    neutral = _UNSUPPORTED | {"best_of": (1, fields.get("n"))}
    neutral |= {"echo": (False,)} if kind is ChatBody else _ONLY_FOR_CHAT
    if isinstance(stop := fields.get("stop"), str):
        fields = fields | {"stop": [stop]}
    return parse_body(kind, fields, parameters.OPENAI_IGNORED_FIELDS, neutral)
