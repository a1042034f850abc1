"""The environment variables of a vLLM server, and the ports that it needs beside its API's."""

from typing import NamedTuple, Self

from tercet_core.engines.driver import STARTUP_SECONDS, WorkerPlacement
from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.engines.vllm.layout import Layout

ADDRESS_VARIABLES = ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST")
_SIDE_CHANNEL_PORT = 5600


class Ports(NamedTuple):
    """Consecutive ports that the pods of a replica share."""

    side_channel: int
    """NIXL's. Each data-parallel engine adds its rank to it."""
    launcher: int
    master: int
    rpc: int

    @classmethod
    def of(cls, placement: WorkerPlacement, layout: Layout) -> Self:
        first = placement.extra_port or _SIDE_CHANNEL_PORT
        return cls(first, *range(first + layout.data, first + layout.data + 3))

    @staticmethod
    def needed(layout: Layout) -> int:
        return layout.data + (3 if layout.nodes > 1 else 0)


def server_environment(config: VllmConfig, placement: WorkerPlacement) -> dict[str, str]:
    spec, ports = config.group.spec, Ports.of(placement, config.layout)
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports.side_channel),
    }
    if placement.model_facts.recurrent:  # With the state's default layout, NIXL would not start.
        env["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
    per_rank = placement.threads and max(placement.threads // spec.devices, 1)
    if threads := spec.threads or per_rank:
        env["OMP_NUM_THREADS"] = str(threads)
    elif config.on_cpu and placement.plugin_dir:
        env["TERCET_CPU_RANKS"] = str(config.layout.pod_ranks)  # The launcher divides the CPUs by it.
    if threads or "TERCET_CPU_RANKS" in env:
        # If vLLM bound its threads, every server on a machine would choose the same cores.
        env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # An eager CPU server skips its warm-up, and would then compile its sampler during the first request.
    if config.on_cpu and config.options.get("--enforce-eager") is True:
        env["TORCH_COMPILE_DISABLE"] = "1"
    if not placement.older_pods:
        env["VLLM_ENGINE_READY_TIMEOUT_S"] = str(STARTUP_SECONDS)
    if spec.nodes > 1:
        env["TERCET_LAUNCHER_PORT"] = str(ports.launcher)
    return env


def loopback_environment(*, on_cpu: bool = True) -> dict[str, str]:
    """The variables that keep a server, its ranks and its KV transfers on 127.0.0.1."""
    interfaces = dict.fromkeys(("UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    transports = {"UCX_TLS": "tcp,self"} if on_cpu else {}
    return dict.fromkeys(ADDRESS_VARIABLES, "127.0.0.1") | interfaces | transports
