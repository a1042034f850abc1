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

    memory: float = 0.773
    """The share of peak bandwidth that a step reaches."""
    compute: float = 0.719
    """The share of peak operations."""
    link: float = 0.518
    """The share of the link between devices."""
    layer_seconds: float = 39.1e-6
    """For a layer's small kernels."""
    reduce_seconds: float = 3.53e-6
    """The latency of one all-reduce, for each doubling of the number of devices."""
    sequence_seconds: float = 8.0e-6
    """For scheduling and sampling one sequence in one step."""
    prompt_layer_seconds: float = 575e-6
    """The minimum time per layer in a step with a prompt, whose kernels are launched one by one."""
    bunching: float = 0.085
    """The share of the other users whose prompts are ahead of a new one. It counts only in TTFT."""
    request_seconds: float = 0.089
    """For HTTP and tokenising. It counts only in TTFT."""
    expert_layer_seconds: float = 7.8e-6
    """For routing, in a layer with experts."""
    expert_compute: float = 0.057
    """The share of peak operations in experts. It also covers moving tokens to them."""


class EngineFactors(NamedTuple):
    """One engine's kernel times and overheads, as multiples of the default's."""

    kernels: float = 1.0
    overheads: float = 1.0
    fp8_kv: bool = False
    """Whether the engine is usually run with KV in fp8 when the weights are in fp8."""
    deployable: bool = False
    """Whether Tercet can deploy it."""


DEFAULT = Efficiency()
ENGINES: Mapping[str, EngineFactors] = {
    "sglang": EngineFactors(1.02, 1.52, fp8_kv=True),
    "trtllm": EngineFactors(0.99, 0.91, fp8_kv=True),
    "vllm": EngineFactors(1.05, 1.08, deployable=True),
}


def find_engine(given: str) -> EngineFactors:
    """The factors for `--engine`, in any spelling. An unknown engine gets the default ones."""
    name = "".join(filter(str.isalnum, given.lower()))
    return ENGINES.get(name.replace("tensorrt", "trt"), EngineFactors())


def for_engine(base: Efficiency, factors: EngineFactors) -> Efficiency:
    return replace(
        base,
        memory=base.memory / factors.kernels,
        compute=base.compute / factors.kernels,
        expert_compute=base.expert_compute / factors.kernels,
        layer_seconds=base.layer_seconds * factors.overheads,
        reduce_seconds=base.reduce_seconds * factors.overheads,
        expert_layer_seconds=base.expert_layer_seconds * factors.overheads,
    )


def for_dataflow(base: Efficiency) -> Efficiency:
    """A dataflow device launches no kernels. Its all-reduce is assumed to wait as long as a GPU's."""
    return replace(
        base, memory=DATAFLOW_MEMORY, layer_seconds=0, prompt_layer_seconds=0, expert_layer_seconds=0
    )
