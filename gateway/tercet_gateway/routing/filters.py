"""The rules that exclude decode workers. `FILTERS` lists them."""

from tercet_gateway.routing.query import RoutingQuery, UnschedulableReason
from tercet_gateway.routing.worker_state import WorkerState


def serves_model(query: RoutingQuery, worker: WorkerState) -> bool:
    request = query.request
    return worker.can_decode(request) and (not request.images or worker.models[query.model].images)


def supports_grammar(query: RoutingQuery, worker: WorkerState) -> bool:
    return not query.request.grammar or worker.models[query.model].grammars


def supports_prompt_logprobs(query: RoutingQuery, worker: WorkerState) -> bool:
    return not query.request.prompt_logprobs or worker.models[query.model].prompt_logprobs


def fits_context(query: RoutingQuery, worker: WorkerState) -> bool:
    request = query.request
    least = 0 if request.embedding else len(query.output) + 1
    needed = len(request.prompt) + (least if request.max_tokens is None else request.max_tokens)
    return worker.models[query.model].context(flex=query.flex) >= needed


def has_no_other_last_retry(query: RoutingQuery, worker: WorkerState) -> bool:
    """Two sequences on their last retry never share a worker, since one of them may be what crashes workers.

    But an interactive one does not wait for a flex one, which may take long.
    """
    taken = worker.inflight.has_last_retry or (query.flex and worker.inflight_flex.has_last_retry)
    return not (query.on_last_retry and taken)


FILTERS = (
    (serves_model, UnschedulableReason.NO_WORKER),
    (supports_grammar, UnschedulableReason.NO_GRAMMARS),
    (supports_prompt_logprobs, UnschedulableReason.NO_PROMPT_LOGPROBS),
    (fits_context, UnschedulableReason.TOO_LONG),
    (has_no_other_last_retry, UnschedulableReason.NO_ROOM),
)
"""In the order in which they run, each with the reason to give if it leaves no worker."""
