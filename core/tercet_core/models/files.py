"""Finds a model's files, in a folder, on a claim, or in the cache of a remote store.

A complete copy of a revision in the cache is used without asking the store. That lets processes start
offline, and gives a restarted worker the same weights as its peers even if a branch or a tag has moved.
"""

import glob
import hashlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.config import read_json, read_optional_json
from tercet_core.models.stores import claim, hub, oci, s3
from tercet_core.models.stores.snapshot import Snapshot, require_revision
from tercet_core.models.tiktoken import KIMI_MODULES
from tercet_core.models.tokenizer import VOCABULARY_FILES, find_vocabulary, vocabulary_digest
from tercet_core.settings.process import ModelSettings
from tercet_core.settings.sources import SOURCE_FORMS, claim_of, is_path, scheme_of

_PROCESSOR_TEMPLATE = "chat_template.json"
_REVISED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    _PROCESSOR_TEMPLATE,
)
"""With the vocabulary, the files that decide a folder's revision."""
_TEXT_FILES = (
    *_REVISED_FILES,
    "hf_quant_config.json",
    "*processor_config.json",  # How a model with images prepares them.
    *(
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "[0-9]_*/config.json",
    ),
)
_OTHER_VOCABULARY_FILES = (*VOCABULARY_FILES[1:], *(f"{name}.py" for name in KIMI_MODULES), "params.json")
"""Downloaded only for a model with no `tokenizer.json`. Kimi's Python is read for its pattern, not run."""
_REQUIRED_TEXT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
"""The files that a cache must hold if it has no listing of the model's files."""
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_WEIGHT_METADATA_FILES = (INDEX_FILE, "*quant*_config.json")  # vLLM also reads how it is quantised.
METADATA_FILES = (*_TEXT_FILES, *_WEIGHT_METADATA_FILES)


class _Store(Protocol):
    """A module that downloads models into the cache."""

    def cached(self, model: ModelSettings) -> Snapshot | None: ...

    def download(
        self, model: ModelSettings, patterns: Sequence[str], *, progress: bool = False
    ) -> Snapshot: ...


_STORES: dict[str | None, _Store] = {None: hub, "s3": s3, "oci": oci}


def fetch_model(model: ModelSettings, *, weights: bool, progress: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and its weights if asked for. This may download."""
    folder = _local_folder(model) or _from_store(model, weights, progress)
    if not (folder / "config.json").is_file():
        if (folder / "params.json").is_file():
            raise UnsupportedModelError(
                f"{model.source} has only params.json, of Mistral's or Meta's own format; "
                "use a copy in Hugging Face's format, which has a config.json"
            )
        raise ModelNotFoundError(f"{model.source} has no config.json, so it is not a Hugging Face model")
    return folder


def fetch_files(model: ModelSettings, names: Sequence[str]) -> Path:
    """The source's folder, with those of these files that it has. This may download."""
    if folder := _local_folder(model):
        return folder
    snapshot = _store(model).cached(model)
    if snapshot is None or not all((snapshot.folder / name).is_file() for name in names):
        snapshot = _store(model).download(model, names)
    return snapshot.folder


def list_files(model: ModelSettings, folder: Path) -> Collection[str]:
    """The names of all the source's files, fetched or not. `folder` is from `fetch_model`."""
    if claim_of(model.source):
        return claim.model_files(folder)
    snapshot = _store(model).cached(_at_commit(model, folder)) if _is_cached(model, folder) else None
    return (snapshot and snapshot.listing) or [str(it.relative_to(folder)) for it in folder.rglob("*")]


def fetch_more(model: ModelSettings, folder: Path, patterns: Sequence[str], *, progress: bool) -> None:
    """Adds the files that match to the `folder` that `fetch_model` gave."""
    if _is_cached(model, folder) and Snapshot(folder, list_files(model, folder)).lacks(patterns):
        _store(model).download(_at_commit(model, folder), patterns, progress=progress)


def commit_of(model: ModelSettings, folder: Path) -> str | None:
    """The commit or digest that `fetch_model` found in `folder`. None if the source is itself a folder."""
    if claim_of(model.source):
        return claim.find_revision(model.source, folder)
    return folder.name if _is_cached(model, folder) else None


def folder_revision(folder: Path) -> str | None:
    """A revision for a model folder, which changes when its files do. None if it has no tokenizer.

    It is `files:`, a digest of the tokenizer, `:` and a digest of all the files that a gateway reads.
    """
    try:
        if not (vocabulary := find_vocabulary(folder)):
            return None
        present = (folder / name for name in _REVISED_FILES if (folder / name).is_file())
        digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in present}
        tokens = digests[vocabulary.name] = digests.get(vocabulary.name) or vocabulary_digest(vocabulary)
    except OSError as error:
        raise ModelNotFoundError(f"cannot read {error.filename}: {error.strerror}") from None
    return f"files:{tokens[:16]}:{hashlib.sha256(repr(digests).encode()).hexdigest()[:16]}"


def tokenizer_digest(revision: str | None) -> str | None:
    """The tokenizer's digest in a `folder_revision`. None for a git revision, which has no colon."""
    return revision.split(":")[1] if revision and revision.startswith("files:") else None


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, sorted by name."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise UnsupportedModelError(f"{folder} has no {SINGLE_FILE}; only safetensors weights are supported")
    names = _shards(folder)
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UnsupportedModelError(f"{INDEX_FILE} names {name!r}, which is not a file in {folder}")
    return [folder / name for name in names]


def _at_commit(model: ModelSettings, folder: Path) -> ModelSettings:
    return model.model_copy(update={"revision": folder.name})


def _shards(folder: Path) -> list[str]:
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UnsupportedModelError(f"{folder / INDEX_FILE} has no weight_map")
    return sorted(set(map(str, shards.values())))


def _is_cached(model: ModelSettings, folder: Path) -> bool:
    return not claim_of(model.source) and folder != _as_path(model.source)


def _local_folder(model: ModelSettings) -> Path | None:
    """The folder of a source that is read in place."""
    if claim_of(model.source):
        folder = claim.find_folder(model.source)
        require_revision(model, claim.find_revision(model.source, folder))
        return folder
    if scheme := scheme_of(model.source):
        if scheme not in _STORES:
            raise ModelNotFoundError(f"{model.source} is a URL of another kind; give {SOURCE_FORMS}")
        return None
    return folder if _is_folder(folder := _as_path(model.source), model.source) else None


def _store(model: ModelSettings) -> _Store:
    return _STORES[scheme_of(model.source)]


def _as_path(source: str) -> Path:
    with suppress(RuntimeError):  # An unknown ~user is later reported as a missing folder.
        return Path(source).expanduser()
    return Path(source)


def _is_folder(path: Path, source: str) -> bool:
    """False for a hub id. A source that can only be a path must be a readable folder."""
    try:
        if path.is_dir():
            next(path.iterdir(), None)
            return True
    except OSError as error:
        raise ModelNotFoundError(f"cannot read the model folder {source}: {error.strerror}") from None
    if is_path(source) or source.count("/") > 1:
        raise ModelNotFoundError(f"the model folder {source} does not exist, or is not a folder")
    return False


def _from_store(model: ModelSettings, weights: bool, progress: bool) -> Path:
    snapshot = _store(model).cached(model)
    if snapshot is None or not _has_text(snapshot):
        snapshot = _store(model).download(model, _TEXT_FILES, progress=progress and not weights)
    if _lacks_other_vocabulary(snapshot):
        _store(model).download(_at_commit(model, snapshot.folder), _OTHER_VOCABULARY_FILES)
    if weights and not _has_weights(snapshot):
        _download_weights(_at_commit(model, snapshot.folder), progress)
    return snapshot.folder


def _has_text(snapshot: Snapshot) -> bool:
    if snapshot.listing is None:
        return all(map(snapshot.has_looked_up, _REQUIRED_TEXT_FILES))
    if snapshot.lacks([name for name in _TEXT_FILES if name != _PROCESSOR_TEMPLATE]):
        return False
    return not snapshot.lacks([_PROCESSOR_TEMPLATE]) or _has_other_template(snapshot.folder)


def _has_other_template(folder: Path) -> bool:
    """Then the processor's is not read, and a cache that is offline or read-only serves without it."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    return (folder / "chat_template.jinja").is_file() or bool(settings.get("chat_template"))


def _lacks_other_vocabulary(snapshot: Snapshot) -> bool:
    if (snapshot.folder / "tokenizer.json").is_file():
        return False
    if snapshot.listing is None:
        return find_vocabulary(snapshot.folder) is None
    return snapshot.lacks(_OTHER_VOCABULARY_FILES)


def _has_weights(snapshot: Snapshot) -> bool:
    try:
        weight_files(snapshot.folder)
    except UnsupportedModelError:
        return False
    return not snapshot.lacks(_WEIGHT_METADATA_FILES)


def _download_weights(model: ModelSettings, progress: bool) -> None:
    """Downloads only what `weight_files` will return, since a repository may hold other copies too."""
    folder, listing = _store(model).download(model, METADATA_FILES)
    if (folder / INDEX_FILE).is_file() and SINGLE_FILE not in (listing or ()):
        _store(model).download(model, [glob.escape(name) for name in _shards(folder)], progress=progress)
    elif listing is None or SINGLE_FILE in listing:
        _store(model).download(model, [SINGLE_FILE], progress=progress)
