"""The text of every model in use: those that the settings name, and those that workers still serve.

During a rollout one name can stand for two origins. A request is tokenised for one of them. A name
that has left the settings is unlisted, but is served for as long as a worker has it.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from tercet_core.errors import TercetError
from tercet_core.model_files import fetch_model
from tercet_core.settings import ModelSettings
from tercet_gateway.errors import RequestError, quoted
from tercet_gateway.request import Origin
from tercet_gateway.routing.route import decoders
from tercet_gateway.routing.scores import best_decoder
from tercet_gateway.routing.state import WorkerState
from tercet_gateway.text.model import ModelText, read_text

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, Origin]

_RETRY_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    origin: Origin
    text: ModelText
    context: int
    flex_context: int


@dataclass(slots=True)
class _Entry:
    template: str | None
    """The override that `task` loads. Until it has, `text` is still the previous one."""
    task: "asyncio.Task[None]"
    text: ModelText | None = None
    error: TercetError | None = None


class Catalog:
    def __init__(self, failed: Callable[[], None]) -> None:
        self.loaded = False
        """Stays true: all replicas see a new model at once, and must not turn unready together over it."""
        self._failed = failed
        self.names: list[str] = []
        self._models: dict[str, ModelSettings] = {}
        self._workers: Sequence[WorkerState] = ()
        self._entries: dict[Key, _Entry] = {}
        self._progress = asyncio.Event()

    def configure(self, models: Iterable[ModelSettings]) -> None:
        current = {model.name: model for model in models}
        self.names = list(current)
        self._models |= current
        self._sync()

    def observe(self, workers: Sequence[WorkerState]) -> None:
        self._workers = workers
        self._sync()

    async def first_load(self) -> None:
        """Wait until every model has its text. One that cannot get any raises its error."""
        while pending := [name for name in self._models if self.choose(name) is None]:
            for name in pending:
                if error := self._error(name):
                    raise error
            await self._next_load()
        self.loaded = True

    def require(self, name: str) -> None:
        if name not in self._models:
            message = f"the model {quoted(name)} does not exist; this pool serves {', '.join(self.names)}"
            raise RequestError(404, "model_not_found", message, "model")

    async def find(self, name: str) -> Model:
        """Waits for a model that is being loaded for the first time."""
        while True:
            self.require(name)
            if model := self.choose(name):
                return model
            if self._error(name):
                message = f"the tokenizer or template of {name} cannot be loaded; see the gateway's log"
                raise RequestError(503, "model_unavailable", message, "model")
            await self._next_load()

    def close(self) -> None:
        self._workers = ()
        self.configure(())

    def origin(self, name: str) -> Origin:
        """The one that the settings ask for."""
        return _origin(self._models[name])

    def choose(self, name: str) -> Model | None:
        """The origin of the decode worker that is best placed, or with no workers, that of the settings."""
        settings = self._models[name]
        serving = decoders(self._workers, name)
        if not serving:
            text = self._entries[name, _origin(settings)].text
            if text is None:
                return None
            context = settings.max_context or text.max_context
            return Model(name, _origin(settings), text, context, context)
        texts = {w: text for w in serving if (text := self._entries[name, w.models[name].origin].text)}
        if not texts:
            return None
        best = best_decoder(texts, name)
        origin = best.models[name].origin
        served = [w.models[name] for w in texts if w.models[name].origin == origin]
        contexts = (max(model.limit(flex=flex) for model in served) for flex in (False, True))
        return Model(name, origin, texts[best], *contexts)

    def _error(self, name: str) -> TercetError | None:
        """An error in loading that model, unless another of its origins is still on its first try."""
        entries = [entry for (owner, _), entry in self._entries.items() if owner == name and not entry.text]
        return entries[0].error if all(entry.error for entry in entries) else None

    def _sync(self) -> None:
        for name in self._models.keys() - self.names:
            if not decoders(self._workers, name):
                del self._models[name]
        wanted = {(name, _origin(model)) for name, model in self._models.items()}
        wanted |= {
            (name, w.models[name].origin) for name in self._models for w in decoders(self._workers, name)
        }
        for key in self._entries.keys() - wanted:
            self._entries.pop(key).task.cancel()
        for key in wanted:
            template, old = self._models[key[0]].chat_template, self._entries.get(key)
            if old is None or old.template != template:
                if old:
                    old.task.cancel()
                self._entries[key] = _Entry(
                    template, asyncio.create_task(self._load(key)), old.text if old else None
                )
        self._progress.set()

    async def _load(self, key: Key) -> None:
        entry = self._entries[key]
        while True:
            try:
                entry.text = await _in_daemon_thread(lambda: _read(*key, entry.template))
            except TercetError as error:
                self._failed()
                if self.loaded and str(error) != str(entry.error):
                    log.error("cannot load %s: %s", key[0], error)
                entry.error = error
            else:
                entry.error = None
                return
            finally:
                self._progress.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _next_load(self) -> None:
        self._progress.clear()
        await self._progress.wait()


def _origin(model: ModelSettings) -> Origin:
    return Origin(model.source, model.revision or None)


def _read(name: str, origin: Origin, template: str | None) -> ModelText:
    folder = fetch_model(
        ModelSettings(name=name, source=origin.source, revision=origin.revision), weights=False
    )
    return read_text(folder, name, template)


async def _in_daemon_thread(work: Callable[[], T]) -> T:
    """An executor's thread would keep the process from exiting until a download has finished."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except TercetError as error:
                future.set_exception(error)
            except Exception as error:
                log.exception("unexpected failure while reading a model's files")
                future.set_exception(TercetError(f"cannot read the model's files: {error}"))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
