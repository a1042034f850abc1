"""A small client for the API server, with objects as plain dictionaries.

The official asynchronous client supplies credentials and TLS. Every request has a deadline, so a call that
hangs delays only its own pool, and only for a bounded time.
"""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from urllib.parse import quote, urlencode
from urllib.request import getproxies

import aiohttp
from kubernetes.aio import client, config

from tercet_core.errors import TercetError
from tercet_operator.kube.kinds import Kind, Object, ObjectRef
from tercet_operator.metrics import OperatorMetrics

FIELD_MANAGER = "tercet-operator"
_PAGE_SIZE = 250
_MERGE = "application/merge-patch+json"


class KubeApiError(Exception):
    """A failed request to the API server. `code` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def refused(self) -> bool:
        """Whether the same request will fail again until someone changes something."""
        return self.code in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class KubeClient:
    """The requests that the operator makes to the API server, apart from watches."""

    def __init__(
        self,
        connection: client.ApiClient,
        metrics: OperatorMetrics | None,
        timeout: float,
        may_write: Callable[[], bool],
    ) -> None:
        self._connection = connection
        self._metrics = metrics
        self._timeout = timeout
        self._may_write = may_write

    async def get(self, ref: ObjectRef) -> Object | None:
        return await _none_on(HTTPStatus.NOT_FOUND, self._request("GET", _path(*ref)))

    async def list(self, kind: Kind, namespace: str | None, fields: str = "") -> AsyncIterator[Object]:
        query = {"limit": str(_PAGE_SIZE), "labelSelector": kind.label_selector, "fieldSelector": fields}
        while True:
            page = await self._request("GET", _path(kind, namespace), query=query)
            for item in page["items"]:
                yield {"apiVersion": kind.api_version, "kind": kind.name} | item
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return

    async def create(self, kind: Kind, obj: Object) -> Object:
        path = _path(kind, obj["metadata"]["namespace"])
        return await self._request("POST", path, obj, {"fieldManager": FIELD_MANAGER})

    async def apply(self, obj: Object, subresource: str = "", *, dry_run: bool = False) -> Object:
        """Server-side apply. A `uid` or `resourceVersion` in the object's metadata is a precondition."""
        query = {"fieldManager": FIELD_MANAGER, "force": "true", "fieldValidation": "Strict"}
        query |= {"dryRun": "All"} if dry_run else {}
        path = _path(*ObjectRef.of(obj), subresource)
        return await self._request("PATCH", path, obj, query, "application/apply-patch+yaml")

    async def apply_new(self, obj: Object) -> Object | None:
        """Creates the object by apply, or returns None if it exists. No stored object has version 1."""
        new = obj | {"metadata": obj["metadata"] | {"resourceVersion": "1"}}
        return await _none_on(HTTPStatus.CONFLICT, self.apply(new))

    async def merge(self, ref: ObjectRef, patch: Object) -> None:
        await _none_on(HTTPStatus.NOT_FOUND, self._request("PATCH", _path(*ref), patch, content_type=_MERGE))

    async def merge_as(self, manager: str, ref: ObjectRef, subresource: str, patch: Object) -> None:
        await self._request("PATCH", _path(*ref, subresource), patch, {"fieldManager": manager}, _MERGE)

    async def delete(self, ref: ObjectRef, uid: str) -> None:
        # By default a Job would leave its pods behind.
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        await _none_on(HTTPStatus.NOT_FOUND, self._request("DELETE", _path(*ref), options))

    async def _request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        """Repeats a request that gets 429 after `Retry-After`. That is safe, since it was not carried out."""
        target = f"{path}?{urlencode(query)}" if query else path
        deadline = time.monotonic() + self._timeout
        code, content, retry_after = await self._send(method, target, body, content_type)
        while code == HTTPStatus.TOO_MANY_REQUESTS and time.monotonic() < deadline:
            await asyncio.sleep(min(retry_after_seconds(retry_after), self._timeout))
            code, content, retry_after = await self._send(method, target, body, content_type)
        if code >= HTTPStatus.MULTIPLE_CHOICES:
            raise KubeApiError(code, _explain(code, content))
        answer: Object = json.loads(content)
        return answer

    async def _send(
        self, method: str, target: str, body: Object | None, content_type: str
    ) -> tuple[int, bytes, str]:
        """Returns the answer's status, its content and its `Retry-After`."""
        if method != "GET" and not self._may_write():
            raise KubeApiError(0, "this operator has not renewed its Lease in time, so it may not write")
        code = 0
        try:
            async with asyncio.timeout(self._timeout):
                _, url, headers, _, _ = await self._connection.param_serialize(
                    method,
                    target,
                    header_params={"Accept": "application/json", "Content-Type": content_type},
                    auth_settings=["BearerToken"],
                )
                response = (await self._connection.call_api(method, url, headers, body)).response
                content = await response.read()
                code = response.status
        except (aiohttp.ClientError, OSError) as error:
            raise KubeApiError(0, f"no answer from the API server: {str(error) or 'timed out'}") from None
        finally:
            if self._metrics:
                self._metrics.api_requests.labels(method, code).inc()
        return code, content, response.headers.get("Retry-After", "")


@asynccontextmanager
async def connect(
    metrics: OperatorMetrics | None, timeout: float, may_write: Callable[[], bool] = lambda: True
) -> AsyncIterator[KubeClient]:
    """Connects with the pod's service account or, outside a pod, with the current kubeconfig."""
    configuration = client.Configuration()
    try:
        if os.environ.get("KUBERNETES_SERVICE_HOST"):
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            await config.load_kube_config(  # type: ignore[no-untyped-call]
                os.environ.get("KUBECONFIG"), client_configuration=configuration
            )
    except config.ConfigException as error:
        raise TercetError(f"the operator needs a service account token or a kubeconfig: {error}") from None
    # Looking for proxies and a .netrc costs each request a thread, so do it only if a proxy is set.
    configuration.client_session_kwargs = {"trust_env": bool(getproxies().keys() & {"http", "https"})}
    async with client.ApiClient(configuration) as connection:
        yield KubeClient(connection, metrics, timeout, may_write)


async def _none_on(code: HTTPStatus, request: Awaitable[Object]) -> Object | None:
    try:
        return await request
    except KubeApiError as error:
        if error.code != code:
            raise
        return None


def _path(kind: Kind, namespace: str | None, name: str = "", subresource: str = "") -> str:
    root = "apis" if "/" in kind.api_version else "api"
    scope = ("namespaces", namespace) if namespace else ()
    parts = (*scope, kind.plural, name, subresource)
    return f"/{root}/{kind.api_version}/" + "/".join(quote(part, safe="") for part in parts if part)


def retry_after_seconds(retry_after: str) -> float:
    """The delay that a `Retry-After` header asks for. A proxy may send 0, a date or nothing."""
    return max(float(retry_after), 0.25) if retry_after.isdecimal() else 1


def _explain(code: int, content: bytes) -> str:
    """The message of the API server's Status, or the start of whatever a proxy sent instead."""
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {code}: {content[:200].decode(errors='replace').strip()}"
