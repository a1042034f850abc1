"""Requests whose workers a rollout has taken away for good.

A sequence never goes on with other weights than it began with. But until its client has seen any of it, it
can begin again, tokenised anew for the model that now has its name.
"""

import asyncio
import logging
from dataclasses import replace

from tercet_gateway.clients.registry import WorkerRegistry
from tercet_gateway.routing.router import can_decode, decode_workers
from tercet_gateway.serving.model_registry import ModelRegistry
from tercet_gateway.serving.preprocessing import PreprocessedRequest, Preprocessor
from tercet_gateway.serving.request_output import CompletionOutput, RequestOutput
from tercet_gateway.types.errors import RequestError, internal
from tercet_gateway.types.request import EngineRequest

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.2


async def restart_stranded(
    answers: dict[RequestOutput, Preprocessor], models: ModelRegistry, registry: WorkerRegistry
) -> None:
    """Sweeps, since workers, settings, tokenizers and the sequences themselves all change the verdict."""
    while answers:
        await asyncio.sleep(_SWEEP_SECONDS)
        for answer, tokenise_for in list(answers.items()):
            try:
                await _restart_choices(answer, tokenise_for, models, registry)
            except RequestError as error:
                answer.fail(error)
            except Exception:
                log.exception("cannot move a request to another model")
                answer.fail(internal())


async def _restart_choices(
    answer: RequestOutput, tokenise_for: Preprocessor, models: ModelRegistry, registry: WorkerRegistry
) -> None:
    tokenised: PreprocessedRequest | None = None
    for choice in answer.choices:
        if not _is_stranded(choice, registry):
            continue
        request = choice.generation.request
        if renamed := _under_new_name(request, models, registry):
            choice.generation.resubmit(renamed)
            continue
        models.require(request.model)
        if not decode_workers(registry.available, request.model):
            continue
        if choice.seen:
            if not models.is_wanted(request.model, request.model_revision):
                raise _replaced(request.model)
        elif model := models.choose(request.model):
            tokenised = tokenised or await tokenise_for(model)
            if _is_stranded(choice, registry) and not choice.seen:
                answer.restart(choice, tokenised.requests, tokenised.new_output())


def _is_stranded(choice: CompletionOutput, registry: WorkerRegistry) -> bool:
    generation = choice.generation
    return generation.queued and not any(can_decode(w, generation.request) for w in registry.available)


def _under_new_name(
    request: EngineRequest, models: ModelRegistry, registry: WorkerRegistry
) -> EngineRequest | None:
    if request.model in models.names:
        return None
    renamed = (replace(request, model=name) for name in models.names)
    return next((new for new in renamed if any(can_decode(w, new) for w in registry.available)), None)


def _replaced(name: str) -> RequestError:
    message = f"the model {name} was replaced, and this answer outlasted drainTimeout; send the request again"
    return RequestError(503, "model_replaced", message)
