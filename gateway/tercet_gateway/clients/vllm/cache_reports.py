"""Keeps a server's `prefix_index` equal to what it caches. `tercet_vllm.kv_events` is the other end.

While there are no reports, or they are incomplete, the gateway also counts what it has sent to the server.
"""

import asyncio
import logging
from base64 import b64decode
from http import HTTPStatus

from tercet_gateway.clients.vllm.api import VllmApi, VllmCallError
from tercet_gateway.clients.vllm.messages import Json
from tercet_gateway.routing.worker_state import DataParallelEngine, WorkerState

log = logging.getLogger(__name__)

PATH = "/v1/tercet/kv_pages"
RETRY_SECONDS = 1.0
_STREAM_SECONDS = 330.0
"""The server ends each stream after 5 minutes, so one that lasts longer has a dead connection."""


async def follow_cache(api: VllmApi, state: WorkerState) -> None:
    """Runs until it is cancelled, or the server turns out to have no reports."""
    while True:
        pause = asyncio.get_running_loop().time() + RETRY_SECONDS
        try:
            async with api.subscribe(PATH, _STREAM_SECONDS) as reports:
                async for report in reports:
                    record_report(state, report)
                    await asyncio.sleep(0)  # A large cache comes as many reports at once.
        except VllmCallError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                log.info("%s does not report its cache, so routing estimates it", state.address)
                return
            log.debug("the cache reports of %s broke off: %s", state.address, error)
        forget_reports(state)
        await asyncio.sleep(pause - asyncio.get_running_loop().time())


def record_report(state: WorkerState, report: Json) -> None:
    added, removed, index = b64decode(report["added"]), b64decode(report["removed"]), state.prefix_index
    if report["engines"] > 1:
        state.engines = state.engines or [DataParallelEngine() for _ in range(report["engines"])]
        state.engines[report["engine"]].prefix_index.report(added, removed)
        index.report_union(added, removed, [it.prefix_index for it in state.engines])
    else:
        index.report(added, removed)
    complete, certain = bool(report["complete"]), not (report["hybrid"] or state.engines)
    if complete and not state.capabilities.reports_cache:
        index.clear_predictions()
    state.capabilities = state.capabilities._replace(reports_cache=complete, hits_reported_pages=certain)


def forget_reports(state: WorkerState) -> None:
    state.prefix_index.clear_reports()
    state.engines = ()
    state.capabilities = state.capabilities._replace(reports_cache=False)
