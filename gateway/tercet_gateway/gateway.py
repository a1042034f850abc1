"""A gateway apart from HTTP: its settings, its workers, and the way from an API's request to an answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from tercet_core.metrics.gateway import GatewayMetrics, Operation
from tercet_core.settings import WORKER_ROLES, Engine, GatewaySettings, ServiceWorkers, StaticWorkers
from tercet_gateway.answer import Answer
from tercet_gateway.catalog import Catalog, Model
from tercet_gateway.dispatch import Dispatcher
from tercet_gateway.errors import RequestError, invalid, shutting_down, too_long
from tercet_gateway.keys import Keys
from tercet_gateway.load import LoadMeter
from tercet_gateway.request import Request, Sampling
from tercet_gateway.rescue import Reader, Reading, rescue_while_any
from tercet_gateway.text.model import Prompt, characters
from tercet_gateway.text.output import Output
from tercet_gateway.text.template import Message
from tercet_gateway.workers.discovery import ApiServer, follow_services
from tercet_gateway.workers.fleet import Endpoint, Fleet

_INLINE_CHARACTERS = 2000
"""Longer prompts are tokenised in a thread, so that streams flow on."""
_MESSAGE_CHARACTERS = 100
"""What rendering one message costs, in the same measure."""


@dataclass(frozen=True, slots=True)
class Question:
    """What a client asks, in no API's words. It has either `messages` or `prompts`."""

    model: str
    sampling: Sampling
    messages: Sequence[Message] = ()
    prompts: Sequence[Prompt] = ()
    n: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    """Applies without `max_tokens`, and unlike it shrinks to fit the context."""
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    flex: bool = False

    @property
    def operation(self) -> Operation:
        return "chat" if self.messages else "text_completion"


class Gateway:
    def __init__(self, settings: GatewaySettings, keys: Keys | None, metrics: GatewayMetrics) -> None:
        self.settings = settings
        self.metrics = metrics
        self.started = int(time.time())
        self.draining = False
        self.catalog = Catalog(metrics.reload_failures.labels("text").inc)
        self._fleet = Fleet(self._workers_changed, metrics)
        self._dispatcher = Dispatcher(self._fleet, metrics)
        self._meter = LoadMeter(settings.pool, self._fleet, self._dispatcher, metrics)
        metrics.known_pages.set_function(lambda: sum(len(worker.pages) for worker in self._fleet.available))
        self._answers: dict[Answer, Reader] = {}
        self._discovery: asyncio.Task[None] | None = None
        self._workers: StaticWorkers | ServiceWorkers | None = None
        self.configure(settings, keys)
        self._rescuing = self._start_rescuing()

    def configure(self, settings: GatewaySettings, keys: Keys | None) -> None:
        """Requests that have begun go on as they were."""
        if settings.workers != self._workers or settings.engine != self.settings.engine:
            self._discover(settings.workers, settings.engine)
        self.settings, self.keys = settings, keys
        self._fleet.expects_prefill = settings.expects_prefill
        self._dispatcher.wakes = settings.wakes
        self.catalog.configure(settings.models)
        self.metrics.aim_for(ttft=settings.ttft_slo_seconds, tpot=settings.tpot_slo_seconds)
        for model in settings.models:
            self.metrics.declare(model.name)

    def unready(self) -> str | None:
        """Why this gateway should get no requests, if so."""
        if self.draining:
            return "shutting down"
        if not self.catalog.loaded:
            return "loading the tokenizers"
        if not self._fleet.discovered:
            return "waiting for the list of workers"
        if isinstance(self._workers, StaticWorkers) and (missing := self._fleet.unconnected()):
            return "waiting for " + ", ".join(f"{role} worker {address}" for role, address, _ in missing)
        return None

    @asynccontextmanager
    async def answering(self, question: Question, tenant: str, arrived: float) -> AsyncIterator[Answer]:
        """However the block is left, nothing of the answer stays in the queue or on a worker."""
        self.catalog.require(question.model)
        outcome = "internal_error"
        try:
            answer = await self._prepare(question, tenant, arrived)
            self._answers[answer] = partial(_read, question, tenant, self.settings.tpot_slo_seconds)
            if self._rescuing.done():
                self._rescuing = self._start_rescuing()
            try:
                answer.start()
                yield answer
            finally:
                del self._answers[answer]
                answer.close()
            outcome = answer.error.code if answer.error else ""
            if outcome:  # It went out in a stream, where the handler of HTTP errors does not see it.
                self.metrics.errors.labels(outcome).inc()
        except RequestError as error:
            outcome = error.code
            raise
        except (asyncio.CancelledError, ConnectionError):
            outcome = "cancelled"
            raise
        finally:
            self.metrics.duration(question.model, question.operation, outcome).observe(
                time.monotonic() - arrived
            )

    def abort_answers(self, older_than: float) -> None:
        now = time.monotonic()
        for answer in self._answers:
            if now - answer.arrived >= older_than:
                answer.fail(shutting_down())

    async def close(self) -> None:
        self._rescuing.cancel()
        self.catalog.close()
        self._meter.close()
        if self._discovery:
            self._discovery.cancel()
            await asyncio.wait([self._discovery])
        await self._fleet.close()

    async def _prepare(self, question: Question, tenant: str, arrived: float) -> Answer:
        """Tokenise and check. What can be refused without a worker is refused here."""
        model = await self.catalog.find(question.model)
        requests, new_output = await _read(question, tenant, self.settings.tpot_slo_seconds, model)
        metrics = self.metrics.request(model.name, question.operation, flex=question.flex)
        return Answer(requests, question.n, new_output, self._dispatcher, metrics, arrived)

    def _start_rescuing(self) -> "asyncio.Task[None]":
        return asyncio.create_task(rescue_while_any(self._answers, self.catalog, self._fleet))

    def _discover(self, workers: StaticWorkers | ServiceWorkers, engine: Engine) -> None:
        previous, self._discovery = self._discovery, None
        if isinstance(workers, StaticWorkers):
            self._fleet.update(
                {Endpoint(role, a, engine) for role in WORKER_ROLES for a in getattr(workers, role)}
            )
        else:
            failed = self.metrics.reload_failures.labels("endpoints").inc
            following = follow_services(ApiServer.in_cluster(), workers, self._fleet.update, failed)
            self._discovery = asyncio.create_task(following)
        if previous:
            previous.cancel()
        self._workers = workers

    def _workers_changed(self) -> None:
        workers = self._fleet.available
        self.catalog.observe(workers)
        self._dispatcher.workers_changed()
        for role in WORKER_ROLES:
            self.metrics.workers.labels(role).set(sum(worker.role == role for worker in workers))


async def _read(question: Question, tenant: str, tpot: float | None, model: Model) -> Reading:
    model.text.require_known(list(question.sampling.logit_bias), "logit_bias")
    if _size(question) <= _INLINE_CHARACTERS:
        requests = _requests(question, model, tenant, tpot)
    else:
        requests = await asyncio.to_thread(_requests, question, model, tenant, tpot)
    new_output = partial(Output, model.text.vocabulary, question.stops, continues_text=not question.messages)
    return Reading(requests, new_output)


def _size(question: Question) -> int:
    size = _MESSAGE_CHARACTERS * len(question.messages) + sum(map(len, question.prompts))
    return size if size > _INLINE_CHARACTERS else size + characters(question.messages)


def _requests(question: Question, model: Model, tenant: str, tpot: float | None) -> list[Request]:
    text, context = model.text, model.flex_context
    prompts = (
        [text.encode_chat(question.messages, context)]
        if question.messages
        else (text.encode_prompt(prompt, context) for prompt in question.prompts)
    )
    return [
        Request(
            model=model.name,
            origin=model.origin,
            tenant=tenant,
            prompt=prompt,
            sampling=question.sampling,
            max_tokens=_output_limit(question, len(prompt), model),
            stop_tokens=frozenset() if question.ignore_eos else text.stop_tokens,
            tpot_seconds=tpot,
            flex=question.flex,
        )
        for prompt in prompts
    ]


def _output_limit(question: Question, prompt_tokens: int, model: Model) -> int | None:
    param = "messages" if question.messages else "prompt"
    if not prompt_tokens:
        raise invalid("the prompt is empty", param)
    context = model.flex_context if question.flex else model.context
    room, needed = context - prompt_tokens, question.max_tokens or 1
    if room < needed:
        advice = (
            '; it would fit with service_tier "flex"' if prompt_tokens + needed <= model.flex_context else ""
        )
        raise too_long(
            f"this model's maximum context length is {context} tokens, but the prompt has {prompt_tokens} "
            f"and the output needs {question.max_tokens or 'at least 1'}{advice}",
            param,
        )
    return question.max_tokens or (question.default_max_tokens and min(question.default_max_tokens, room))
