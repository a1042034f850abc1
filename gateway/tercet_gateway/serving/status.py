"""Builds the report that a gateway serves at `/status`, on which the pool's `Ready` condition rests."""

import asyncio
from collections.abc import Callable, Sequence

from tercet_core.settings.process import ModelSettings
from tercet_core.settings.reports import GatewayReport, ModelFindings, RoleConnections
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.routing.worker_state import decode_workers
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.serving.findings import model_findings
from tercet_gateway.serving.model_registry import ModelRegistry

_TIMEOUT_SECONDS = 5.0
_LINE_CHARACTERS = 400


def status_page(report: Callable[[], GatewayReport]) -> Callable[[], str | None]:
    """A page for the metrics thread. It calls `report` on the event loop, and gives None if that is stuck."""
    loop = asyncio.get_running_loop()

    async def on_loop() -> str:
        return report().model_dump_json()

    def page() -> str | None:
        try:
            return asyncio.run_coroutine_threadsafe(on_loop(), loop).result(_TIMEOUT_SECONDS)
        except TimeoutError:
            return None

    return page


def role_connections(dialers: Sequence[Dialer], transports: WorkerTransports) -> RoleConnections:
    """`dialers` has one for each listed worker of the role."""
    failing = [f"{dialer.name}: {dialer.error}" for dialer in dialers if dialer.error]
    error = "; ".join([*transports.faults(), failing[0]]) if failing else ""
    return RoleConnections(listed=len(dialers), connected=len(dialers) - len(failing), error=_line(error))


def unserved_models(models: ModelRegistry, dispatcher: Dispatcher) -> dict[str, str]:
    workers, failing = dispatcher.registry.available, dispatcher.model_check.failing
    if not any(worker.role == "decode" for worker in workers):
        return {}
    reasons = {}
    for name in models.names:
        if not decode_workers(workers, name):
            reasons[name] = "no decode worker has this model"
        elif models.choose(name) is None and (error := models.load_error(name)):
            reasons[name] = _line(f"its tokenizer or template cannot be loaded: {error}")
        elif name in failing:
            reasons[name] = _line(f"every decode worker fails it: {failing[name]}")
    return reasons


def found_models(models: ModelRegistry, settings: Sequence[ModelSettings]) -> dict[str, ModelFindings]:
    """During a rollout, a model is left out while requests go to another revision than the settings'."""
    return {
        model.name: model_findings(model, chosen.text, chosen.context)
        for model in settings
        if not model.adapter
        and (chosen := models.choose(model.name))
        and models.is_wanted(model.name, chosen.model_revision)
    }


def _line(text: str) -> str:
    return " ".join(text.split())[:_LINE_CHARACTERS]
