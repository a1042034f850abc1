"""Finds a model's files, in a folder or through the Hugging Face cache.

A complete copy in the cache is used without asking the hub. That lets processes start offline, and gives a
restarted worker the same weights as its peers even if the branch has moved.
"""

import glob
import hashlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models import hub
from tercet_core.models.config import read_json, read_optional_json
from tercet_core.models.tiktoken import KIMI_MODULES
from tercet_core.models.tokenizer import VOCABULARY_FILES, find_vocabulary, vocabulary_digest
from tercet_core.settings.process import ModelSettings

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


def fetch_model(model: ModelSettings, *, weights: bool, progress: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and its weights if asked for. This may download."""
    folder = _as_path(model.source)
    if not _is_folder(folder, model.source):
        folder = _from_hub(model, weights, progress)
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
    if _is_folder(folder := _as_path(model.source), model.source):
        return folder
    snapshot = hub.cached(model)
    if snapshot is None or not all((snapshot.folder / name).is_file() for name in names):
        snapshot = hub.download(model, names)
    return snapshot.folder


def list_files(model: ModelSettings, folder: Path) -> Collection[str]:
    """The names of all the source's files, fetched or not. `folder` is from `fetch_model`."""
    snapshot = hub.cached(_at_commit(model, folder)) if commit_of(model, folder) else None
    return (snapshot and snapshot.listing) or [str(it.relative_to(folder)) for it in folder.rglob("*")]


def fetch_more(model: ModelSettings, folder: Path, patterns: Sequence[str], *, progress: bool) -> None:
    """Adds the files that match to the `folder` that `fetch_model` gave."""
    if commit_of(model, folder) and hub.HubSnapshot(folder, list_files(model, folder)).lacks(patterns):
        hub.download(_at_commit(model, folder), patterns, progress=progress)


def commit_of(model: ModelSettings, folder: Path) -> str | None:
    """The hub's commit that `fetch_model` found in `folder`. None if the source is itself a folder."""
    return None if folder == _as_path(model.source) else folder.name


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
    if "://" in source:
        raise ModelNotFoundError(f"{source} is a URL; give a hub id such as owner/name, or a folder")
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise ModelNotFoundError(f"the model folder {source} does not exist, or is not a folder")
    return False


def _from_hub(model: ModelSettings, weights: bool, progress: bool) -> Path:
    snapshot = hub.cached(model)
    if snapshot is None or not _has_text(snapshot):
        snapshot = hub.download(model, _TEXT_FILES)
    if _lacks_other_vocabulary(snapshot):
        hub.download(_at_commit(model, snapshot.folder), _OTHER_VOCABULARY_FILES)
    if weights and not _has_weights(snapshot):
        _download_weights(_at_commit(model, snapshot.folder), progress)
    return snapshot.folder


def _has_text(snapshot: hub.HubSnapshot) -> bool:
    if snapshot.listing is None:
        return all(map(snapshot.has_looked_up, _REQUIRED_TEXT_FILES))
    if snapshot.lacks([name for name in _TEXT_FILES if name != _PROCESSOR_TEMPLATE]):
        return False
    return not snapshot.lacks([_PROCESSOR_TEMPLATE]) or _has_other_template(snapshot.folder)


def _has_other_template(folder: Path) -> bool:
    """Then the processor's is not read, and a cache that is offline or read-only serves without it."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    return (folder / "chat_template.jinja").is_file() or bool(settings.get("chat_template"))


def _lacks_other_vocabulary(snapshot: hub.HubSnapshot) -> bool:
    if (snapshot.folder / "tokenizer.json").is_file():
        return False
    if snapshot.listing is None:
        return find_vocabulary(snapshot.folder) is None
    return snapshot.lacks(_OTHER_VOCABULARY_FILES)


def _has_weights(snapshot: hub.HubSnapshot) -> bool:
    try:
        weight_files(snapshot.folder)
    except UnsupportedModelError:
        return False
    return not snapshot.lacks(_WEIGHT_METADATA_FILES)


def _download_weights(model: ModelSettings, progress: bool) -> None:
    """Downloads only what `weight_files` will return, since a repository may hold other copies too."""
    folder, listing = hub.download(model, METADATA_FILES)
    if (folder / INDEX_FILE).is_file() and SINGLE_FILE not in (listing or ()):
        hub.download(model, [glob.escape(name) for name in _shards(folder)], progress=progress)
    elif listing is None or SINGLE_FILE in listing:
        hub.download(model, [SINGLE_FILE], progress=progress)
