"""OpenAI's requests. Each parameter is honoured, has no bearing on the answer, or is refused."""

import json
import secrets
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BeforeValidator, ConfigDict, FailFast, Field, PlainValidator

from tercet_gateway.errors import invalid, quoted, unsupported
from tercet_gateway.gateway import Question
from tercet_gateway.http.body import Body, parse
from tercet_gateway.request import Sampling
from tercet_gateway.text.model import Prompt
from tercet_gateway.text.template import Message

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
_DEFAULT_COMPLETION_TOKENS = 16

_WITHOUT_EFFECT = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "parallel_tool_calls"),
        "kv_transfer_params",  # It would tell a vLLM server which host to connect to.
    }
)
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # Each with the values that ask for nothing, which clients often send by default.
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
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


def _whole(value: object) -> object:
    """Some clients' languages write every number with a fraction."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_whole)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _Lenient(Body):
    """Clients send replies back as history, with whatever fields their SDK added."""

    model_config = ConfigDict(extra="ignore")


class _Function(_Lenient):
    name: str
    arguments: str = "{}"


class _ToolCall(_Lenient):
    id: str
    type: Literal["function"] = "function"
    function: _Function

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = pydantic_core.from_json(self.function.arguments or "{}")
        except ValueError:
            arguments = self.function.arguments
        return {
            "id": self.id,
            "type": self.type,
            "function": {"name": self.function.name, "arguments": arguments},
        }


class _Message(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, PlainValidator(_text)] | None = None
    refusal: str | None = None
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
            "tool_calls": [call.for_template() for call in self.tool_calls],
        }
        required = {"role": self.role, "content": self.content or self.refusal or ""}
        return required | {key: value for key, value in optional.items() if value}


class _StreamOptions(_Lenient):
    include_usage: bool = False


class Common(Body):
    model: str
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Whole = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Whole | None = Field(None, ge=1)
    max_completion_tokens: Whole | None = Field(None, ge=1)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_as_list)] = (
        Field(default_factory=list)
    )
    ignore_eos: bool = False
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

    def _question(self, top_logprobs: int | None, **prompt: Any) -> Question:
        sampling = Sampling(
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
        return Question(
            model=self.model,
            sampling=sampling,
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stops=self.stop,
            ignore_eos=self.ignore_eos,
            flex=self.service_tier == "flex",
            **prompt,
        )


class ChatBody(Common):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def question(self) -> Question:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template(f"messages[{i}]") for i, message in enumerate(self.messages)]
        return self._question(self.top_logprobs if self.logprobs else None, messages=messages)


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
    kept, known = {}, len(kind.model_fields)
    for name, value in fields.items():
        if name == "best_of" and value == fields.get("n"):
            continue  # The best n of n are all of them.
        if name in _UNSUPPORTED:
            _refuse_unless_neutral(name, value)
        elif name not in _WITHOUT_EFFECT and value is not None:
            kept[name] = value
            if len(kept) > known:
                break  # One is unknown already, and there could be millions more.
    return parse(kind, kept)


def _refuse_unless_neutral(name: str, value: object) -> None:
    neutral = _UNSUPPORTED[name]
    if value is not None and value not in neutral:
        allowed = "".join(f", or send {json.dumps(option)}" for option in neutral[:1])
        raise unsupported(f"{name} is not supported; leave it out{allowed}", name)
