"""Models in S3 and in stores with its API, `s3://bucket/path`. The `AWS_` variables say how to reach them.

A revision is a digest of the objects' names, sizes and ETags. Each read is conditional on the ETag, so an
object that is replaced in the meantime is never mixed with the old one.
"""

import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from tercet_core.errors import ModelNotFoundError
from tercet_core.models.stores.snapshot import (
    Snapshot,
    SourceCache,
    digest_of,
    is_model_file,
    matching,
    require_revision,
)
from tercet_core.models.stores.transfer import CHUNK_BYTES, BrokenTransferError, RemoteFile, download_files
from tercet_core.runtime.logs import printable
from tercet_core.settings.process import ModelSettings
from tercet_core.settings.sources import split_url

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import S3Store

_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_ENDPOINT = r"https?://([-\w.]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[-\w./]*)?", "a URL such as https://host:9000"
_WORD = "[!-~]*", "one word, with no line break after it"
_FORMATS = {
    **dict.fromkeys(("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), _ENDPOINT),
    **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"), _WORD),
}
"""The library panics on any other value."""
_ADVICE = "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL"


def cached(model: ModelSettings) -> Snapshot | None:
    return _cache(model).find(model.revision)


def download(model: ModelSettings, patterns: Sequence[str], *, progress: bool = False) -> Snapshot:
    """Downloads the matching files that the cache lacks."""
    from obstore import exceptions

    (bucket, path), cache = split_url(model.source), _cache(model)
    try:
        store = _connect(bucket)
        objects = _list(store, path)
    except exceptions.BaseError as error:
        raise ModelNotFoundError(_explain(model.source, error)) from None
    if not objects:
        raise ModelNotFoundError(f"{model.source} has no model's files; give the folder with config.json")
    versions = {name: [it["size"], it["e_tag"] or str(it["last_modified"])] for name, it in objects.items()}
    require_revision(model, revision := digest_of(versions))
    files = [
        RemoteFile(
            name,
            cache.folder / "blobs" / digest_of([name, versions[name]]),
            objects[name]["size"],
            partial(_read, store, model.source, objects[name]),
        )
        for name in matching(objects, patterns)
    ]
    with cache.storing(model.source):
        download_files(model.source, files, cache.folder, progress=progress)
        return cache.record(revision, objects.keys(), {file.name: file.target for file in files})


def _cache(model: ModelSettings) -> SourceCache:
    return SourceCache(model.source.rstrip("/"))


def _connect(bucket: str) -> "S3Store":
    from obstore.store import S3Store

    for name, (pattern, advice) in _FORMATS.items():
        if name in os.environ and not re.fullmatch(pattern, os.environ[name], re.ASCII):
            raise ModelNotFoundError(f"{name} must be {advice}")
    # Without credentials the library asks the instance's metadata service. It does not know this variable.
    no_metadata = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    anonymous = no_metadata and not any(map(os.environ.get, _CREDENTIALS))
    return S3Store(
        bucket,
        config={"skip_signature": True} if anonymous else None,
        # Only an endpoint that the user gives can be http. By default a whole download must take 30 s.
        client_options={
            "allow_http": True,
            "timeout": timedelta(days=1),
            "read_timeout": timedelta(minutes=1),
        },
        retry_config={"max_retries": 3},
    )


def _list(store: "S3Store", path: str) -> dict[str, "ObjectMeta"]:
    """Lists only the folders that hold a model's files, since a training run's path may hold very many."""
    top = store.list_with_delimiter(path)
    objects, start = [*top["objects"]], len(path) + bool(path)
    for folder in top["common_prefixes"]:
        if is_model_file(f"{folder[start:]}/config.json"):
            objects += store.list_with_delimiter(folder)["objects"]
    return {it["path"][start:]: it for it in objects if is_model_file(it["path"][start:])}


def _read(store: "S3Store", source: str, meta: "ObjectMeta", offset: int) -> Iterator[bytes]:
    from obstore import exceptions

    options: GetOptions = {"range": {"offset": offset}}
    if meta["e_tag"]:
        options["if_match"] = meta["e_tag"]
    try:
        yield from map(bytes, store.get(meta["path"], options=options).stream(CHUNK_BYTES))
    except (exceptions.PreconditionError, exceptions.NotFoundError, FileNotFoundError):
        raise ModelNotFoundError(f"{source} changed during its download; try again") from None
    except exceptions.BaseError as error:
        kind = BrokenTransferError if isinstance(error, exceptions.GenericError) else ModelNotFoundError
        raise kind(_explain(source, error)) from None


def _explain(source: str, error: Exception) -> str:
    """The library's text has times and request ids, which would change a pool's status at every try."""
    text = str(error).partition("Debug source")[0].strip()
    if code := re.search(r"<Code>(\w+)</Code>", text):
        advice = "check the bucket's name" if code[1] == "NoSuchBucket" else _ADVICE
        return f"cannot download {source}: the store answered {code[1]}; {advice}"
    reason = re.sub(r" in [\d.]+[mµn]?s\b(, after \d+ retries.*?(?= - ))?", "", " ".join(text.split()))
    return printable(f"cannot download {source} ({reason[:400]}); {_ADVICE}")
