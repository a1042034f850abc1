"""Finding a model's files, in a folder or through the Hugging Face cache.

A complete copy in the cache is used without asking the hub. So processes start offline, and a branch that
moves does not give a restarted worker other weights than its peers have.
"""

import re
import sys
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from tercet_core.errors import ModelNotFoundError, TercetError, UnsupportedModelError
from tercet_core.settings import ModelSettings
from tercet_core.shape import read_json

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_COMMIT = re.compile("[0-9a-f]{40}")
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# vLLM also reads how a checkpoint is quantised, and how a model with images prepares its input.
_WEIGHT_FILES = (
    _SINGLE_FILE,
    _INDEX_FILE,
    "model-*.safetensors",
    "model.safetensors-*.safetensors",
    "*quant*_config.json",
    "*processor_config.json",
)


def fetch_model(model: ModelSettings, *, weights: bool, progress: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and its weights if asked for. This may download."""
    folder = _as_path(model.source)
    if not _is_folder(folder, model.source):
        folder = _cached(model, weights) or _download(model, weights, progress)
    if not (folder / "config.json").is_file():
        raise ModelNotFoundError(f"{model.source} has no config.json, so it is not a Hugging Face model")
    return folder


def commit_of(model: ModelSettings, folder: Path) -> str | None:
    """The hub's commit that `fetch_model` found in `folder`. None if the source is itself a folder."""
    return None if folder == _as_path(model.source) else folder.name


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, sorted by name."""
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    if not (folder / _INDEX_FILE).is_file():
        raise UnsupportedModelError(f"{folder} has no {_SINGLE_FILE}; only safetensors weights are supported")
    shards = read_json(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UnsupportedModelError(f"{folder / _INDEX_FILE} has no weight_map")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UnsupportedModelError(f"{_INDEX_FILE} names {name!r}, which is not a file in {folder}")
    return [folder / name for name in names]


def _as_path(source: str) -> Path:
    with suppress(RuntimeError):  # With no such user or home, it is a folder that does not exist.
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
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise ModelNotFoundError(f"the model folder {source} does not exist, or is not a folder")
    return False


def _patterns(weights: bool) -> list[str]:
    return [*_TEXT_FILES, *(_WEIGHT_FILES if weights else ())]


def _listed_snapshot(model: ModelSettings, weights: bool) -> Path | None:
    """A cached snapshot that its own listing shows to be complete. Anything else is for the client to judge.

    Importing the client takes a third of a second, in every process of a pool.
    """
    from huggingface_hub import constants

    if "--" in model.source:  # No hub id has it, and it would name another's folder.
        return None
    repository = Path(constants.HF_HUB_CACHE) / f"models--{model.source.replace('/', '--')}"
    try:
        commit = model.revision or "main"
        if not _COMMIT.fullmatch(commit):
            commit = (repository / "refs" / commit).read_text()
        listing = read_json(repository / "trees" / f"{commit}.json") if _COMMIT.fullmatch(commit) else {}
    except (OSError, ValueError, TercetError):
        return None
    if listing.get("format_version") != 1 or not isinstance(files := listing.get("files"), dict):
        return None
    folder = repository / "snapshots" / commit
    wanted = (name for name in files if any(fnmatchcase(name, it) for it in _patterns(weights)))
    return folder if all((folder / name).is_file() for name in wanted) else None


def _snapshot(model: ModelSettings, weights: bool, *, offline: bool) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and folders do not need it.

    patterns = _patterns(weights)
    return Path(
        snapshot_download(
            model.source, revision=model.revision, allow_patterns=patterns, local_files_only=offline
        )
    )


def _cached(model: ModelSettings, weights: bool) -> Path | None:
    try:
        folder = _listed_snapshot(model, weights) or _snapshot(model, weights, offline=True)
        if weights:
            weight_files(folder)
    except (OSError, ValueError, UnsupportedModelError):
        return None
    return folder if all((folder / name).is_file() for name in ("config.json", "tokenizer.json")) else None


def _download(model: ModelSettings, weights: bool, progress: bool) -> Path:
    from huggingface_hub import utils

    if progress:
        print(f"Downloading {model.source}", file=sys.stderr)  # The bars show only on a terminal.
    try:
        with nullcontext() if progress else utils.disable_progress_bars():  # type: ignore[attr-defined]
            return _snapshot(model, weights, offline=False)
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise ModelNotFoundError(_explain(model, error)) from None


def _explain(model: ModelSettings, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    source = model.source
    # When it finds no cached copy, the client wraps the hub's refusal.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return f"{source} is gated: accept its licence at huggingface.co/{source}, then set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{source} has no revision {model.revision or 'main'!r}"
        case errors.HFValidationError():
            return f"{source!r} is neither a folder nor a hub id such as owner/name"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{source} is not a folder or a model on the hub; check the name, or set HF_TOKEN for access"
            )
        case errors.HfHubHTTPError():
            return f"cannot download {source}: the hub answered {error.response.status_code}; try again later"
        case errors.OfflineModeIsEnabled():
            return f"{source} is not in the cache {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE is set"
        case OSError(strerror=str(reason)):
            return f"cannot store {source} in the cache {constants.HF_HUB_CACHE}: {reason}"
    reason = next(iter(str(error).splitlines()), type(error).__name__)
    return f"cannot download {source}: no answer from {constants.ENDPOINT} ({reason}); check the network"
