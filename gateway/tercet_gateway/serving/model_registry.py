"""The tokenizer and chat template of each model that the settings name or that workers still serve.

During a rollout one name can stand for two revisions, and a request is tokenised for one of them. A name that
has left the settings is no longer listed, but is served for as long as a worker has it.

Workers derive a folder's revision from its files, so a worker that starts on replaced files has a new one.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from tercet_core.errors import TercetError, UnsupportedModelError
from tercet_core.models.files import commit_of, fetch_model, folder_revision, tokenizer_digest
from tercet_core.settings.process import ModelSettings, Task
from tercet_gateway.routing.query import RoutingQuery
from tercet_gateway.routing.scorers import rank
from tercet_gateway.routing.worker_state import Workers, decode_workers
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.threads import start_first_thread
from tercet_gateway.types.errors import RequestError, quoted, unsupported
from tercet_gateway.types.request import EngineRequest, ModelRevision

log = logging.getLogger(__name__)

Key = tuple[str, ModelRevision]

_RETRY_SECONDS = 5.0
_WRONG_TASK = {
    "embed": "makes embeddings and cannot generate text; use /v1/embeddings",
    "generate": "generates text; embeddings need a pool with engine: vllm, and a model with task: embed",
}


@dataclass(frozen=True, slots=True)
class ResolvedModel:
    """The revision of a model that a request is tokenised for, with its context lengths."""

    name: str
    model_revision: ModelRevision
    text: ModelText
    context: int
    flex_context: int
    task: Task = "generate"
    lacks_overflow: bool = False
    """Whether workers serve it, and none has KV overflow for it."""

    def require_task(self, task: Task) -> None:
        if task != self.task:
            raise unsupported(f"the model {quoted(self.name)} {_WRONG_TASK[self.task]}", "model")


@dataclass(slots=True)
class _ModelTextEntry:
    """The loading state of one revision's tokenizer and template."""

    template: str | None
    """The override that `task` loads. Until it has, `text` is still the previous one."""
    task: "asyncio.Task[None]"
    text: ModelText | None = None
    error: TercetError | None = None
    files: str | None = None
    """The `folder_revision` that `task` read, once it has."""


class ModelRegistry:
    """Resolves a model's name to a revision, and loads that revision's text in the background."""

    def __init__(self, on_error: Callable[[], None]) -> None:
        self.loaded = False
        """It stays true, or all gateways would turn unready together when a model is added."""
        self._on_error = on_error
        self.names: list[str] = []
        self._models: dict[str, ModelSettings] = {}
        self._workers: Workers = ()
        self._entries: dict[Key, _ModelTextEntry] = {}
        self._progress = asyncio.Event()

    def configure(self, models: Iterable[ModelSettings]) -> None:
        current = {model.name: model for model in models}
        self.names = list(current)
        self._models |= current
        self._sync()

    def on_workers_changed(self, workers: Workers) -> None:
        self._workers = workers
        self._sync()

    async def first_load(self) -> None:
        """Waits until every model has its text. Raises the error of one that cannot be loaded."""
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

    def is_wanted(self, name: str, revision: ModelRevision) -> bool:
        """Whether the settings name that revision. A folder matches whatever its files are."""
        return _configured_revision(self._models[name]) in (revision, _folder_of(revision))

    def choose(self, name: str) -> ResolvedModel | None:
        """Picks the best decode worker's revision, or the settings' if no worker has the model."""
        settings, serving = self._models[name], decode_workers(self._workers, name)
        configured = _configured_revision(settings)
        if not serving:
            if (text := self._entries[name, configured].text) is None:
                return None
            context = settings.max_context or text.max_context
            return ResolvedModel(name, configured, text, context, context, settings.task or text.task)
        revisions = {w: w.models[name].model_revision for w in serving}
        texts = {w: text for w in serving if (text := self._entries[name, revisions[w]].text)}
        if not texts:
            return None
        best, *others = texts
        if any(revisions[w] != revisions[best] for w in others):
            best = rank(RoutingQuery(EngineRequest.probe(name, configured)), [*texts])[0]
        served = [w.models[name] for w in texts if revisions[w] == revisions[best]]
        context, flex_context = (max(model.context(flex=flex) for model in served) for flex in (False, True))
        task, lacks_overflow = best.models[name].task, not any(model.max_flex_tokens for model in served)
        return ResolvedModel(name, revisions[best], texts[best], context, flex_context, task, lacks_overflow)

    def load_error(self, name: str) -> TercetError | None:
        """An error in loading that model, unless another of its revisions is still on its first try."""
        entries = [entry for (owner, _), entry in self._entries.items() if owner == name and not entry.text]
        return entries[0].error if all(entry.error for entry in entries) else None

    def _sync(self) -> None:
        for name in self._models.keys() - self.names:
            if not decode_workers(self._workers, name):
                del self._models[name]
        wanted = {(name, _configured_revision(model)) for name, model in self._models.items()}
        for name in self._models:
            wanted |= {(name, w.models[name].model_revision) for w in decode_workers(self._workers, name)}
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
        """The text of an adapter's base, or of the settings' folder if it has the revision's files."""
        if base := self._base_entry(key):
            return base.text if base.task.done() and base.template == template else None
        entry = self._folder_entry(key)
        return entry.text if entry and (entry.files, entry.template) == (key[1].revision, template) else None

    def _base_entry(self, key: Key) -> _ModelTextEntry | None:
        base = key[1]._replace(adapter="") if key[1].adapter else None
        return next((entry for (_, revision), entry in self._entries.items() if revision == base), None)

    def _folder_entry(self, key: Key) -> _ModelTextEntry | None:
        folder = _folder_of(key[1])
        return folder and self._entries.get((key[0], folder))

    async def _load(self, key: Key) -> None:
        entry = self._entries[key]
        # A tokenizer is large, so files that are being read already are not read a second time.
        while (first := self._base_entry(key) or self._folder_entry(key)) and not (
            first.task.done() or first.error
        ):
            await self._next_load()
        while True:
            try:
                if text := self._already_read(key, entry.template):
                    entry.text = text
                else:
                    entry.text, entry.files = await _read_in_thread(key, entry.template)
            except TercetError as error:
                self._on_error()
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


def _configured_revision(model: ModelSettings) -> ModelRevision:
    return ModelRevision(model.source, model.revision or None, model.adapter)


def _folder_of(revision: ModelRevision) -> ModelRevision | None:
    """The folder as the settings name it, if a worker derived this revision from a folder."""
    return ModelRevision(revision.source, None) if tokenizer_digest(revision.revision) else None


def _read(name: str, revision: ModelRevision, template: str | None) -> tuple[ModelText, str | None]:
    """The text, and for a folder the revision that its files have."""
    model = ModelSettings(name=name, source=revision.source, revision=revision.revision)
    folder = fetch_model(model, weights=False)
    files = None if commit_of(model, folder) else folder_revision(folder)
    if tokenizer_digest(revision.revision) not in (None, tokenizer_digest(files)):
        raise UnsupportedModelError(
            f"the tokenizer in {revision.source} is not the one that the workers started with; restart them"
        )
    return ModelText(folder, name, template), files


async def _read_in_thread(key: Key, template: str | None) -> tuple[ModelText, str | None]:
    """Uses a daemon thread, since an executor's would keep the process alive until a download ends."""
    future: Future[tuple[ModelText, str | None]] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(_read(*key, template))
            except TercetError as error:
                future.set_exception(error)
            except Exception as error:
                log.exception("unexpected failure while reading a model's files")
                future.set_exception(TercetError(f"cannot read the model's files: {error}"))

    start_first_thread()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
