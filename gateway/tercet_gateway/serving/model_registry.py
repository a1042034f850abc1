"""The text of every model in use: those that the settings name, and those that workers still serve.

During a rollout one name can stand for two origins. A request is tokenised for one of them. A name
that has left the settings is unlisted, but is served for as long as a worker has it.

Workers give a folder a revision from its files, so one that starts on replaced files has a new origin.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from tercet_core.errors import TercetError, UnsupportedModelError
from tercet_core.models.files import commit_of, fetch_model, folder_revision, tokenizer_digest
from tercet_core.settings.process import ModelSettings
from tercet_gateway.routing.router import decode_workers
from tercet_gateway.routing.scorers import best_decode_worker
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.text.model import ModelText, load_model_text
from tercet_gateway.types.errors import RequestError, quoted
from tercet_gateway.types.request import ModelRevision

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, ModelRevision]

_RETRY_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class ResolvedModel:
    name: str
    model_revision: ModelRevision
    text: ModelText
    context: int
    flex_context: int


@dataclass(slots=True)
class _ModelTextEntry:
    template: str | None
    """The override that `task` loads. Until it has, `text` is still the previous one."""
    task: "asyncio.Task[None]"
    text: ModelText | None = None
    error: TercetError | None = None
    files: str | None = None
    """The `folder_revision` that `task` read, once it has."""


class ModelRegistry:
    def __init__(self, failed: Callable[[], None]) -> None:
        self.loaded = False
        """Stays true: all replicas see a new model at once, and must not turn unready together over it."""
        self._failed = failed
        self.names: list[str] = []
        self._models: dict[str, ModelSettings] = {}
        self._workers: Sequence[WorkerState] = ()
        self._entries: dict[Key, _ModelTextEntry] = {}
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
                if error := self.load_error(name):
                    raise error
            await self._next_load()
        self.loaded = True

    def require(self, name: str) -> None:
        if name not in self._models:
            message = f"the model {quoted(name)} does not exist; this pool serves {', '.join(self.names)}"
            raise RequestError(404, "model_not_found", message, "model")

    async def find(self, name: str) -> ResolvedModel:
        """Waits for a model that is being loaded for the first time."""
        while True:
            self.require(name)
            if model := self.choose(name):
                return model
            if self.load_error(name):
                message = f"the tokenizer or template of {name} cannot be loaded; see the gateway's log"
                raise RequestError(503, "model_unavailable", message, "model")
            await self._next_load()

    def close(self) -> None:
        self._workers = ()
        self.configure(())

    def is_wanted(self, name: str, origin: ModelRevision) -> bool:
        """Whether the settings ask for that origin. They ask for a folder whatever its files are."""
        return _origin(self._models[name]) in (origin, _folder_of(origin))

    def choose(self, name: str) -> ResolvedModel | None:
        """The origin of the decode worker that is best placed, or with no workers, that of the settings."""
        settings = self._models[name]
        serving = decode_workers(self._workers, name)
        if not serving:
            text = self._entries[name, _origin(settings)].text
            if text is None:
                return None
            context = settings.max_context or text.max_context
            return ResolvedModel(name, _origin(settings), text, context, context)
        texts = {
            w: text for w in serving if (text := self._entries[name, w.models[name].model_revision].text)
        }
        if not texts:
            return None
        best = best_decode_worker(texts, name)
        origin = best.models[name].model_revision
        served = [w.models[name] for w in texts if w.models[name].model_revision == origin]
        contexts = (max(model.limit(flex=flex) for model in served) for flex in (False, True))
        return ResolvedModel(name, origin, texts[best], *contexts)

    def load_error(self, name: str) -> TercetError | None:
        """An error in loading that model, unless another of its origins is still on its first try."""
        entries = [entry for (owner, _), entry in self._entries.items() if owner == name and not entry.text]
        return entries[0].error if all(entry.error for entry in entries) else None

    def _sync(self) -> None:
        for name in self._models.keys() - self.names:
            if not decode_workers(self._workers, name):
                del self._models[name]
        wanted = {(name, _origin(model)) for name, model in self._models.items()}
        wanted |= {
            (name, w.models[name].model_revision)
            for name in self._models
            for w in decode_workers(self._workers, name)
        }
        for key in self._entries.keys() - wanted:
            self._entries.pop(key).task.cancel()
        for key in wanted:
            template, old = self._models[key[0]].chat_template, self._entries.get(key)
            if old is None or old.template != template:
                if old:
                    old.task.cancel()
                text = self._already_read(key, template) or (old.text if old else None)
                self._entries[key] = _ModelTextEntry(template, asyncio.create_task(self._load(key)), text)
        self._progress.set()

    def _already_read(self, key: Key, template: str | None) -> ModelText | None:
        """The text of the settings' folder, if it was read from the files that the origin names."""
        entry = self._folder_entry(key)
        return entry.text if entry and (entry.files, entry.template) == (key[1].revision, template) else None

    def _folder_entry(self, key: Key) -> _ModelTextEntry | None:
        folder = _folder_of(key[1])
        return folder and self._entries.get((key[0], folder))

    async def _load(self, key: Key) -> None:
        entry = self._entries[key]
        # A tokenizer is large, so a folder that is being read already is not read a second time.
        while (first := self._folder_entry(key)) and not (first.task.done() or first.error):
            await self._next_load()
        while True:
            try:
                if text := self._already_read(key, entry.template):
                    entry.text = text
                else:
                    entry.text, entry.files = await _in_daemon_thread(lambda: _read(*key, entry.template))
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


def _origin(model: ModelSettings) -> ModelRevision:
    return ModelRevision(model.source, model.revision or None)


def _folder_of(origin: ModelRevision) -> ModelRevision | None:
    """If the origin is one that a worker has given a folder, that folder as the settings name it."""
    return ModelRevision(origin.source, None) if tokenizer_digest(origin.revision) else None


def _read(name: str, origin: ModelRevision, template: str | None) -> tuple[ModelText, str | None]:
    """The text, and for a folder the revision that its files have."""
    model = ModelSettings(name=name, source=origin.source, revision=origin.revision)
    folder = fetch_model(model, weights=False)
    files = None if commit_of(model, folder) else folder_revision(folder)
    if tokenizer_digest(origin.revision) not in (None, tokenizer_digest(files)):
        raise UnsupportedModelError(
            f"the tokenizer in {origin.source} is not the one that the workers started with; restart them"
        )
    return load_model_text(folder, name, template), files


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
