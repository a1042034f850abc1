"""Fetches the JSON reports of a pool's gateways, tool workers and fetch Job, with limits on time and size."""

import asyncio
import ipaddress
import logging
from collections.abc import Collection, Iterable, Sequence
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import aiohttp

from tercet_core.settings.process import METRICS_PORT
from tercet_core.settings.reports import (
    LOAD_PATH,
    PROGRESS_PORT,
    STATUS_PATH,
    TOOLS_PATH,
    DownloadProgress,
    GatewayReport,
    LoadReport,
    PoolLoad,
    ReportModel,
    ToolReport,
    as_line,
)
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import Object, is_pod_ready

log = logging.getLogger(__name__)

ANSWER_SECONDS = 1.5
MAX_ANSWER_BYTES = 65_536

_Report = TypeVar("_Report", LoadReport, ToolReport, GatewayReport)
_Answer = TypeVar("_Answer", bound=ReportModel)


class ToolReports(NamedTuple):
    """The reports of those tool workers of a pool that answered."""

    reports: Sequence[ToolReport] = ()
    complete: bool = False
    """Whether there is a ready worker, and each one answered."""


def new_session() -> aiohttp.ClientSession:
    """A session with no proxy and no connection limit, so that one pool never waits for another."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    )


def gateway_urls(pool: str, pods: Iterable[CachedObject]) -> list[str]:
    return _urls(pool, "gateway", pods, LOAD_PATH)


def tool_urls(pool: str, pods: Iterable[CachedObject]) -> list[str]:
    """Leaves out stopping pods, which take no new calls and would look like workers that do not answer."""
    return _urls(pool, "tools", (pod for pod in pods if not pod.is_deleting), TOOLS_PATH)


async def poll_load(session: aiohttp.ClientSession, pool: str, urls: Sequence[str]) -> PoolLoad | None:
    """None if no gateway answered."""
    reports = await _ask_all(session, LoadReport, pool, urls)
    return PoolLoad.combined(reports, complete=len(reports) == len(urls)) if reports else None


async def poll_tools(session: aiohttp.ClientSession, pool: str, urls: Sequence[str]) -> ToolReports:
    reports = await _ask_all(session, ToolReport, pool, urls)
    return ToolReports(reports, complete=bool(reports) and len(reports) == len(urls))


async def poll_gateway(session: aiohttp.ClientSession, pool: str, pod: CachedObject) -> GatewayReport | None:
    """None if the pod is not ready, or gives no report."""
    reports = await _ask_all(session, GatewayReport, pool, _urls(pool, "gateway", [pod], STATUS_PATH))
    return reports[0] if reports else None


async def poll_download(pods: Iterable[Object], sources: Collection[str]) -> DownloadProgress | None:
    """None unless one of a fetch Job's pods is downloading one of `sources`.

    On a node's network, the Job that answers may be another pool's.
    """
    async with new_session() as session:
        for status in (pod.get("status", {}) for pod in pods):
            if status.get("phase") == "Running" and status.get("podIP"):
                found = await _ask(session, DownloadProgress, _url(status["podIP"], PROGRESS_PORT, "/"))
                return found if found and found.source in map(as_line, sources) else None
    return None


def _url(ip: str, port: int, path: str) -> str:
    address = ipaddress.ip_address(ip)
    return f"http://{f'[{address}]' if address.version == 6 else address}:{port}{path}"


def _urls(pool: str, role: names.Role, pods: Iterable[CachedObject], path: str) -> list[str]:
    """A URL for each ready pod of the role's Deployment. A label alone does not show that."""
    urls = []
    for pod in pods:
        status, owner = pod.body.get("status", {}), pod.controller
        ours = pod.deployment_name == names.child_name(pool, role)
        if ours and owner.get("kind") == "ReplicaSet" and is_pod_ready(pod.body) and status.get("podIP"):
            urls.append(_url(status["podIP"], METRICS_PORT, path))
    return urls


async def _ask_all(
    session: aiohttp.ClientSession, kind: type[_Report], pool: str, urls: Sequence[str]
) -> list[_Report]:
    answers = await asyncio.gather(*(_ask(session, kind, url) for url in urls))
    return [report for report in answers if report and report.pool == pool]


async def _ask(session: aiohttp.ClientSession, kind: type[_Answer], url: str) -> _Answer | None:
    try:
        async with asyncio.timeout(ANSWER_SECONDS), session.get(url, allow_redirects=False) as response:
            if response.status != HTTPStatus.OK:
                raise ValueError(f"HTTP {response.status}")
            body = b""
            async for part in response.content.iter_chunked(MAX_ANSWER_BYTES):
                body += part
                if len(body) > MAX_ANSWER_BYTES:
                    raise ValueError("the answer is too long")
            return kind.model_validate_json(body)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        log.debug("no report from %s: %r", url, error)
        return None
