"""How far real engines fall short of the hardware's peaks. scripts/fit_planner.py finds the constants."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

USABLE_MEMORY = 0.9
"""The share for weights and KV, as in vLLM."""
DATAFLOW_MEMORY = 0.85
"""The share of peak bandwidth that SambaNova's paper on the SN40L reports for decoding."""


@dataclass(frozen=True)
class Efficiency:
    """The fitted constants of the performance model."""

    memory: float = 0.816
    """The share of peak bandwidth that a step reaches."""
    compute: float = 0.726
    """The share of peak operations."""
    link: float = 0.576
    """The share of a link's speed."""
    layer_seconds: float = 57.7e-6
    """For a layer's small kernels. An index for sparse attention counts as half a layer."""
    expert_layer_seconds: float = 13.2e-6
    """For routing, in a layer with experts."""
    activation_passes: float = 12.6
    """How often a token's activations are read or written in a layer, and again for each chosen expert."""
    reduce_seconds: float = 3.35e-6
    """The latency of one exchange among devices, for each doubling of their number."""
    network_seconds: float = 78.3e-6
    """What crossing nodes adds to that, for each doubling of the number of nodes."""
    dispatch_seconds: float = 28.2e-6
    """What an exchange between attention groups adds, since each waits for the slowest."""
    sequence_seconds: float = 11.2e-6
    """For scheduling and sampling one sequence in one step."""
    prompt_layer_seconds: float = 456e-6
    """The minimum time per layer in a step with a prompt, whose kernels are launched one by one."""
    bunching: float = 0.125
    """The share of the other users whose prompts are ahead of a new one. It counts only in TTFT."""
    request_seconds: float = 0.0798
    """For HTTP and tokenising. It counts only in TTFT."""


class EngineFactors(NamedTuple):
    """How one engine differs from the default."""

    overheads: float = 1.0
    """Its fixed times for a layer, as a multiple."""
    fp8_kv: bool = False
    """Whether the engine is usually run with KV in fp8 when the weights are in fp8 or fp4."""
    deployable: bool = False
    """Whether Tercet can deploy it."""


DEFAULT = Efficiency()
ENGINES: Mapping[str, EngineFactors] = {
    "sglang": EngineFactors(1.22, fp8_kv=True),
    "trtllm": EngineFactors(0.80, fp8_kv=True),
    "vllm": EngineFactors(1.02, deployable=True),
}


def find_engine(given: str) -> EngineFactors:
    """The factors for `--engine`, in any spelling. An unknown engine gets the default ones."""
    name = "".join(filter(str.isalnum, given.lower()))
    return ENGINES.get(name.replace("tensorrt", "trt"), EngineFactors())


def for_engine(base: Efficiency, factors: EngineFactors) -> Efficiency:
    return replace(
        base,
        layer_seconds=base.layer_seconds * factors.overheads,
        reduce_seconds=base.reduce_seconds * factors.overheads,
        expert_layer_seconds=base.expert_layer_seconds * factors.overheads,
    )


def for_dataflow(base: Efficiency) -> Efficiency:
    """A dataflow device launches no kernels and keeps activations on chip. Its links wait as a GPU's do."""
    saved = ("layer_seconds", "prompt_layer_seconds", "expert_layer_seconds", "activation_passes")
    return replace(base, memory=DATAFLOW_MEMORY, **dict.fromkeys(saved, 0))
