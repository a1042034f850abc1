"""The two calls of the OCI distribution API that pull an artifact, and a registry's authentication."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Generator, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx2

from tercet_core.errors import ModelNotFoundError
from tercet_core.models.stores.ranges import read_from
from tercet_core.runtime.logs import printable

AUTH_VARIABLE = "DOCKER_AUTH_CONFIG"
PLAIN_HTTP_VARIABLE = "TERCET_PLAIN_HTTP_REGISTRIES"
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_MAX_MANIFEST_BYTES = 4 << 20
"""The size that the OCI specification asks every client and registry to take."""
_TIMEOUT_SECONDS = 60


class Repository:
    """A repository in a registry. Threads may share it."""

    def __init__(self, source: str, host: str, name: str) -> None:
        self._source = source
        plain = host in os.environ.get(PLAIN_HTTP_VARIABLE, "").replace(",", " ").split()
        hosts = _DOCKER_HUB if host in _DOCKER_HUB else (host,)
        self._url = f"{'http' if plain else 'https'}://{hosts[-1]}/v2/{name}"
        self._client = httpx2.Client(auth=_RegistryAuth(_credentials(hosts)), timeout=_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._client.close()

    def manifest(self, reference: str) -> tuple[str, Any]:
        """The digest and the JSON of the manifest that a tag or a digest names."""
        url, accept = f"{self._url}/manifests/{reference}", {"Accept": ", ".join(_MANIFEST_TYPES)}
        try:
            with self._client.stream("GET", url, headers=accept, follow_redirects=True) as response:
                body = b""
                for chunk in response.iter_bytes():
                    if len(body := body + chunk) > _MAX_MANIFEST_BYTES:
                        raise ModelNotFoundError(f"the manifest of {self._source} is larger than 4 MiB")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ModelNotFoundError(self._explain(error)) from None
        if not response.is_success:
            raise ModelNotFoundError(self._explain(response))
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if ":" in reference and digest != reference:
            raise ModelNotFoundError(f"the registry's manifest of {self._source} is not {reference}")
        return digest, json.loads(body)

    def read_blob(self, digest: str, offset: int) -> Iterator[bytes]:
        return read_from(
            self._client, f"{self._url}/blobs/{digest}", offset, headers={}, explain=self._explain
        )

    def _explain(self, failure: httpx2.Response | Exception) -> str:
        if isinstance(failure, Exception):
            reason = str(failure) or type(failure).__name__
            advice = f"check the network, and name a registry without TLS in {PLAIN_HTTP_VARIABLE}"
            return printable(f"cannot download {self._source} ({reason}); {advice}")
        access = f"check the name, and give credentials in {AUTH_VARIABLE}"
        advice = {401: access, 403: access, 404: "check the name, the tag and the revision"}.get(
            failure.status_code, "try again later"
        )
        return f"cannot download {self._source}: the registry answered {failure.status_code}; {advice}"


class _RegistryAuth(httpx2.Auth):
    """Answers a Basic or a Bearer challenge. A token that expires during a download is challenged again."""

    def __init__(self, credentials: str | None) -> None:
        self._basic = {"Authorization": f"Basic {credentials}"} if credentials else {}
        self._header: dict[str, str] = {}

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        request.headers.update(self._header)
        response = yield request
        # A host that the registry redirects to may not ask for the registry's credentials.
        if response.status_code != HTTPStatus.UNAUTHORIZED or response.url.netloc != request.url.netloc:
            return
        kind, _, rest = response.headers.get("WWW-Authenticate", "").partition(" ")
        if kind.lower() == "bearer":
            fields = dict(re.findall(r'(\w+)="([^"]*)"', rest))
            realm = httpx2.URL(fields.get("realm", ""))
            if realm.scheme not in ("https", request.url.scheme):
                return
            query = {name: fields[name] for name in ("service", "scope") if name in fields}
            response.read()
            answer = yield httpx2.Request(
                "GET", realm.copy_merge_params(query), headers=self._basic, extensions=request.extensions
            )
            if not answer.is_success:
                return
            try:
                granted = json.loads(answer.read())
                token = granted.get("token") or granted["access_token"]
            except (ValueError, AttributeError, KeyError):
                raise httpx2.DecodingError("the registry's token service gave no token") from None
            self._header = {"Authorization": f"Bearer {token}"}
        else:
            self._header = self._basic
        request.headers.update(self._header)
        yield request


def _credentials(hosts: tuple[str, ...]) -> str | None:
    """`user:password` in base64, from the JSON of a pull Secret or of `docker login`."""
    file = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json").expanduser()
    given = os.environ.get(AUTH_VARIABLE)
    try:
        auths = json.loads(given or (file.read_text() if file.is_file() else "{}")).get("auths") or {}
        for address, entry in auths.items():
            if address.split("://")[-1].partition("/")[0] in hosts:
                if "username" in entry and "password" in entry:
                    return base64.b64encode(f"{entry['username']}:{entry['password']}".encode()).decode()
                if entry.get("auth"):
                    return base64.b64encode(base64.b64decode(entry["auth"])).decode()
    except (OSError, ValueError, AttributeError, TypeError):  # The error's text could quote a password.
        raise ModelNotFoundError(
            f"cannot read {AUTH_VARIABLE if given else file} as the JSON of Docker's config.json"
        ) from None
    return None
