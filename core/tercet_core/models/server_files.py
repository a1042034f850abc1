"""Chooses the files of a model that a third-party server sees, and links them into a folder of their own.

vLLM takes its formats from the names that it finds. Beside a `consolidated.safetensors` it would read
Mistral's weights, config and tokenizer, which the gateway does not read and whose older kinds refuse
grammars. A shared cache may hold such files, so a server gets only those that Tercet chose.
"""

import glob
import json
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.files import (
    INDEX_FILE,
    METADATA_FILES,
    SINGLE_FILE,
    fetch_model,
    fetch_more,
    list_files,
    weight_files,
)
from tercet_core.settings.process import ModelSettings

CODE_FILES = ("*.py", "*vocab*.json", "*token*.json", "*.txt", "*.model", "*.tiktoken")
"""What a model's own code may read."""
MISTRAL_FILES = ("consolidated*.safetensors*", "params.json", "tekken.json", "tokenizer.model.v*")
_OTHER_WEIGHTS = (("pytorch_model*.bin", "pytorch_model.bin.index.json"), MISTRAL_FILES, ("*.safetensors",))
"""The first of these forms that a model has is used, if it has no weights that Tercet's engine reads."""
_POOLING_WEIGHTS = ("[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin")


def seen_by_server(listing: Collection[str], extra: Sequence[str] = ()) -> list[str]:
    """The names that a server gets, apart from those that `weight_files` gives. `extra` has more patterns."""
    patterns = [*METADATA_FILES, *_POOLING_WEIGHTS, *extra]
    if not _has_usual_weights(listing):
        patterns += _other_weights(listing)
    return _matching(listing, patterns)


def fetch_for_server(
    model: ModelSettings, extra: Sequence[str] = (), *, progress: bool = False
) -> dict[str, Path]:
    """The files that a server gets, by name. This may download."""
    folder = fetch_model(model, weights=False)
    if not _other_weights(listing := list_files(model, folder)) or _has_usual_weights(listing):
        folder = fetch_model(model, weights=True, progress=progress)
    listing = list_files(model, folder)
    if not (_has_usual_weights(listing) or _other_weights(listing)):
        raise UnsupportedModelError(f"{model.source} has no weights as safetensors or as pytorch_model.bin")
    names = seen_by_server(listing, extra)
    # Otherwise `fetch_model` has fetched as much of the metadata as is needed.
    needed = _matching(names, [*_POOLING_WEIGHTS, *extra]) if _has_usual_weights(listing) else names
    fetch_more(model, folder, [glob.escape(name) for name in needed], progress=progress)
    files = {name: folder / name for name in names if (folder / name).is_file()}
    if _has_usual_weights(listing):
        if SINGLE_FILE in listing:  # vLLM would keep only the files that an index names.
            files.pop(INDEX_FILE, None)
        files |= {file.name: file for file in weight_files(folder)}
    return files


def link_files(files: dict[str, Path], target: Path) -> None:
    for name, file in files.items():
        (link := target / name).parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)  # An init container may run again.
        link.symlink_to(file.absolute())


def stamp_files(files: dict[str, Path], target: Path) -> None:
    """Records the state of files that their owner may overwrite. `tercet_vllm` checks it at each start."""
    stamps = {name: [(stat := file.stat()).st_size, stat.st_mtime_ns] for name, file in files.items()}
    (target / ".tercet-stamps").write_text(json.dumps(stamps))


def _has_usual_weights(listing: Collection[str]) -> bool:
    return SINGLE_FILE in listing or INDEX_FILE in listing


def _other_weights(listing: Collection[str]) -> Sequence[str]:
    return next((form for form in _OTHER_WEIGHTS if _matching(listing, form[:1])), ())


def _matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """`*` matches no `/`, since a repository's subfolders hold other copies of the model."""
    return [
        name
        for name in sorted(names)
        if any(fnmatchcase(name, it) and name.count("/") == it.count("/") for it in patterns)
    ]
