"""The performance model of one copy of a model on some devices: what fits, and how long a step takes.

Every matrix is split evenly among the devices. Counts may be arrays, so that a whole trace is costed at once.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tercet.plan import efficiency
from tercet.plan.devices import DeviceSpecs
from tercet.plan.efficiency import Efficiency, EngineFactors
from tercet_core.models.config import ModelConfig

Amount = Any
"""A number, or an array of them."""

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

    model: ModelConfig
    device: DeviceSpecs
    count: int
    weights: str
    kv: str
    constants: Efficiency

    @classmethod
    def of(
        cls, model: ModelConfig, device: DeviceSpecs, count: int, weights: str, kv: str, engine: str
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
    def token_bytes(self) -> int:
        """The bytes of one copy of one token's KV."""
        return self.model.kv_spec.values_per_token * VALUE_BYTES[self.kv]

    @cached_property
    def held_token_bytes(self) -> float:
        """Includes the copies made when devices outnumber KV heads. Dataflow devices split by position."""
        copies = 1 if self.device.dataflow else max(self.count / self.model.kv_spec.by_layer[0].heads, 1)
        return self.token_bytes * copies

    @cached_property
    def usable_bytes(self) -> float:
        return self.count * self.device.memory * efficiency.USABLE_MEMORY

    @cached_property
    def kv_tokens(self) -> int:
        return max(int((self.usable_bytes - self.weight_bytes) / self.held_token_bytes), 0)

    @property
    def splits_evenly(self) -> bool:
        return self.device.dataflow or self.model.heads % self.count == 0

    def devices_needed(self, tokens: int) -> int | None:
        """The fewest devices that hold the weights and the KV of `tokens` tokens."""
        counts = range(1, MAX_DEVICES + 1)
        at = bisect_left(counts, tokens, key=lambda count: replace(self, count=count).kv_tokens)
        return counts[at] if at < len(counts) else None

    @cached_property
    def seconds_per_context_token(self) -> float:
        """What each token that a sequence attends to adds to a decode step."""
        operations = self.model.layers * self.model.attention.decode_operations
        return max(self.held_token_bytes / self._bandwidth, operations / self._operations(self.kv))

    def step(self, rows: Amount, context: Amount, tokens: Amount = 0, pairs: Amount = 0) -> StepTime:
        """A step that decodes `rows` over `context` tokens and reads `tokens` with `pairs` to attend."""
        model, constants, width = self.model, self.constants, VALUE_BYTES[self.weights]
        experts, batch = model.experts, rows + tokens
        touched = 1 - (1 - experts.chosen_share) ** batch
        read = (model.common_parameters + experts.routed_parameters * touched) * width
        read += model.output_parameters * _BF16_BYTES
        chosen = experts.routed_parameters * experts.chosen_share
        routed = chosen * constants.compute / constants.expert_compute
        matrices = 2 * (model.common_parameters + routed) / self._operations(self.weights)
        output = 2 * model.output_parameters / self._operations("bf16")
        attention = model.layers * model.attention.prefill_operations / self._operations(self.kv)
        kernels = model.layers * constants.layer_seconds + experts.layers * constants.expert_layer_seconds
        return StepTime(
            weights=read / self._bandwidth,
            compute=matrices * batch + output * rows + attention * pairs,
            kv=self.seconds_per_context_token * context,
            links=2 * model.layers * self._reduce_seconds(batch),
            overhead=kernels + rows * constants.sequence_seconds,
        )

    def prompt_step(self, new: Amount, cached: Amount = 0, rows: float = 0) -> tuple[Amount, StepTime]:
        """The number of steps that a prompt takes beside `rows` decoding sequences, and their mean time."""
        chunks = np.ceil(new / CHUNK_TOKENS)
        return chunks, self.step(rows, 0, new / chunks, new * (cached + new / 2) / chunks)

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
