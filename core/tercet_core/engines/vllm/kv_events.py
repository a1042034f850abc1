"""Makes a vLLM server publish its KV events to `tercet_vllm.kv_events`, which tells gateways what it caches.

The events hold every prompt and anyone may subscribe, so they go only to sockets in a private folder.
"""

import json
from typing import NamedTuple

from tercet_core.engines.driver import WorkerPlacement
from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.engines.vllm.rules import version_of
from tercet_core.resources.pool import PoolSpec

_MIDDLEWARE = "tercet_vllm.kv_events.middleware.KvPagesMiddleware"
_SETTINGS_VARIABLE = "TERCET_KV_EVENTS"
_READABLE_SINCE = (0, 32)
_BATCHES = 1000
"""The steps whose events vLLM keeps for replay, and for a slow reader. Its defaults could take gigabytes."""


class KvEvents(NamedTuple):
    """What a server's command needs for it. Both are empty if gateways have to estimate."""

    args: tuple[str, ...]
    env: dict[str, str]


def kv_events(pool: PoolSpec, config: VllmConfig, placement: WorkerPlacement) -> KvEvents:
    if not (placement.plugin_dir and (prefix := placement.runtime_prefix) and _can_report(pool, config)):
        return KvEvents((), {})
    # vLLM gives each data-parallel engine an endpoint of its own only if `inproc` or `tcp` is in the text.
    endpoint, replay = (f"ipc://{prefix}{name}-inproc" for name in ("events", "replay"))
    publisher = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": endpoint,
        "replay_endpoint": replay,
        **dict.fromkeys(("buffer_steps", "hwm"), _BATCHES),
    }
    reporter = {
        "endpoint": endpoint,
        "replay": replay,
        "engines": config.layout.data,
        "socket": f"{prefix}pages",
    }
    return KvEvents(
        (f"--kv-events-config={json.dumps(publisher, separators=(',', ':'))}", f"--middleware={_MIDDLEWARE}"),
        {_SETTINGS_VARIABLE: json.dumps(reporter)},
    )


def _can_report(pool: PoolSpec, config: VllmConfig) -> bool:
    names = config.options.keys() - {"--data-parallel-size"}
    return not (
        pool.embeds
        or "--kv-events-config" in names  # vLLM has one publisher, which is then the user's.
        or any(it.startswith(("--data-parallel-", "-dp")) for it in names)  # Its ranks may be anywhere.
        or any(it.name == "VLLM_USE_RUST_FRONTEND" for it in pool.env)  # That runs no Python middleware.
        or (version_of(config.image) or _READABLE_SINCE) < _READABLE_SINCE
    )
