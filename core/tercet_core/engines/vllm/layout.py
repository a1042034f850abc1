"""How a replica's ranks are laid out over its pods, and the layouts that vLLM would not start with."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tercet_core.engines.group import WorkerGroup
from tercet_core.engines.vllm.arguments import PARALLEL_SIZES
from tercet_core.errors import FieldError
from tercet_core.resources.pool import WorkerSpec

_BETWEEN_PODS = (
    "--nnodes",
    "--node-rank",
    "--master-addr",
    "--master-port",
    "--distributed-executor-backend",
    "--data-parallel-address",
    "--data-parallel-backend",
    "--data-parallel-external-lb",
    "--data-parallel-hybrid-lb",
    "--data-parallel-multi-port-external-lb",
    "--data-parallel-rank",
    "--data-parallel-rpc-port",
    "--data-parallel-size-local",
    "--data-parallel-start-rank",
)
"""The arguments that join a replica's pods. Tercet sets those that it needs."""


@dataclass(frozen=True)
class Layout:
    """The parallel sizes of one replica, after any that the user's arguments give."""

    nodes: int
    tensor: int
    pipeline: int
    data: int
    context: int

    @classmethod
    def of(cls, spec: WorkerSpec, options: Mapping[str, Any]) -> Self:
        return cls(spec.nodes, *(options.get(name, 1) for name in PARALLEL_SIZES))

    @property
    def engine_ranks(self) -> int:
        """The ranks of one data-parallel engine, which has its own scheduler and KV cache."""
        return self.tensor * self.pipeline * self.context

    @property
    def ranks(self) -> int:
        return self.engine_ranks * self.data

    @property
    def pod_ranks(self) -> int:
        return self.ranks // self.nodes

    @property
    def pod_engines(self) -> int:
        """The engines that have ranks in one pod."""
        return math.ceil(self.data / self.nodes)


def size_arguments(spec: WorkerSpec) -> Iterator[str]:
    yield f"--tensor-parallel-size={spec.tensor_size}"
    if given := spec.parallelism:
        sizes = {"pipeline": given.pipeline, "data": given.data}
        yield from (f"--{name}-parallel-size={size}" for name, size in sizes.items() if size > 1)
        if given.expert:
            yield "--enable-expert-parallel"


def check_layout(group: WorkerGroup, layout: Layout, own: Mapping[str, Any], *, one_rank_each: bool) -> None:
    """`own` are the user's arguments. `one_rank_each` is whether a device can run only one rank."""
    spec, args = group.spec, (*group.path, "vllm", "args")
    if spec.parallelism and (twice := own.keys() & set(PARALLEL_SIZES)):
        message = f"and {min(twice)} in vllm.args both give sizes"
        raise FieldError((*group.path, "parallelism"), message, "remove one of them")
    if spec.nodes > 1 and (reserved := own.keys() & set(_BETWEEN_PODS)):
        raise FieldError(args, f"{min(reserved)} cannot be given with nodes", "Tercet joins the pods itself")
    if one_rank_each and layout.ranks > spec.devices * spec.nodes:
        sizes = zip(
            PARALLEL_SIZES, (layout.tensor, layout.pipeline, layout.data, layout.context), strict=True
        )
        given = " with ".join(f"{name}={size}" for name, size in sizes if size > 1)
        raise FieldError(
            (*group.path, "devices"),
            f"is {spec.devices}, but {given} takes {layout.ranks} GPUs",
            "give the sizes in parallelism instead of vllm.args",
        )
    if layout.ranks % layout.nodes:
        message = f"is {layout.nodes}, and cannot share {layout.ranks} ranks equally"
        raise FieldError(
            (*group.path, "nodes"), message, "give the sizes in parallelism instead of vllm.args"
        )
    if layout.data % layout.nodes and layout.nodes % layout.data:
        raise FieldError(
            (*group.path, "nodes"),
            f"is {layout.nodes}, and cannot share {layout.data} data-parallel engines equally",
            "make one of nodes and the data size a multiple of the other",
        )
