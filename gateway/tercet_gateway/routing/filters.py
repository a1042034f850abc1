"""The rules that exclude decode workers. To add one, write a function and list it in `FILTERS`."""

from tercet_gateway.routing.query import RoutingQuery, UnschedulableReason
from tercet_gateway.routing.worker_state import WorkerState


def serves_model(query: RoutingQuery, worker: WorkerState) -> bool:
    return worker.can_decode(query.request)


def supports_grammar(query: RoutingQuery, worker: WorkerState) -> bool:
    return not query.request.grammar or worker.models[query.model].grammars


def fits_context(query: RoutingQuery, worker: WorkerState) -> bool:
    request = query.request
    needed = len(request.prompt) + request.max_tokens if request.max_tokens else query.length + 1
    return worker.models[query.model].context(flex=query.flex) >= needed


def keeps_last_retries_apart(query: RoutingQuery, worker: WorkerState) -> bool:
    """A request that crashes workers also brings its neighbours to their last retry, so these run apart.

    An interactive one does not wait for a flex one, which may take long.
    """
    return not (query.on_last_retry and worker.last_retries & {False, query.flex})


FILTERS = (
    (serves_model, UnschedulableReason.NO_WORKER),
    (supports_grammar, UnschedulableReason.NO_GRAMMARS),
    (fits_context, UnschedulableReason.TOO_LONG),
    (keeps_last_retries_apart, UnschedulableReason.NO_ROOM),
)
"""In the order in which they run, each with the reason to give if it leaves no worker."""
