"""The performance model of one copy of a model on some devices: what fits, and how long a step takes.

Every matrix is split evenly among the devices. Counts may be arrays, so that a whole trace is costed at once.
A layer with a window holds only the tokens in it, as in vLLM.
"""

import math
import sys
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tercet.plan import efficiency
from tercet.plan.devices import DeviceSpecs
from tercet.plan.efficiency import Efficiency, EngineFactors
from tercet.plan.windows import Amount, WindowedCost
from tercet_core.models.attention import AttentionLayer
from tercet_core.models.dimensions import ModelDimensions

VALUE_BYTES = {"bf16": 2, "fp8": 1, "int8": 1}
CHUNK_TOKENS = 8192
"""The most prompt tokens in one step."""
MAX_DEVICES = 65_536
_BF16_BYTES = VALUE_BYTES["bf16"]


class StepTime(NamedTuple):
    """The seconds of one step, by cause."""

    weights: Amount
    compute: Amount
    kv: Amount
    links: Amount
    overhead: Amount

    @property
    def seconds(self) -> Amount:
        """Arithmetic overlaps the reading of weights, though only partly where the two times are close."""
        return np.hypot(self.weights, self.compute) + self.kv + self.links + self.overhead


@dataclass(frozen=True)
class Replica:
    """One copy of a model on `count` devices, with given formats for weights and KV."""

    model: ModelDimensions
    device: DeviceSpecs
    count: int
    weights: str
    kv: str
    constants: Efficiency

    @classmethod
    def of(
        cls, model: ModelDimensions, device: DeviceSpecs, count: int, weights: str, kv: str, engine: str
    ) -> Self:
        """`kv` may be `auto`."""
        factors = efficiency.find_engine(engine)
        constants = efficiency.for_engine(efficiency.DEFAULT, factors)
        if device.dataflow:
            constants = efficiency.for_dataflow(efficiency.DEFAULT)
        kv = _usual_kv(device, weights, factors) if kv == "auto" else kv
        return cls(model, device, count, weights, kv, constants)

    @cached_property
    def weight_bytes(self) -> int:
        """Embeddings keep 16 bits."""
        model = self.model
        layers = (model.common_parameters + model.experts.routed_parameters) * VALUE_BYTES[self.weights]
        return layers + model.embedding_parameters * _BF16_BYTES

    @cached_property
    def sent_bytes(self) -> WindowedCost:
        """One copy of a sequence's KV."""
        return WindowedCost((it.kv.window, self._bytes(it)) for it in self.model.attention)

    @cached_property
    def held_bytes(self) -> WindowedCost:
        """A sequence's KV, with the copies made when devices outnumber KV heads."""
        return WindowedCost((it.kv.window, self._all_bytes(it)) for it in self.model.attention)

    @cached_property
    def usable_bytes(self) -> float:
        return self.count * self.device.memory * efficiency.USABLE_MEMORY

    @cached_property
    def kv_bytes(self) -> float:
        return max(self.usable_bytes - self.weight_bytes, 0)

    @cached_property
    def kv_tokens(self) -> int:
        """The tokens that a prefix cache holds. It keeps every layer, since a hit may end at any token."""
        return int(self.kv_bytes / self.held_bytes.per_token)

    @cached_property
    def longest_sequence(self) -> int:
        return int(min(self.held_bytes.most_tokens(self.kv_bytes), sys.maxsize))

    def sequences(self, context: float) -> float:
        """How many sequences of that length fit at once."""
        return float(self.kv_bytes / self.held_bytes.of(context))

    @property
    def splits_evenly(self) -> bool:
        return self.device.dataflow or self.model.heads % self.count == 0

    def devices_needed(self, tokens: int) -> int | None:
        """The fewest devices that hold the weights and the KV of `tokens` tokens."""
        counts = range(1, MAX_DEVICES + 1)
        at = bisect_left(counts, tokens, key=lambda count: replace(self, count=count).longest_sequence)
        return counts[at] if at < len(counts) else None

    def context_seconds(self, context: Amount) -> Amount:
        """What one sequence of that length adds to a decode step, by attending to its KV."""
        computing = self._decode_operations.of(context) / self._operations(self.kv)
        return np.maximum(self._read_bytes.of(context) / self._bandwidth, computing)

    def attending(self, new: Amount, cached: Amount = 0) -> Amount:
        """The operations of attention in reading `new` tokens that follow `cached` ones."""
        return self._prefill_operations.of_prompt(new, cached)

    def step(self, rows: Amount, context: Amount, tokens: Amount = 0, attending: Amount = 0) -> StepTime:
        """A step that decodes `rows` sequences of `context` tokens each, and reads `tokens` of prompts."""
        model, constants, width = self.model, self.constants, VALUE_BYTES[self.weights]
        experts, batch = model.experts, rows + tokens
        touched = 1 - (1 - experts.chosen_share) ** batch
        read = (model.common_parameters + experts.routed_parameters * touched) * width
        read += model.output_parameters * _BF16_BYTES
        chosen = experts.routed_parameters * experts.chosen_share
        routed = chosen * constants.compute / constants.expert_compute
        matrices = 2 * (model.common_parameters + routed) / self._operations(self.weights)
        output = 2 * model.output_parameters / self._operations("bf16")
        kernels = model.layers * constants.layer_seconds + experts.layers * constants.expert_layer_seconds
        return StepTime(
            weights=read / self._bandwidth,
            compute=matrices * batch + output * rows + attending / self._operations(self.kv),
            kv=rows * self.context_seconds(context),
            links=2 * model.layers * self._reduce_seconds(batch),
            overhead=kernels + rows * constants.sequence_seconds,
        )

    def prompt_step(self, new: Amount, cached: Amount = 0, rows: float = 0) -> tuple[Amount, StepTime]:
        """The number of steps that a prompt takes beside `rows` decoding sequences, and their mean time."""
        chunks = np.ceil(new / CHUNK_TOKENS)
        return chunks, self.step(rows, 0, new / chunks, self.attending(new, cached) / chunks)

    def prompt_seconds(self, new: Amount, cached: Amount = 0) -> Amount:
        """The time to read a prompt on an idle replica."""
        chunks, step = self.prompt_step(new, cached)
        return chunks * np.maximum(step.seconds, self.least_prompt_seconds)

    def prompt_work(self, new: Amount, cached: Amount = 0) -> Amount:
        """The part of `prompt_seconds` that batching with other prompts cannot save."""
        chunks, step = self.prompt_step(new, cached)
        return chunks * (step.compute + step.links - self.step(0, 0).links)

    def prompt_delay(self, new: Amount, cached: Amount = 0, rows: float = 1) -> Amount:
        """The time that a prompt adds to the steps of `rows` decoding sequences."""
        chunks, step = self.prompt_step(new, cached, rows)
        return chunks * (np.maximum(step.seconds, self.least_prompt_seconds) - self.step(rows, 0).seconds)

    @property
    def least_prompt_seconds(self) -> float:
        return self.model.layers * self.constants.prompt_layer_seconds

    @cached_property
    def _read_bytes(self) -> WindowedCost:
        return WindowedCost((it.attended, self._all_bytes(it)) for it in self.model.attention)

    @cached_property
    def _decode_operations(self) -> WindowedCost:
        return WindowedCost((it.attended, it.decode_operations) for it in self.model.attention)

    @cached_property
    def _prefill_operations(self) -> WindowedCost:
        return WindowedCost((it.attended, it.prefill_operations) for it in self.model.attention)

    def _bytes(self, layer: AttentionLayer) -> float:
        return layer.kv.values_per_token * (layer.value_bytes or VALUE_BYTES[self.kv])

    def _all_bytes(self, layer: AttentionLayer) -> float:
        """A token's bytes on all devices. Dataflow devices split by position, and so make no copies."""
        return self._bytes(layer) * (1 if self.device.dataflow else max(self.count / layer.kv.heads, 1))

    @property
    def _bandwidth(self) -> float:
        return self.count * self.device.bandwidth * self.constants.memory

    def _operations(self, number_format: str) -> float:
        return self.count * self.device.operations_in(number_format) * self.constants.compute

    def _reduce_seconds(self, batch: Amount) -> Amount:
        """One ring all-reduce, which sends each activation twice."""
        sent = self.model.hidden_size * _BF16_BYTES * 2 * (self.count - 1) / self.count
        speed = self.device.link_among(self.count) * self.constants.link
        return self.constants.reduce_seconds * math.log2(self.count) + sent / speed * batch


def _usual_kv(device: DeviceSpecs, weights: str, engine: EngineFactors) -> str:
    """The KV format of the measured servers, inferred from the load at which their memory ran out."""
    narrow = engine.fp8_kv or "fp4" in device.operations
    return "fp8" if weights == "fp8" and narrow and "fp8" in device.operations else "bf16"
