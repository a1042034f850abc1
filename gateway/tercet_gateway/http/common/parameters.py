"""The parameters and limits that the APIs have in common."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field, PlainValidator

from tercet_gateway.http.common.body import Integer, StrictModel
from tercet_gateway.http.common.state import GATEWAY, TENANT
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.text.prompt.template import TemplateOptions
from tercet_gateway.types.errors import quoted
from tercet_gateway.types.request import MAX_LOGIT_BIAS, SamplingParams

MAX_MESSAGES = 10_000
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_TEMPLATE_VARIABLES = 64

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

OPENAI_IGNORED_FIELDS = {
    *("user", "safety_identifier", "metadata", "store", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
    "kv_transfer_params",  # It would tell a vLLM server which host to connect to.
}


def _biases(value: object) -> dict[int, float]:
    if not isinstance(value, dict) or len(value) > MAX_BIASES:
        raise ValueError(f"must be an object with at most {MAX_BIASES} entries")
    for token, bias in value.items():
        if not (token.isascii() and token.isdigit() and len(token) <= 10):
            raise ValueError(f"{quoted(token)} is not a token id")
        if type(bias) not in (int, float) or not -MAX_LOGIT_BIAS <= bias <= MAX_LOGIT_BIAS:
            raise ValueError(
                f"the bias of {token} must be a number from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}"
            )
    return {int(token): float(bias) for token, bias in value.items()}


Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class PromptCacheOptions(StrictModel):
    """OpenAI's `prompt_cache_options`. Every prompt is cached, so only `prewarm` has an effect."""

    prewarm: bool = False
    mode: object = None
    ttl: object = None


class GenerationBody(StrictModel):
    """The fields of every generation request: the model, the service tier and the sampling parameters."""

    model: str
    stream: bool = False
    service_tier: Literal["auto", "default", "flex", "priority", "scale", "fast", "ultrafast"] = "auto"
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Integer = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, float], PlainValidator(_biases)] = Field(default_factory=dict)

    def sampling(self, top_logprobs: int | None) -> SamplingParams:
        return SamplingParams(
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
            chosen=frozenset(self.model_fields_set),
        )


class TemplatedBody(GenerationBody):
    """A generation request whose prompt comes from a chat template."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, max_length=MAX_TEMPLATE_VARIABLES)

    def template_options(self, effort: Effort | None, *, thinking: bool | None = None) -> TemplateOptions:
        """Without `thinking`, any effort but `none` turns reasoning on. The client's variables win."""
        if thinking is None and effort:
            thinking = effort != "none"
        if isinstance(chosen := self.chat_template_kwargs.get("enable_thinking"), bool):
            thinking = chosen
        level = None if effort == "none" else effort
        return TemplateOptions(self.chat_template_kwargs, thinking=thinking, effort=level)


def with_service_tier(
    inference: InferenceRequest, body: GenerationBody, request: web.Request
) -> InferenceRequest:
    """Marks a request as flex if its body says so, or says `auto` and its tenant's default is flex."""
    flex = body.service_tier == "flex"
    if body.service_tier == "auto":
        flex = request[TENANT] in request.app[GATEWAY].settings.flex_tenants
    return replace(inference, flex=True) if flex else inference
