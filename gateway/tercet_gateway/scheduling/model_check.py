"""Tells a model that fails every request from a request that fails on every worker.

After a request has used up its retries, the gateway asks the model's decode workers for one token of its own.
It repeats that until one of them answers, so a recovery shows even when no client is asking.
"""

import asyncio
from collections.abc import Sequence

from tercet_gateway.clients.registry import WorkerRegistry
from tercet_gateway.routing.query import Route
from tercet_gateway.routing.worker_state import WorkerState, decode_workers
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.request import EngineRequest, FinishReason, Logprobs, PrefillReport

CHECK_SECONDS = 5.0
_TIMEOUT_SECONDS = 60.0


class ModelCheck:
    """Finds the models for which no decode worker can produce a token."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self.failing: dict[str, str] = {}
        """For each failing model, a worker's last error."""
        self._registry = registry
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, model: str) -> None:
        if model not in self._tasks:
            self._tasks[model] = asyncio.create_task(self._repeat(model))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _repeat(self, model: str) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            workers = decode_workers(self._registry.available, model)
            errors = await asyncio.gather(*(self._request_token(worker, model) for worker in workers))
            if not errors or not all(errors):
                break
            self.failing[model] = errors[0]
        self.failing.pop(model, None)
        del self._tasks[model]

    async def _request_token(self, worker: WorkerState, model: str) -> str:
        """The worker's error, or an empty string if it gave a token or is only busy."""
        if worker not in self._registry.available:
            return ""
        request = EngineRequest.probe(model, worker.models[model].model_revision, worker.models[model].task)
        listener = _CheckListener()
        cancel = self._registry.client(worker).start(request, [], Route(worker), listener)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await listener.errors.get()
        except TimeoutError:
            return ""
        finally:
            cancel()


class _CheckListener:
    """Records how the check's one-token sequence ended."""

    def __init__(self) -> None:
        self.errors = asyncio.Queue[str]()

    def on_prefill_done(self, report: PrefillReport) -> None:
        pass

    def on_prompt_logprobs(self, logprobs: Sequence[Logprobs]) -> None:
        pass

    def on_embeddings(self, vectors: Sequence[bytes]) -> None:
        pass

    def on_tokens(self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> None:
        self.errors.put_nowait("")

    def on_worker_lost(self, reason: str) -> None:
        self.errors.put_nowait(reason or "it gave no reason")

    def on_error(self, error: RequestError) -> None:
        self.errors.put_nowait(str(error))
