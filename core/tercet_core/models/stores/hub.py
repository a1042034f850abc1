"""Finds models in the Hugging Face cache, and downloads into it. `files.py` decides which files.

The look-up reads the cache directly, because importing the hub's client would add a quarter of a second to
the start of every process.

The client starts a file again from its first byte in each process. So Tercet downloads weights itself, to
where the client keeps them, and the client then finds and links them.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tercet_core.errors import ModelNotFoundError, TercetError
from tercet_core.models.config import read_json
from tercet_core.models.stores.snapshot import Snapshot
from tercet_core.models.stores.transfer import PARALLEL_FILES, RemoteFile, download_files, require_room
from tercet_core.runtime.logs import printable
from tercet_core.settings.process import ModelSettings

_COMMIT = re.compile("[0-9a-f]{40}")
_SHA256 = re.compile("[0-9a-f]{64}")
_WEIGHTS = (".safetensors", ".bin")
_BAD_TOKEN = "Invalid credentials in Authorization header"


def cached(model: ModelSettings) -> Snapshot | None:
    """The commit that the revision named at the last download. It may lack some files."""
    if "--" in model.source:  # Not a valid hub id, and it could match another model's folder.
        return None
    repository, commit = _repository(model), model.revision or "main"
    with suppress(OSError, ValueError):
        if not _COMMIT.fullmatch(commit):
            commit = (repository / "refs" / commit).read_text()
        if _COMMIT.fullmatch(commit) and (folder := repository / "snapshots" / commit).is_dir():
            return _snapshot(folder)
    return None


def download(model: ModelSettings, patterns: Sequence[str], *, progress: bool = False) -> Snapshot:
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
            missing = [file for file in files if file.will_download]
            with ThreadPoolExecutor(PARALLEL_FILES) as threads:
                weights = list(filter(None, threads.map(partial(_resumable, model), missing)))
            size = sum(file.file_size or 0 for file in missing)
            require_room(model.source, _cache(), size - sum(file.held_bytes() for file in weights))
            download_files(model.source, weights, _cache(), progress=progress)
            shown = progress and len(weights) < len(missing) and sys.stderr.isatty()
            folder = Path(snapshot_download(model.source, **options))
            with suppress(OSError):  # The client lets only its own user read the listing.
                _tree(folder).chmod(folder.stat().st_mode & 0o666)
            return _snapshot(folder)
    except TercetError:
        raise
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise ModelNotFoundError(printable(_explain(model, error))) from None


def _resumable(model: ModelSettings, file: Any) -> RemoteFile | None:
    """None for a small file, and for one that is too large for the hub to serve over plain HTTP."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    if not file.filename.endswith(_WEIGHTS) or (file.file_size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return None
    found = get_hf_file_metadata(url := hf_hub_url(model.source, file.filename, revision=file.commit_hash))
    if not (found.size and found.etag and _SHA256.fullmatch(found.etag)):
        return None
    blob = _repository(model) / "blobs" / found.etag
    return RemoteFile(file.filename, blob, found.size, partial(_read, model, url), found.etag)


def _read(model: ModelSettings, url: str, offset: int) -> Iterator[bytes]:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from tercet_core.models.stores.ranges import read_from

    def explain(failure: Any) -> str:
        if isinstance(failure, Exception):
            return printable(_explain(model, failure))
        return _explain_status(model, failure.status_code, "")

    return read_from(get_session(), url, offset, headers=build_hf_headers(), explain=explain)


def _repository(model: ModelSettings) -> Path:
    return _cache() / f"models--{model.source.replace('/', '--')}"


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _tree(folder: Path) -> Path:
    return folder.parents[1] / "trees" / f"{folder.name}.json"


def _snapshot(folder: Path) -> Snapshot:
    with suppress(TercetError):
        tree = read_json(_tree(folder))
        if tree.get("format_version") == 1 and isinstance(tree.get("files"), dict):
            return Snapshot(folder, tree["files"])
    return Snapshot(folder, None)


def _add_timeouts(request: Any) -> None:
    """Limits every request. By default the client waits without limit for a commit or a listing."""
    from huggingface_hub import constants

    limits, default = request.extensions.get("timeout", {}), constants.HF_HUB_DOWNLOAD_TIMEOUT
    request.extensions["timeout"] = {name: seconds or default for name, seconds in limits.items()}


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
