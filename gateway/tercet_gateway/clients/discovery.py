"""Finding workers on Kubernetes, from the EndpointSlices of their Services.

Each round lists the slices and then watches them for a bounded time. So a watch that was cut, went silent or
fell too far behind heals in the same way, and the last known workers stay in use meanwhile.
"""

import asyncio
import json
import logging
import os
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp

from tercet_core.errors import TercetError
from tercet_core.settings.process import EngineName, ServiceWorkers, WorkerRole
from tercet_gateway.clients.lines import read_lines
from tercet_gateway.clients.registry import WorkerEndpoint
from tercet_proto.transport import join_address

log = logging.getLogger(__name__)

Slice = Mapping[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_SERVICE_LABEL = "kubernetes.io/service-name"
_ENGINES: dict[str, EngineName] = {"grpc": "tercet", "http": "vllm"}
"""By the name of the port, since a pool whose engine is being changed has pods of both."""
_WATCH_SECONDS = 30
_ANSWER_SECONDS = 10
_RETRY_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class ApiServer:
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
    """The address and port name of each ready pod, though it is in a slice per IP family, and in two while
    it moves."""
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


async def follow_services(
    api: ApiServer,
    services: ServiceWorkers,
    found: Callable[[set[WorkerEndpoint]], None],
    found_tools: Callable[[set[str]], None],
    failed: Callable[[], None],
) -> None:
    """Until cancelled."""
    complaint = ""
    async with aiohttp.ClientSession(api.url, connector=aiohttp.TCPConnector(ssl=api.tls)) as client:
        while True:
            try:
                async for slices in _round(client, api, services):
                    found(ready_endpoints(slices, services))
                    found_tools(ready_tools(slices, services))
                    complaint = ""
            except Exception as error:  # Whatever it was, stopping would freeze the list of workers for good.
                failed()
                if complaint != (complaint := str(error) or type(error).__name__):
                    log.warning("cannot follow the EndpointSlices in %s: %s", services.namespace, complaint)
            await asyncio.sleep(_RETRY_SECONDS if complaint else _RETRY_SECONDS / 10)


async def _round(
    client: aiohttp.ClientSession, api: ApiServer, services: ServiceWorkers
) -> AsyncIterator[Collection[Slice]]:
    """All the slices: as listed, and after each change."""
    path = f"/apis/discovery.k8s.io/v1/namespaces/{services.namespace}/endpointslices"
    names = filter(None, (services.prefill_service, services.decode_service, services.tools_service))
    query = {"labelSelector": f"{_SERVICE_LABEL} in ({','.join(names)})"}
    token = await asyncio.to_thread(api.token_file.read_text)
    headers = {"Authorization": f"Bearer {token.strip()}"}

    timeout = aiohttp.ClientTimeout(_ANSWER_SECONDS)
    async with client.get(
        path, params=query, headers=headers, timeout=timeout, raise_for_status=True
    ) as reply:
        listing = await reply.json()
    slices = {item["metadata"]["name"]: item for item in listing.get("items") or ()}
    yield slices.values()

    version = listing["metadata"]["resourceVersion"]
    query |= {"watch": "true", "resourceVersion": version, "timeoutSeconds": str(_WATCH_SECONDS)}
    timeout = aiohttp.ClientTimeout(_WATCH_SECONDS + _ANSWER_SECONDS)
    async with client.get(
        path, params=query, headers=headers, timeout=timeout, raise_for_status=True
    ) as reply:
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
