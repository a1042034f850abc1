"""OpenAI's requests. Each parameter is honoured, has no bearing on the answer, or is refused."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, Field, PlainValidator

from tercet_gateway.errors import invalid, quoted, unsupported
from tercet_gateway.http.body import Body, Lenient, Whole, parse_known
from tercet_gateway.http.chat_tools import ChatTool, ResponseFormat, read_choice, read_tools
from tercet_gateway.http.tool_rules import MAX_TOOLS
from tercet_gateway.question import Question
from tercet_gateway.request import Sampling
from tercet_gateway.text.model import Prompt
from tercet_gateway.text.template import Message, call_message

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
_DEFAULT_COMPLETION_TOKENS = 16

WITHOUT_EFFECT = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        "kv_transfer_params",  # It would tell a vLLM server which host to connect to.
    }
)
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # Each with the values that ask for nothing, which clients often send by default.
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "echo": (False,),
    "suffix": ("",),
    # Clients that were written for vLLM send these.
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "use_beam_search": (False,),
}
_ONLY_FOR_CHAT: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "reasoning_effort": ("none",),
}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("must be a string or a list of parts")
    texts = []
    for part in content:
        kind = part.get("type")
        if kind not in ("text", "refusal"):
            raise ValueError(f"parts of type {quoted(str(kind))} are not supported; only text is")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs the string '{kind}'")
        texts.append(part[kind])
    return "\n".join(texts)


def _prompts(value: object) -> list[Prompt]:
    if _is_prompt(value):
        value = [value]
    if not isinstance(value, list) or len(value) > MAX_CHOICES or not all(map(_is_prompt, value)):
        raise ValueError(f"must be a string, a list of token ids, or a list of up to {MAX_CHOICES} of those")
    return value


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


def _biases(value: object) -> dict[int, float]:
    if not isinstance(value, dict) or len(value) > MAX_BIASES:
        raise ValueError(f"must be an object with at most {MAX_BIASES} entries")
    for token, bias in value.items():
        if not (token.isascii() and token.isdigit() and len(token) <= 10):
            raise ValueError(f"{quoted(token)} is not a token id")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise ValueError(f"the bias of {token} must be a number from -100 to 100")
    return {int(token): float(bias) for token, bias in value.items()}


Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _Function(Lenient):
    name: str
    arguments: str = "{}"


class _ToolCall(Lenient):
    id: str
    type: Literal["function"] = "function"
    function: _Function


class _Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, PlainValidator(_text)] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[_ToolCall], FailFast()] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: object = None
    audio: object = None
    # Other servers' fields for pictures, and for a reply to be continued. Either would change the answer.
    images: object = None
    prefix: object = None
    partial: object = None

    def for_template(self, param: str) -> Message:
        for name in ("function_call", "audio", "images", "prefix", "partial"):
            if getattr(self, name) not in (None, False, []):
                raise unsupported(f"{name} in a message is not supported", f"{param}.{name}")
        if self.content is None and self.role != "assistant":
            raise invalid(f"a {self.role} message needs content", f"{param}.content")
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                call_message(it.id, it.function.name, it.function.arguments) for it in self.tool_calls
            ],
            "reasoning_content": self.reasoning_content,
        }
        required = {"role": self.role, "content": self.content or self.refusal or ""}
        return required | {key: value for key, value in optional.items() if value}


class _StreamOptions(Lenient):
    include_usage: bool = False


class Sampled(Body):
    """What every request for tokens has."""

    model: str
    stream: bool = False
    service_tier: Literal["auto", "default", "flex", "priority", "scale"] = "auto"
    seed: Whole | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Whole = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, float], PlainValidator(_biases)] = Field(default_factory=dict)

    def is_flex(self, *, by_default: bool) -> bool:
        return by_default if self.service_tier == "auto" else self.service_tier == "flex"

    def sampling(self, top_logprobs: int | None) -> Sampling:
        return Sampling(
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            seeded=self.seed is not None,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            top_logprobs=top_logprobs,
        )


class Common(Sampled):
    stream_options: _StreamOptions = _StreamOptions()
    n: Whole = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Whole | None = Field(None, ge=1)
    max_completion_tokens: Whole | None = Field(None, ge=1)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_as_list)] = (
        Field(default_factory=list)
    )
    ignore_eos: bool = False

    def _question(self, top_logprobs: int | None, **prompt: Any) -> Question:
        return Question(
            model=self.model,
            sampling=self.sampling(top_logprobs),
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stops=self.stop,
            ignore_eos=self.ignore_eos,
            **prompt,
        )


class ChatBody(Common):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def question(self) -> Question:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template(f"messages[{i}]") for i, message in enumerate(self.messages)]
        tools = read_tools(self.tools)
        return self._question(
            self.top_logprobs if self.logprobs else None,
            messages=messages,
            tools=tools,
            tool_choice=read_choice(self.tool_choice, tools, parallel=self.parallel_tool_calls),
            schema=self.response_format and self.response_format.wanted(),
            thinking=self.reasoning_effort and self.reasoning_effort != "none",
        )


class CompletionBody(Common):
    prompt: Annotated[list[Prompt], PlainValidator(_prompts)]
    logprobs: Whole | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def question(self) -> Question:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise invalid(f"n times the number of prompts must be at most {MAX_CHOICES}", "n")
        return self._question(
            self.logprobs, prompts=self.prompt, default_max_tokens=_DEFAULT_COMPLETION_TOKENS
        )


def parse_request(kind: type[ChatBody | CompletionBody], fields: dict[str, Any]) -> ChatBody | CompletionBody:
    # The best n of n are all of them.
    neutral = _UNSUPPORTED | {"best_of": (1, fields.get("n"))}
    if kind is ChatBody:
        return parse_known(ChatBody, fields, WITHOUT_EFFECT, neutral)
    return parse_known(CompletionBody, fields, WITHOUT_EFFECT, neutral | _ONLY_FOR_CHAT)
