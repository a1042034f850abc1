"""Finds models in the Hugging Face cache, and downloads into it. `files.py` decides which files.

The look-up reads the cache directly, because importing the hub's client would add a quarter of a second to
the start of every process.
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
    """One commit of a model in the cache."""

    folder: Path
    listing: Collection[str] | None
    """The names of all the commit's files on the hub. None if the cache was filled one file at a time."""

    def lacks(self, patterns: Sequence[str]) -> bool:
        """Whether a listed file that matches one of `patterns` is missing from the cache."""
        wanted = (name for name in self.listing or () if any(fnmatchcase(name, it) for it in patterns))
        return not all((self.folder / name).is_file() for name in wanted)

    def has_looked_up(self, name: str) -> bool:
        """Whether the cache has the file, or has recorded that the model has no such file."""
        missing = self.folder.parents[1] / ".no_exist" / self.folder.name
        return (self.folder / name).is_file() or (missing / name).is_file()


def cached(model: ModelSettings) -> HubSnapshot | None:
    """The commit that the revision named at the last download. It may lack some files."""
    if "--" in model.source:  # Not a valid hub id, and it could match another model's folder.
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
    """Limits every request. By default the client waits without limit for a commit or a listing."""
    from huggingface_hub import constants

    limits, default = request.extensions.get("timeout", {}), constants.HF_HUB_DOWNLOAD_TIMEOUT
    request.extensions["timeout"] = {name: seconds or default for name, seconds in limits.items()}


def _require_room(model: ModelSettings, size: int) -> None:
    """Refuses a download that does not fit. The client would only warn, and then fill the disk."""
    cache = _cache().absolute()
    disk = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists()))
    if disk.total and size > disk.free:  # Some file systems report a size of 0.
        raise ModelNotFoundError(
            f"cannot store {model.source} in the cache {cache}: it needs {_megabytes(size)} more, and "
            f"{_megabytes(disk.free)} are free"
        )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _explain(model: ModelSettings, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    source = model.source
    # The client wraps the hub's error in one about the cache.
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
            message = error.response.headers.get("X-Error-Message", "")[:300]
            return _explain_status(model, error.response.status_code, message)
        case errors.OfflineModeIsEnabled():
            return f"{source} is not in the cache {_cache()}, and HF_HUB_OFFLINE is set"
        case OSError(strerror=str(reason)):
            return f"cannot store {source} in the cache {_cache()}: {reason}"
    reason = next(iter(str(error).splitlines()), type(error).__name__)
    return f"cannot download {source} from {constants.ENDPOINT} ({reason}); check the network"


def _explain_status(model: ModelSettings, status: int, message: str) -> str:
    """The hub answers alike for private and missing models, and a mirror may do so for revisions too."""
    if message == _BAD_TOKEN:
        return f"cannot download {model.source}: the hub refuses the token; set HF_TOKEN to a valid one"
    if status in (401, 404) or (status == 403 and not message):
        what = f"{model.source} at revision {model.revision!r}" if model.revision else model.source
        return f"{what} is not a folder or a model on the hub; check the name, or set HF_TOKEN for access"
    advice = "check what HF_TOKEN may read" if status == 403 else "try again later"
    answer = f"{status} ({message})" if message else status
    return f"cannot download {model.source}: the hub answered {answer}; {advice}"
