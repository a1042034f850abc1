"""Reads a file over HTTP from an offset on, for the hub and for registries."""

from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus

import httpx2

from tercet_core.errors import ModelNotFoundError
from tercet_core.models.stores.transfer import BrokenTransferError

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def read_from(
    client: httpx2.Client,
    url: str,
    offset: int,
    *,
    headers: Mapping[str, str],
    explain: Callable[[httpx2.Response | httpx2.HTTPError], str],
) -> Iterator[bytes]:
    """The client drops the credentials when it follows a redirect to another host."""
    wanted = {**headers, "Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    try:
        with client.stream("GET", url, headers=wanted, follow_redirects=True) as response:
            if response.is_server_error or response.status_code in _PASSING:
                raise BrokenTransferError(explain(response))
            if not response.is_success:
                raise ModelNotFoundError(explain(response))
            # A server without ranges sends the whole file.
            skip = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            for chunk in response.iter_bytes():
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(skip - len(chunk), 0)
    except httpx2.HTTPError as error:
        raise BrokenTransferError(explain(error)) from None
