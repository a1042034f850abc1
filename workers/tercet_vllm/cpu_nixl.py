"""vLLM's NIXL connector for CPUs, without its choice of cores and its busy waiting.

The stock one pins the thread that creates it, which also runs the model, to the last core of each NUMA node.
All the ranks on a machine would then share that core. Each rank would also keep a core busy while it is idle,
because NIXL's progress thread polls without ever sleeping.
"""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

_Stock: Any = KVConnectorFactory.get_connector_class_by_name("NixlConnector")
_POLL_MICROSECONDS = 1000
"""How long the progress thread sleeps at most. Traffic wakes it at once."""


class NixlConnector(_Stock):  # type: ignore[misc]
    """It has the stock connector's name, by which vLLM recognises it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if find_spec("nixl") is None:
            raise RuntimeError("a handoff needs nixl: add it to vLLM's image, or set prefill.replicas to 0")
        cores = os.sched_getaffinity(0)
        # NIXL's Python API has no option for the timeout, and sets it just before it makes the agent.
        bindings = sys.modules[nixl_utils.NixlWrapper.__module__].nixlBind
        stock_agent = bindings.nixlAgent

        def sleeping_agent(name: str, config: Any) -> Any:
            with suppress(AttributeError):  # Not every release of NIXL lets it be changed.
                config.pthrDelay = _POLL_MICROSECONDS
            return stock_agent(name, config)

        with patch.object(bindings, "nixlAgent", sleeping_agent):
            super().__init__(vllm_config, role, kv_cache_config)
        os.sched_setaffinity(0, cores)
