"""How one replica divides a model between its devices."""

from pydantic import Field

from tercet_core.resources.base import Section, ValidationRule

MAX_NODES = 64
_MAX_SIZE = 1024


class ParallelismSpec(Section):
    """The sizes of a replica's parallelism. Their product is its ranks, which its pods share equally."""

    tensor: int | None = Field(None, ge=1, le=_MAX_SIZE)
    """Devices that split each layer. Unset: `devices` x `nodes`, divided by the other two sizes."""
    pipeline: int = Field(1, ge=1, le=_MAX_SIZE)
    """Stages that each hold a run of layers. Not in a pool that hands KV over with NIXL's defaults."""
    data: int = Field(1, ge=1, le=_MAX_SIZE)
    """Copies of the attention layers, each with its own requests and KV."""
    expert: bool = False
    """Whether each device holds some experts whole, instead of a slice of every expert."""


def tensor_size_in_cel(role: str) -> str:
    """`WorkerSpec.tensor_size`. `role` is an expression for the role's section, which may be optional."""
    devices, nodes, pipeline, data = (
        f"{role}.?{field}.orValue(1)"
        for field in ("devices", "nodes", "parallelism.?pipeline", "parallelism.?data")
    )
    return f"{role}.?parallelism.?tensor.orValue({devices} * {nodes} / ({pipeline} * {data}))"


SIZES_FILL_DEVICES = ValidationRule(
    "parallelism's tensor x pipeline x data must equal devices x nodes",
    f"!has(self.parallelism) || {tensor_size_in_cel('self')} * self.parallelism.pipeline"
    " * self.parallelism.data == self.devices * self.nodes",
    lambda it: (
        not it.parallelism
        or it.tensor_size * it.parallelism.pipeline * it.parallelism.data == it.devices * it.nodes
    ),
)
