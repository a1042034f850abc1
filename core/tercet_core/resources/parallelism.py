"""How one replica divides a model between its devices."""

from pydantic import Field

from tercet_core.resources.base import Section

MAX_NODES = 64
_MAX_SIZE = 1024


class ParallelismSpec(Section):
    """The sizes of a replica's parallelism. Their product is its ranks, which its pods share equally."""

    tensor: int | None = Field(None, ge=1, le=_MAX_SIZE)
    """Devices that split each layer. Unset: `devices` x `nodes`, divided by the other two sizes."""
    pipeline: int = Field(1, ge=1, le=_MAX_SIZE)
    """Stages that each hold a run of layers. Not on a decode role that receives KV."""
    data: int = Field(1, ge=1, le=_MAX_SIZE)
    """Copies of the attention layers, each with its own requests and KV."""
    expert: bool = False
    """Whether each device holds some experts whole, instead of a slice of every expert."""
