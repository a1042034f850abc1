"""Converts between the gateway's types and vLLM's bodies. A malformed reply raises one of `MALFORMED`."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.settings.process import WorkerRole
from tercet_gateway.routing.worker_state import ServedModel, WorkerCapabilities, WorkerState
from tercet_gateway.types.errors import unsupported
from tercet_gateway.types.request import MAX_LOGIT_BIAS, EngineRequest, Logprobs, ModelRevision, PrefillReport
from tercet_proto.keys import PAGE_TOKENS, root_key

Json = Mapping[str, Any]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)

MAX_BIASES = 1024
"""vLLM's API accepts more logit biases, but its model runner then raises in the middle of a step."""
_ROOM_TOKENS = 16_384
"""Two of vLLM's default batches on a large GPU: the one that runs and the next."""
_SLICE_TOKENS = 128
_GREEDY_BELOW = 1e-5
_MIN_TEMPERATURE = 0.01
"""vLLM silently raises a lower temperature to this."""
CAPABILITIES = WorkerCapabilities(
    reports_cache=False,
    report_lag_seconds=0.5,
    serves_peers=False,
    has_instance_id=False,
    preempts_flex=False,
    kv_transports=frozenset({"nixl"}),
)
"""A server's cache reports, if it has any, change these."""
_SEQUENCE_METRICS = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_LOAD_METRICS = ("vllm:num_requests_", "vllm:kv_cache_usage_perc", "vllm:cache_config_info")
"""Only these lines are parsed. The page's histograms would hold up the event loop at every poll."""


def worker_state(role: WorkerRole, address: str, models: Json, version: Json) -> WorkerState:
    """Requests name a model or an adapter by its identity, so a different server refuses them."""
    cards = [(card, it) for card in models["data"] if (it := VllmIdentity.from_name(card["id"]))]
    base = next((card for card, identity in cards if not identity.adapter), None)
    if base is None:
        raise ValueError("none of its served model names was made by Tercet")
    served = {}
    for card, identity in cards:
        revision = ModelRevision(identity.source, identity.revision or None, identity.adapter)
        # vLLM shares no KV between two names of one adapter.
        fingerprint = _digest(*revision, identity.name if identity.adapter else None)
        pairing = _digest(identity.pairing, None if identity.any_version else version["version"])
        served[identity.name] = ServedModel(
            revision,
            fingerprint,
            int(base["max_model_len"]),
            pairing,
            images=identity.images,
            task=identity.task,
            alias=card["id"],
        )
    return WorkerState(role, address, base["id"], served, _ROOM_TOKENS, CAPABILITIES)


def record_load(state: WorkerState, metrics: str) -> None:
    """Reads vLLM's `/metrics` page, which has a sample of each gauge for each data-parallel engine."""
    gauges: dict[str, list[float]] = {}
    cache_tokens, by_engine = 0, Counter[str]()
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(_LOAD_METRICS))
    samples = (it for family in text_string_to_metric_families(lines) for it in family.samples)
    for name, labels, value, *_ in samples:
        if name == "vllm:cache_config_info":  # Each engine's sample counts the blocks of all engines.
            sizes = (labels.get(label, "") for label in ("num_gpu_blocks", "block_size"))
            cache_tokens = max(cache_tokens, math.prod(int(it) if it.isdigit() else 0 for it in sizes))
        elif labels.get("reason") in (None, "capacity"):  # Waiting for a handoff shows no lack of room.
            gauges.setdefault(name.removeprefix("vllm:"), []).append(value)
        if name in _SEQUENCE_METRICS:
            by_engine[labels.get("engine", "")] += int(value)
    for rank, engine in enumerate(state.engines):
        engine.sequences = by_engine[str(rank)]
    waiting, usage = gauges.get("num_requests_waiting", []), gauges.get("kv_cache_usage_perc", [0.0])
    state.reported_sequences = by_engine.total()
    state.reported_waiting = int(sum(gauges.get("num_requests_waiting_by_reason", waiting)))
    state.used_page_share = sum(usage) / len(usage)
    state.takes_logit_bias = "vllm:spec_decode_num_drafts" not in metrics  # Speculation rules it out.
    if cache_tokens:
        # Offloading copies blocks as they are computed, so the larger tier has all that the smaller has.
        identity = VllmIdentity.from_name(state.instance)
        tokens = max(cache_tokens, identity.warm_tokens if identity else 0)
        state.prefix_index.capacity = tokens // PAGE_TOKENS


def prefill_body(request: EngineRequest, output: Sequence[int], worker: WorkerState) -> Json:
    unset = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    return _prompt(request, output, worker) | {
        "max_tokens": 1,
        "temperature": 0,
        "ignore_eos": True,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, **unset},
    }


def read_prefill(reply: Json) -> tuple[Json, PrefillReport]:
    """vLLM does not say how much decode pulled, so only what prefill had to compute counts as transferred."""
    params = reply["kv_transfer_params"]
    if not params or not params["remote_block_ids"]:
        raise ValueError("it offered no KV")
    cached = cached_tokens(reply["usage"])
    return params, PrefillReport(cached, reply["usage"]["prompt_tokens"] - cached, 0.0)


def with_earlier_penalties(request: EngineRequest, output: Sequence[int]) -> EngineRequest:
    """A resumed sequence's output is part of its prompt, which vLLM leaves out of two of its penalties.

    So each of those tokens gets its penalty as a bias, the most frequent first.
    """
    sampling = request.sampling
    if not (output and (sampling.presence_penalty or sampling.frequency_penalty)):
        return request
    biases = dict(sampling.logit_bias)
    for token, count in Counter(output).most_common():
        if token in biases or len(biases) < MAX_BIASES:
            penalty = sampling.presence_penalty + count * sampling.frequency_penalty
            biases[token] = max(-MAX_LOGIT_BIAS, min(MAX_LOGIT_BIAS, biases.get(token, 0) - penalty))
    return replace(request, sampling=replace(sampling, logit_bias=biases))


def decode_body(request: EngineRequest, output: Sequence[int], worker: WorkerState) -> Json:
    """Every setting is spelt out, since the model's generation_config.json would fill in the others."""
    sampling = request.sampling
    # vLLM refuses a top_p of 0, and with a top_k of 1 it draws among tokens that tie.
    greedy = sampling.temperature < _GREEDY_BELOW or sampling.top_p == 0 or sampling.top_k == 1
    if not greedy and sampling.temperature < _MIN_TEMPERATURE:
        raise unsupported(f"on vLLM, temperature must be 0 or at least {_MIN_TEMPERATURE}", "temperature")
    grammar = {"structured_outputs": {"grammar": request.grammar.source}} if request.grammar else {}
    return _prompt(request, output, worker) | {
        **grammar,
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "max_tokens": worker.output_limit(request) - len(output),
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_tokens),
        "seed": _seed(request, len(output)),
        "temperature": 0 if greedy else sampling.temperature,
        "top_p": sampling.top_p or 1.0,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "logprobs": sampling.top_logprobs,
        "echo": request.prompt_logprobs,
    }


def read_logprobs(choice: Json, count: int | None) -> list[Logprobs]:
    """vLLM lists the sampled token among the likeliest even if it is not one of them."""
    if count is None or not choice["token_ids"]:
        return []
    scores = choice["logprobs"]
    rows = zip(choice["token_ids"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    return [Logprobs(logprob, _likeliest(top, count)) for _, logprob, top in rows]


def take_prompt_logprobs(choice: Json, request: EngineRequest) -> Iterator[list[Logprobs]]:
    """With `echo`, the first chunk's lists begin with the prompt. Removes that, and yields it in slices."""
    scores, length, count = choice["logprobs"], len(request.prompt), request.sampling.top_logprobs or 0
    rows = zip(scores["token_logprobs"][1:length], scores["top_logprobs"][1:length], strict=True)
    del scores["token_logprobs"][:length], scores["top_logprobs"][:length]
    while part := [Logprobs(logprob, _likeliest(top, count)) for logprob, top in islice(rows, _SLICE_TOKENS)]:
        yield part


def cached_tokens(usage: Json) -> int:
    return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _likeliest(top: Mapping[str, float], count: int) -> list[tuple[int, float]]:
    ranked = sorted(top.items(), key=lambda item: -item[1])
    return [(int(name.removeprefix("token_id:")), logprob) for name, logprob in ranked[:count]]


def request_fields(request: EngineRequest, worker: WorkerState) -> dict[str, Any]:
    """What every call for a client's request has.

    The salt keeps tenants apart. It is the root of the page keys, so the server can work those out.
    """
    served = worker.models[request.model]
    salt = root_key(served.fingerprint, request.tenant).hex()
    priority = {"priority": 1} if request.flex else {}  # The lower goes first, and the default is 0.
    return {"model": served.alias, "cache_salt": salt, **priority}


def _prompt(request: EngineRequest, output: Sequence[int], worker: WorkerState) -> dict[str, Any]:
    images = {"images": request.images} if request.images else {}  # `VllmApi` then takes another route.
    return request_fields(request, worker) | {"prompt": [*request.prompt, *output], **images}


def _seed(request: EngineRequest, generated: int) -> int | None:
    """Other choices get draws of their own, and a resumed sequence does not repeat its first ones."""
    seed = request.sampling.seed
    if not request.sampling.seeded:
        return None  # vLLM samples a batch faster when no row has a generator of its own.
    if request.choice or generated or seed >= 2**63:
        return int.from_bytes(_digest(seed, request.choice, generated)[:8]) >> 1
    return seed


def _digest(*parts: str | int | None) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()
