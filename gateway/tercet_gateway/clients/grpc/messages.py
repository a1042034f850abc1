"""Converts between the gateway's types and the worker protocol's messages."""

from collections.abc import Sequence

from tercet_core.settings.process import WorkerRole
from tercet_gateway.routing.query import Route
from tercet_gateway.routing.worker_state import ServedModel, WorkerState
from tercet_gateway.types.errors import invalid, too_long
from tercet_gateway.types.request import (
    EngineRequest,
    FinishReason,
    GenerationListener,
    Logprobs,
    ModelRevision,
    PrefillReport,
)
from tercet_proto.v1 import worker_pb2 as pb

ROLES: dict[WorkerRole, int] = {"prefill": pb.ROLE_PREFILL, "decode": pb.ROLE_DECODE}
_FINISHES: dict[int, FinishReason | None] = {pb.FINISH_UNSPECIFIED: None, pb.FINISH_LENGTH: "length"}
_SCORING_ROOM_TOKENS = 2048
"""Several steps' worth, since each scored token is a sample, and a step has few of those."""


def worker_state(role: WorkerRole, address: str, info: pb.WorkerInfo) -> WorkerState:
    models = {
        model.name: ServedModel(
            ModelRevision(model.source, model.revision or None),
            model.fingerprint,
            model.max_tokens,
            max_flex_tokens=model.max_flex_tokens,
            grammars=model.grammars,
            prompt_logprobs=model.prompt_logprobs,
        )
        for model in info.models
    }
    room = info.prefill_room_tokens if role == "prefill" else _SCORING_ROOM_TOKENS
    return WorkerState(role, address, info.instance, models, room)


def record_load(state: WorkerState, load: pb.Load) -> None:
    state.reported_sequences = load.running + load.waiting
    state.reported_waiting = load.waiting
    state.reported_tokens = load.pending_tokens
    state.used_page_share = load.used_pages / (load.total_pages or 1)
    state.reported_flex = load.flex_running + load.flex_waiting
    state.absent_models = load.absent_models[:]


def start_message(sequence_id: int, request: EngineRequest, output: Sequence[int], route: Route) -> pb.Start:
    sampling, prefill, source = request.sampling, route.prefill, route.source
    return pb.Start(
        id=sequence_id,
        model=request.model,
        tenant=request.tenant,
        prompt=request.prompt,
        output=output,
        max_tokens=route.decode.output_limit(request),
        stop_tokens=request.stop_tokens,
        tpot_seconds=request.tpot_seconds or 0,
        flex=request.flex,
        grammar=request.grammar.source if request.grammar else "",
        prompt_logprobs=request.prompt_logprobs,
        trace=pb.Trace(request_id=request.trace.request_id, parent=request.trace.parent),
        prefill=_peer(prefill) if prefill else None,
        source=pb.Source(peer=_peer(source.worker), pages=source.pages) if source else None,
        sampling=pb.Sampling(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            seed=sampling.seed,
            choice=request.choice,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=sampling.logit_bias,
            top_logprobs=sampling.top_logprobs,
        ),
    )


def _peer(worker: WorkerState) -> pb.Peer:
    return pb.Peer(address=worker.address, instance=worker.instance)


def deliver(event: pb.Event, finish: int, listener: GenerationListener) -> None:
    """Passes on all of an event but its failure. `finish` is `event.finish`, which is slow to read."""
    if event.HasField("prompt"):
        prompt = event.prompt
        report = PrefillReport(prompt.cached_tokens, prompt.transferred_tokens, prompt.queue_seconds)
        listener.on_prefill_done(report)
    if event.prompt_logprobs:
        listener.on_prompt_logprobs([_logprobs(entry) for entry in event.prompt_logprobs])
    tokens = event.tokens[:]  # A list is several times quicker to walk.
    if tokens or finish:
        logprobs = [_logprobs(entry) for entry in event.logprobs] if event.logprobs else ()
        listener.on_tokens(tokens, logprobs, _FINISHES.get(finish, "stop"))


def _logprobs(entry: pb.Logprobs) -> Logprobs:
    return Logprobs(entry.logprob, list(zip(entry.top_tokens, entry.top_logprobs, strict=False)))


def deliver_failure(failure: pb.Failure, listener: GenerationListener) -> None:
    if failure.code == pb.Failure.CODE_INVALID:
        listener.on_error(invalid(failure.message))
    elif failure.code == pb.Failure.CODE_TOO_LONG:
        listener.on_error(too_long(failure.message))
    else:
        listener.on_worker_lost(failure.message)
