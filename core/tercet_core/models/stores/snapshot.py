"""One revision of a model in the cache, and the cache's folders for sources other than the hub."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tercet_core.errors import ModelNotFoundError, TercetError
from tercet_core.models.config import read_json
from tercet_core.settings.process import ModelSettings

_DIGEST = re.compile("[0-9a-f]{40}|sha256:[0-9a-f]{64}")
_MODEL_FILE = re.compile(
    r"([0-9]+_[^/]*/|additional_chat_templates/|original/)?"
    r"([^./][^/]*\.(safetensors|json|jinja|model|model\.v[^/]*|tiktoken|py|txt)|pytorch_model[^/]*\.bin)"
)


class Snapshot(NamedTuple):
    """One revision of a model in the cache. The folder has the revision's name."""

    folder: Path
    listing: Collection[str] | None
    """The names of all the revision's files. None if the hub's cache was filled one file at a time."""

    def lacks(self, patterns: Sequence[str]) -> bool:
        """Whether a listed file that matches one of `patterns` is missing from the cache."""
        return not all((self.folder / name).is_file() for name in matching(self.listing or (), patterns))

    def has_looked_up(self, name: str) -> bool:
        """Whether the cache has the file, or has recorded that the model has no such file."""
        missing = self.folder.parents[1] / ".no_exist" / self.folder.name
        return (self.folder / name).is_file() or (missing / name).is_file()


class SourceCache:
    """The folder of a bucket's path or a registry's repository. Its revisions share the files they can."""

    def __init__(self, location: str) -> None:
        from huggingface_hub import constants

        readable = re.sub(r"[^A-Za-z0-9.]+", "-", location)[-100:]
        self.folder = Path(constants.HF_HOME, "sources", f"{readable}-{digest_of(location)[:12]}")

    def find(self, revision: str | None) -> Snapshot | None:
        if revision and is_digest(revision):
            with suppress(TercetError, KeyError):
                return Snapshot(self._snapshot(revision), read_json(self._tree(revision))["files"])
        return None

    def record(self, revision: str, listing: Collection[str], files: Mapping[str, Path]) -> Snapshot:
        """Adds links to these files to the revision's folder. Several processes may do so at once."""
        (folder := self._snapshot(revision)).mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            (link := folder / name).parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(os.path.relpath(file, link.parent))
        if not self.find(revision):
            (tree := self._tree(revision)).parent.mkdir(exist_ok=True)
            draft = tree.with_suffix(f".{secrets.token_hex(8)}")
            draft.write_text(json.dumps({"files": sorted(listing)}))
            draft.replace(tree)
        return Snapshot(folder, listing)

    @contextmanager
    def storing(self, source: str) -> Iterator[None]:
        """Reports a failure of the disk as the cache's."""
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise ModelNotFoundError(f"cannot store {source} in the cache {self.folder}: {reason}") from None

    def _snapshot(self, revision: str) -> Path:
        return self.folder / "snapshots" / revision

    def _tree(self, revision: str) -> Path:
        return self.folder / "trees" / f"{revision}.json"


def matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def is_model_file(name: str) -> bool:
    """Whether an engine may read it. Only these decide a revision, so a README or a log may change."""
    return _MODEL_FILE.fullmatch(name) is not None and "\0" not in name


def is_digest(revision: str | None) -> bool:
    """Whether the revision names contents. Any other is a branch on the hub, and elsewhere only a label."""
    return _DIGEST.fullmatch(revision or "") is not None


def digest_of(value: object) -> str:
    """As long as a git commit's name, so that it is never taken for a file's SHA-256."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:40]


def require_revision(model: ModelSettings, found: str) -> None:
    """KV, pairing and tokenizers go by the revision, so other contents must never be served under it."""
    if is_digest(model.revision) and model.revision != found:
        raise ModelNotFoundError(
            f"the files in {model.source} are no longer those of revision {model.revision}; "
            f"restore them, or set revision: {found} to serve the new ones"
        )
