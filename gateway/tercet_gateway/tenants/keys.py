"""Reads API keys from a folder with one file for each tenant, which is how Kubernetes mounts a Secret."""

from pathlib import Path

from tercet_core.errors import TercetError
from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys, is_tenant_entry


class UnreadableKeysError(TercetError):
    """Some key files cannot be read. `rest` has the keys from the other files."""

    def __init__(self, error: OSError, rest: ApiKeys) -> None:
        super().__init__(f"cannot read the API keys in {error.filename}: {error.strerror}")
        self.rest = rest


def read_keys(path: Path) -> ApiKeys:
    """If `path` is a single file, its keys belong to the default tenant."""
    entries, failure = {}, None
    try:
        files = {DEFAULT_TENANT: path}
        if path.is_dir():
            files = {it.name: it for it in path.iterdir() if is_tenant_entry(it.name) and it.is_file()}
    except OSError as error:
        files, failure = {}, error
    for tenant, file in files.items():
        try:
            entries[tenant] = file.read_bytes()
        except OSError as error:
            failure = error
    if failure:
        raise UnreadableKeysError(failure, ApiKeys.parse(entries))
    return ApiKeys.parse(entries)
