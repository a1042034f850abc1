"""Converts between protocol messages and the scheduler's types, and validates every number in them."""

import math
from array import array
from collections.abc import Iterable

from tercet_core.runtime.tracing import RequestTrace
from tercet_proto.encodings import choose_format
from tercet_proto.keys import PAGE_TOKENS, page_keys, root_key
from tercet_proto.kv_spec import PageFormat
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Sampled, Sampling
from tercet_workers.scheduling.prompt_scores import PromptScoring
from tercet_workers.scheduling.sequence import DEFAULT_TPOT_SECONDS, Sequence

MAX_TOP_LOGPROBS = 64
_NO_OVERFLOW = "; KV overflow needs the fused back end and a warm or cold tier"


class RefusedRequestError(Exception):
    """A request that this worker does not run, with the protocol's code for the reason."""

    def __init__(self, code: pb.Failure.Code.ValueType, message: str) -> None:
        super().__init__(message)
        self.code = code


def decode_sequence(start: pb.Start, model: pb.ModelInfo) -> Sequence:
    _require(len(start.prompt) > 0, "the prompt is empty")
    _require(start.max_tokens > len(start.output), "max_tokens leaves no room for another token")
    _require(model.grammars or not start.grammar, f"this worker cannot apply a grammar to {model.name}")
    _require(len(start.stop_tokens) > 0 or not start.grammar, "a grammar needs a stop token")
    limit = max(model.max_tokens, model.max_flex_tokens if start.flex else 0)
    lacks_overflow = start.flex and not model.max_flex_tokens
    _require_room(len(start.prompt) + start.max_tokens, limit, _NO_OVERFLOW if lacks_overflow else "")
    return Sequence(
        tokens=_tokens([*start.prompt, *start.output], model),
        prompt_length=len(start.prompt),
        root_key=root_key(model.fingerprint, start.tenant),
        max_tokens=start.max_tokens,
        stop_tokens=frozenset(start.stop_tokens),
        sampling=_sampling(start.sampling, model),
        wants_handoff=start.HasField("prefill"),
        tpot_seconds=start.tpot_seconds if 0 < start.tpot_seconds < math.inf else DEFAULT_TPOT_SECONDS,
        source_pages=start.source.pages,
        flex=start.flex,
        scoring=_scoring(start, model) if start.prompt_logprobs else None,
    )


def prefill_sequence(request: pb.PrefillRequest, model: pb.ModelInfo) -> Sequence:
    _require_pages(request)
    _require_room(len(request.tokens), model.max_tokens)
    tokens, root = _tokens(list(request.tokens), model), root_key(model.fingerprint, request.tenant)
    return Sequence(tokens, len(tokens), root, source_pages=request.source.pages, flex=request.flex)


def paused_sequence(pause: pb.Pause, model: pb.ModelInfo) -> Sequence:
    _require(0 <= pause.seconds < math.inf, "seconds must be 0 or more")
    tokens = _tokens(pause.tokens[: model.max_tokens], model)
    return Sequence(tokens, len(tokens), root_key(model.fingerprint, pause.tenant))


def requested_keys(request: pb.PrefillRequest, model: pb.ModelInfo) -> list[bytes]:
    _require_pages(request)
    return page_keys(root_key(model.fingerprint, request.tenant), _tokens(list(request.tokens), model))


def agreed_format(request: pb.PrefillRequest, model: pb.ModelInfo) -> PageFormat:
    if (chosen := choose_format(model.kv_formats, request.formats)) is None:
        raise RefusedRequestError(pb.Failure.CODE_INVALID, "none of the KV formats asked for is offered here")
    return chosen


def trace_of(message: pb.Trace) -> RequestTrace:
    return RequestTrace(message.request_id, message.parent)


def logprobs_messages(samples: Iterable[Sampled]) -> list[pb.Logprobs]:
    return [
        pb.Logprobs(
            logprob=sample.logprob,
            top_tokens=[token for token, _ in sample.top],
            top_logprobs=[logprob for _, logprob in sample.top],
        )
        for sample in samples
        if sample.logprob is not None
    ]


def _scoring(start: pb.Start, model: pb.ModelInfo) -> PromptScoring | None:
    _require(start.sampling.HasField("top_logprobs"), "prompt_logprobs needs top_logprobs")
    _require(not start.output, "prompt_logprobs cannot be used with output")
    sampling = Sampling(top_logprobs=min(start.sampling.top_logprobs, model.vocabulary_size))
    return PromptScoring(sampling, model.vocabulary_size) if len(start.prompt) > 1 else None


def _sampling(message: pb.Sampling, model: pb.ModelInfo) -> Sampling:
    top_p = message.top_p if message.HasField("top_p") else 1.0
    repetition = message.repetition_penalty if message.HasField("repetition_penalty") else 1.0
    bias = dict(message.logit_bias)
    additions = (message.presence_penalty, message.frequency_penalty, *bias.values())
    _require(0 <= message.temperature < math.inf, "temperature must be 0 or more")
    _require(0 <= top_p <= 1 and 0 <= message.min_p <= 1, "top_p and min_p must be from 0 to 1")
    _require(0 < repetition < math.inf, "repetition_penalty must be above 0")
    _require(all(map(math.isfinite, additions)), "penalties and logit_bias must be finite")
    _require(message.top_logprobs <= MAX_TOP_LOGPROBS, f"top_logprobs must be at most {MAX_TOP_LOGPROBS}")
    _tokens(list(bias), model)
    top_logprobs = min(message.top_logprobs, model.vocabulary_size)
    return Sampling(
        temperature=message.temperature,
        top_p=top_p,
        top_k=min(message.top_k, model.vocabulary_size),
        min_p=message.min_p,
        seed=message.seed,
        choice=message.choice,
        presence_penalty=message.presence_penalty,
        frequency_penalty=message.frequency_penalty,
        repetition_penalty=repetition,
        logit_bias=bias,
        top_logprobs=top_logprobs if message.HasField("top_logprobs") else None,
    )


def _tokens(ids: list[int], model: pb.ModelInfo) -> "array[int]":
    highest = max(ids, default=0)
    _require(highest < model.vocabulary_size, f"token {highest} is not in the vocabulary of {model.name}")
    return array("i", ids)


def _require_pages(request: pb.PrefillRequest) -> None:
    pages, rest = divmod(len(request.tokens), PAGE_TOKENS)
    _require(rest == 0, f"tokens must fill whole pages of {PAGE_TOKENS}")
    _require(request.first_page < pages, f"first_page is {request.first_page}, but there are {pages} pages")


def _require_room(tokens: int, limit: int, why: str = "") -> None:
    if tokens > limit:
        message = f"{tokens} tokens are more than the {limit} that this worker can hold{why}"
        raise RefusedRequestError(pb.Failure.CODE_TOO_LONG, message)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RefusedRequestError(pb.Failure.CODE_INVALID, message)
