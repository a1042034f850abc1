"""Finds the workers: from the addresses in the settings, or on Kubernetes from their EndpointSlices.

Each round lists the slices and then watches them for a bounded time. So a watch that was cut, went silent or
fell too far behind recovers in the same way, and the last known workers stay in use meanwhile.
"""

import asyncio
import json
import logging
import os
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import aiohttp

from tercet_core.errors import TercetError
from tercet_core.settings.process import WORKER_ROLES, EngineName, ServiceWorkers, StaticWorkers, WorkerRole
from tercet_gateway.clients.lines import read_lines
from tercet_gateway.clients.registry import ENGINE_CLIENTS, WorkerEndpoint, WorkerRegistry
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_proto.transport import join_address

log = logging.getLogger(__name__)

Slice = Mapping[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_SERVICE_LABEL = "kubernetes.io/service-name"
_ENGINES = {client.port_name: engine for engine, client in ENGINE_CLIENTS.items()}
"""A pod's port name gives its engine, since a pool whose engine is being changed has pods of both."""
_WATCH_SECONDS = 30
_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 1.0


class ApiServer(NamedTuple):
    """The Kubernetes API server's address and credentials."""

    url: str
    token_file: Path
    """Read for every call, since the kubelet replaces the token."""
    tls: ssl.SSLContext | bool = True

    @classmethod
    def in_cluster(cls) -> Self:
        try:
            host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
            tls = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        except (KeyError, ValueError, OSError):
            raise TercetError(
                "finding workers by Service needs a pod with its service account mounted; "
                "elsewhere, list the workers' addresses"
            ) from None
        return cls(f"https://{join_address(host, port)}", _ACCOUNT / "token", tls)


class WorkerDiscovery:
    """Keeps the worker registry and the tool pool's client up to date with the pool's workers."""

    def __init__(self, registry: WorkerRegistry, tools: ToolPoolClient, on_error: Callable[[], None]) -> None:
        self._registry = registry
        self._tools = tools
        self._on_error = on_error
        self._source: tuple[StaticWorkers | ServiceWorkers, EngineName] | None = None
        self._watch: asyncio.Task[None] | None = None
        self._has_listed = False

    def configure(self, workers: StaticWorkers | ServiceWorkers, engine: EngineName) -> None:
        if (workers, engine) == self._source:
            return
        previous = self._watch
        if isinstance(workers, StaticWorkers):
            listed = ((role, address) for role in WORKER_ROLES for address in getattr(workers, role))
            self._update({WorkerEndpoint(*it, engine) for it in listed}, set(workers.tools))
            self._watch = None
        else:
            self._watch = asyncio.create_task(self._watch_services(ApiServer.in_cluster(), workers))
        if previous:
            previous.cancel()
        self._source = workers, engine

    def waiting_for(self) -> str:
        """What a ready gateway still lacks: the first list, or a connection to each static address."""
        if not self._has_listed:
            return "the list of workers"
        if self._watch:
            return ""
        workers = [f"{role} worker {address}" for role, address, _ in self._registry.unconnected()]
        return ", ".join(workers or [f"tool worker {address}" for address in self._tools.unconnected()])

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])

    def _update(self, endpoints: set[WorkerEndpoint], tools: set[str]) -> None:
        self._has_listed = True
        self._registry.update(endpoints)
        self._tools.update(tools)

    async def _watch_services(self, api: ApiServer, services: ServiceWorkers) -> None:
        failure = ""
        async with aiohttp.ClientSession(api.url, connector=aiohttp.TCPConnector(ssl=api.tls)) as client:
            while True:
                try:
                    async for slices in _list_and_watch(client, api, services):
                        self._update(ready_endpoints(slices, services), ready_tools(slices, services))
                        failure = ""
                except Exception as error:  # Stopping on any error would freeze the list of workers for good.
                    self._on_error()
                    if failure != (failure := str(error) or type(error).__name__):
                        log.warning("cannot follow the EndpointSlices in %s: %s", services.namespace, failure)
                await asyncio.sleep(_RETRY_SECONDS if failure else _RETRY_SECONDS / 10)


def ready_endpoints(slices: Collection[Slice], services: ServiceWorkers) -> set[WorkerEndpoint]:
    roles: dict[WorkerRole, str] = {"prefill": services.prefill_service, "decode": services.decode_service}
    return {
        WorkerEndpoint(role, address, _ENGINES[port])
        for role, service in roles.items()
        for address, port in _ready(slices, service, _ENGINES)
    }


def ready_tools(slices: Collection[Slice], services: ServiceWorkers) -> set[str]:
    service = services.tools_service
    return {address for address, _ in _ready(slices, service, ["grpc"])} if service else set()


def _ready(slices: Iterable[Slice], service: str, port_names: Collection[str]) -> Iterable[tuple[str, str]]:
    """One address and port name for each ready pod, although a pod can be in several slices."""
    pods: dict[str, tuple[str, str]] = {}
    for item in sorted(slices, key=lambda item: item.get("addressType") != "IPv4"):
        ports = {port.get("name"): port.get("port") for port in item.get("ports") or ()}
        name = next((name for name in port_names if ports.get(name)), None)
        if item["metadata"].get("labels", {}).get(_SERVICE_LABEL) != service or name is None:
            continue
        for entry in item.get("endpoints") or ():
            conditions = entry.get("conditions") or {}
            if conditions.get("ready") is not False and not conditions.get("terminating"):
                host = entry["addresses"][0]
                pod = (entry.get("targetRef") or {}).get("uid") or host
                pods.setdefault(pod, (join_address(host, ports[name]), name))
    return pods.values()


async def _list_and_watch(
    client: aiohttp.ClientSession, api: ApiServer, services: ServiceWorkers
) -> AsyncIterator[Collection[Slice]]:
    """Yields all the slices, first as listed and then after each change."""
    path = f"/apis/discovery.k8s.io/v1/namespaces/{services.namespace}/endpointslices"
    names = filter(None, (services.prefill_service, services.decode_service, services.tools_service))
    query = {"labelSelector": f"{_SERVICE_LABEL} in ({','.join(names)})"}
    token = (await asyncio.to_thread(api.token_file.read_text)).strip()
    get = partial(client.get, path, headers={"Authorization": f"Bearer {token}"}, raise_for_status=True)

    async with get(params=query, timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS)) as reply:
        listing = await reply.json()
    slices = {item["metadata"]["name"]: item for item in listing.get("items") or ()}
    yield slices.values()

    version = listing["metadata"]["resourceVersion"]
    query |= {"watch": "true", "resourceVersion": version, "timeoutSeconds": str(_WATCH_SECONDS)}
    async with get(params=query, timeout=aiohttp.ClientTimeout(_WATCH_SECONDS + _TIMEOUT_SECONDS)) as reply:
        async for line in read_lines(reply.content):
            event = json.loads(line)
            item = event["object"]
            if event["type"] == "ERROR":
                raise ValueError(item.get("message", "the watch failed"))
            if event["type"] == "DELETED":
                slices.pop(item["metadata"]["name"], None)
            elif event["type"] != "BOOKMARK":
                slices[item["metadata"]["name"]] = item
            yield slices.values()
