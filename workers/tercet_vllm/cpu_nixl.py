"""vLLM's NIXL connector for CPUs, without its choice of cores.

The stock one pins the thread that creates it, which also runs the model, to the last core of each NUMA node.
All the ranks on a machine would then share that core.
"""

import os
from importlib.util import find_spec
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

_Stock: Any = KVConnectorFactory.get_connector_class_by_name("NixlConnector")


class NixlConnector(_Stock):  # type: ignore[misc]
    """It has the stock connector's name, by which vLLM recognises it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if find_spec("nixl") is None:
            raise RuntimeError("a handoff needs nixl: add it to vLLM's image, or set prefill.replicas to 0")
        cores = os.sched_getaffinity(0)
        super().__init__(vllm_config, role, kv_cache_config)
        os.sched_setaffinity(0, cores)
