"""The Hugging Face hub: what its cache holds, and downloads into it. `model_files` decides which files.

The cache is read without the hub's client, which takes a third of a second to import.
"""

import re
import shutil
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from tercet_core.errors import ModelNotFoundError, TercetError
from tercet_core.models.config import read_json
from tercet_core.runtime.logs import printable
from tercet_core.settings.process import ModelSettings

_COMMIT = re.compile("[0-9a-f]{40}")
_BAD_TOKEN = "Invalid credentials in Authorization header"


class HubSnapshot(NamedTuple):
    """A commit in the cache."""

    folder: Path
    listing: Collection[str] | None
    """All the files that the hub has for it. None if the cache was filled a file at a time."""

    def lacks(self, patterns: Sequence[str]) -> bool:
        """Whether a file that is known to match is not here."""
        wanted = (name for name in self.listing or () if any(fnmatchcase(name, it) for it in patterns))
        return not all((self.folder / name).is_file() for name in wanted)

    def has_looked_up(self, name: str) -> bool:
        """Whether the cache has the file, or has recorded that the model has no such file."""
        missing = self.folder.parents[1] / ".no_exist" / self.folder.name
        return (self.folder / name).is_file() or (missing / name).is_file()


def cached(model: ModelSettings) -> HubSnapshot | None:
    """The commit that the revision named when it was last downloaded, however few of its files came."""
    if "--" in model.source:  # No hub id has it, and it would name another's folder.
        return None
    repository = _cache() / f"models--{model.source.replace('/', '--')}"
    commit = model.revision or "main"
    with suppress(OSError, ValueError):
        if not _COMMIT.fullmatch(commit):
            commit = (repository / "refs" / commit).read_text()
        if _COMMIT.fullmatch(commit) and (folder := repository / "snapshots" / commit).is_dir():
            return _snapshot(folder)
    return None


def download(model: ModelSettings, patterns: Sequence[str], *, progress: bool = False) -> HubSnapshot:
    """Downloads the matching files that the cache lacks. `progress` is shown on standard error."""
    from huggingface_hub import get_session, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    def bar(*arguments: Any, **options: Any) -> Any:
        """The client's own progress bar. The client leaves it open, where it would garble later output."""
        return bars.enter_context(tqdm(*arguments, **options, leave=False, disable=not shown))  # type: ignore[no-untyped-call]

    options: dict[str, Any] = {"revision": model.revision, "allow_patterns": [*patterns], "tqdm_class": bar}
    shown = False
    try:
        if _add_timeouts not in (hooks := get_session().event_hooks["request"]):
            hooks.append(_add_timeouts)
        with ExitStack() as bars:
            # If the hub fails, a real run may silently return an incomplete cache. A dry run raises.
            files = snapshot_download(model.source, dry_run=True, **options)
            size = sum(file.file_size or 0 for file in files if file.will_download)
            _require_room(model, size)
            if progress and size:
                print(f"Downloading {model.source} ({_megabytes(size)}) into {_cache()}", file=sys.stderr)
                shown = sys.stderr.isatty()
            return _snapshot(Path(snapshot_download(model.source, **options)))
    except TercetError:
        raise
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise ModelNotFoundError(printable(_explain(model, error))) from None


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _snapshot(folder: Path) -> HubSnapshot:
    with suppress(TercetError):
        tree = read_json(folder.parents[1] / "trees" / f"{folder.name}.json")
        if tree.get("format_version") == 1 and isinstance(tree.get("files"), dict):
            return HubSnapshot(folder, tree["files"])
    return HubSnapshot(folder, None)


def _add_timeouts(request: Any) -> None:
    """The client limits how long a file may stall, but would wait for ever for a commit or a listing."""
    from huggingface_hub import constants

    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        name: seconds or constants.HF_HUB_DOWNLOAD_TIMEOUT for name, seconds in limits.items()
    }


def _require_room(model: ModelSettings, size: int) -> None:
    """The client would only warn, a file at a time, and go on to fill the disk."""
    cache = _cache().absolute()
    disk = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists()))
    if disk.total and size > disk.free:  # A file system that does not count reports no size.
        raise ModelNotFoundError(
            f"cannot store {model.source} in the cache {cache}: it needs {_megabytes(size)} more, and "
            f"{_megabytes(disk.free)} are free"
        )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _explain(model: ModelSettings, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    source = model.source
    # When it cannot make do with the cache, the client wraps the hub's refusal.
    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return f"{source} is gated: accept its licence at huggingface.co/{source}, then set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{source} has no revision {model.revision or 'main'!r}"
        case errors.HFValidationError():
            return f"{source!r} is neither a folder nor a hub id such as owner/name"
        case errors.HfHubHTTPError():
            said = error.response.headers.get("X-Error-Message", "")[:300]
            return _explain_status(model, error.response.status_code, said)
        case errors.OfflineModeIsEnabled():
            return f"{source} is not in the cache {_cache()}, and HF_HUB_OFFLINE is set"
        case OSError(strerror=str(reason)):
            return f"cannot store {source} in the cache {_cache()}: {reason}"
    reason = next(iter(str(error).splitlines()), type(error).__name__)
    return f"cannot download {source} from {constants.ENDPOINT} ({reason}); check the network"


def _explain_status(model: ModelSettings, status: int, said: str) -> str:
    """The hub does not tell a private model from a missing one, and a mirror may not tell a revision."""
    if said == _BAD_TOKEN:
        return f"cannot download {model.source}: the hub refuses the token; set HF_TOKEN to a valid one"
    if status in (401, 404) or (status == 403 and not said):
        what = f"{model.source} at revision {model.revision!r}" if model.revision else model.source
        return f"{what} is not a folder or a model on the hub; check the name, or set HF_TOKEN for access"
    advice = "check what HF_TOKEN may read" if status == 403 else "try again later"
    return (
        f"cannot download {model.source}: the hub answered {status}{f' ({said})' if said else ''}; {advice}"
    )
