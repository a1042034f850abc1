"""The performance model of one copy of a model on some devices: what fits, and how long a step takes.

The devices form attention groups. Each group has its own sequences and a copy of all but the routed experts,
split evenly among its devices. The routed experts are spread over all devices, so the groups step together.
Counts may be arrays, so that a whole trace is costed at once. A layer with a window holds only the tokens in
it, as in vLLM.
"""

import sys
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tercet.plan import efficiency, links
from tercet.plan.devices import DeviceSpecs
from tercet.plan.efficiency import Efficiency
from tercet.plan.formats import FORMATS, usual_kv, weight_formats
from tercet.plan.windows import Amount, WindowedCost
from tercet_core.models.attention import AttentionLayer
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.quantization import BF16, WeightFormats

CHUNK_TOKENS = 8192
"""The most prompt tokens that an attention group reads in one step."""
MAX_DEVICES = 65_536
_BLOCK = 128
"""The side of the blocks of fp8 weights that share a scale."""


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
    """One copy of a model on `count` devices, in `data` attention groups, with formats for weights and KV."""

    model: ModelDimensions
    device: DeviceSpecs
    count: int
    weights: str
    formats: WeightFormats
    kv: str
    constants: Efficiency
    data: int = 1

    @classmethod
    def of(
        cls, model: ModelDimensions, device: DeviceSpecs, count: int, weights: str, kv: str, engine: str
    ) -> Self:
        """`kv` may be `auto`."""
        factors = efficiency.find_engine(engine)
        constants = efficiency.for_engine(efficiency.DEFAULT, factors)
        if device.dataflow:
            constants = efficiency.for_dataflow(efficiency.DEFAULT)
        kv = usual_kv(device, weights, factors) if kv == "auto" else kv
        return cls(model, device, count, weights, weight_formats(model, weights), kv, constants)

    @property
    def tensor(self) -> int:
        """The devices in one attention group."""
        return self.count // self.data

    @property
    def nodes(self) -> int:
        return self.device.nodes(self.count)

    def groups_on(self, count: int) -> int:
        """The groups of a replica like this one on `count` devices: of the same size, if it has several."""
        return count // self.tensor if self.data > 1 and count % self.tensor == 0 else 1

    @cached_property
    def weight_bytes(self) -> int:
        """On all devices, with each group's copy."""
        copied = self.formats.total_bytes(self.model) - self._routed_bytes
        return round(self._routed_bytes + self.data * copied)

    @cached_property
    def sent_bytes(self) -> WindowedCost:
        """One copy of a sequence's KV."""
        return WindowedCost((it.kv.window, self._bytes(it)) for it in self.model.attention)

    @cached_property
    def held_bytes(self) -> WindowedCost:
        """A sequence's KV, with the copies made when a group's devices outnumber KV heads."""
        return WindowedCost((it.kv.window, self._group_bytes(it)) for it in self.model.attention)

    @cached_property
    def cached_token_bytes(self) -> float:
        """A token in a prefix cache, which keeps every layer, since a hit may end at any token.

        vLLM saves a recurrent state once in a block of tokens whose KV in one layer is as large.
        """
        sizes = [self._group_bytes(it) for it in self.model.attention if not it.recurrent]
        return sum(sizes) * len(self.model.attention) / len(sizes)

    @cached_property
    def usable_bytes(self) -> float:
        return self.count * self.device.memory * efficiency.USABLE_MEMORY

    @cached_property
    def kv_bytes(self) -> float:
        return max(self.usable_bytes - self.weight_bytes, 0)

    @cached_property
    def kv_tokens(self) -> int:
        """The tokens that a prefix cache holds."""
        return int(self.kv_bytes / self.cached_token_bytes)

    @cached_property
    def longest_sequence(self) -> int:
        return int(min(self.held_bytes.most_tokens(self.kv_bytes / self.data), sys.maxsize))

    def sequences(self, context: Amount) -> Amount:
        """How many sequences of that length fit at once."""
        return self.data * np.floor(self.kv_bytes / self.data / self.held_bytes.of(context))

    @property
    def splits_evenly(self) -> bool:
        return self.device.dataflow or self.model.heads % self.tensor == 0

    @property
    def spreads_experts(self) -> bool:
        """Whether devices hold whole experts. vLLM cannot cut one inside a block of quantised weights."""
        width, in_blocks = self.model.experts.width, self.weights == "fp8" and not self.device.dataflow
        return bool(width) and (self.data > 1 or (in_blocks and width / self.count % _BLOCK != 0))

    def devices_needed(self, tokens: int) -> int | None:
        """The fewest devices that hold the weights and the KV of `tokens` tokens, in as many groups."""
        counts = range(self.data, MAX_DEVICES + 1, self.data)
        at = bisect_left(counts, tokens, key=lambda count: replace(self, count=count).longest_sequence)
        return counts[at] if at < len(counts) else None

    def context_seconds(self, context: Amount) -> Amount:
        """What one sequence of that length adds to its group's decode step, by attending to its KV."""
        computing = self._decode_operations.of(context) / self._operations(self.kv)
        return np.maximum(self._read_bytes.of(context) / self._bandwidth, computing)

    def attending(self, new: Amount, cached: Amount = 0) -> Amount:
        """The operations of attention in reading `new` tokens that follow `cached` ones."""
        return self._prefill_operations.of_prompt(new, cached)

    def step(self, rows: Amount, context: Amount, tokens: Amount = 0, attending: Amount = 0) -> StepTime:
        """A step that decodes `rows` sequences of `context` tokens, while each group reads `tokens`."""
        own_rows = np.maximum(rows / self.data, np.minimum(rows, 1))
        own, batch = own_rows + tokens, rows + self.data * tokens
        touched = 1 - (1 - self.model.experts.chosen_share) ** batch
        matrices = self._common_seconds * own + self._routed_seconds * batch
        output = 2 * self.model.output_parameters * own_rows / self._operations("bf16")
        return StepTime(
            weights=(self._common_bytes + self._routed_bytes * touched / self.data) / self._bandwidth,
            compute=matrices + output + attending / self._operations(self.kv),
            kv=own_rows * self.context_seconds(context),
            links=self._link_seconds(own),
            overhead=self._kernel_seconds + own_rows * self.constants.sequence_seconds,
        )

    def prompt_step(self, new: Amount, cached: Amount = 0, rows: Amount = 0) -> tuple[Amount, StepTime]:
        """The number of steps that a prompt takes beside `rows` decoding sequences, and their mean time."""
        chunks = np.ceil(new / CHUNK_TOKENS)
        return chunks, self.step(rows, 0, new / chunks, self.attending(new, cached) / chunks)

    def prompt_seconds(self, new: Amount, cached: Amount = 0) -> Amount:
        """The time to read a prompt in every group, on a replica that decodes nothing."""
        chunks, step = self.prompt_step(new, cached)
        return chunks * np.maximum(step.seconds, self.least_prompt_seconds)

    def prompt_work(self, new: Amount, cached: Amount = 0) -> Amount:
        """One prompt's part of `prompt_seconds` that batching with other prompts cannot save."""
        chunks, step = self.prompt_step(new, cached)
        return chunks * (step.compute + step.links - self._link_seconds(0)) / self.data

    def prompt_share(self, new: Amount, cached: Amount = 0) -> Amount:
        """A prompt's share of the replica's time once prompts queue, and so every step is full."""
        full = self.prompt_seconds(CHUNK_TOKENS) / self.data
        return self.prompt_work(new, cached) * full / self.prompt_work(CHUNK_TOKENS)

    def prompt_delay(self, new: Amount, cached: Amount = 0, rows: Amount = 1) -> Amount:
        """The time that a prompt in every group adds to the steps of `rows` decoding sequences."""
        chunks, step = self.prompt_step(new, cached, rows)
        return chunks * (np.maximum(step.seconds, self.least_prompt_seconds) - self.step(rows, 0).seconds)

    @property
    def least_prompt_seconds(self) -> float:
        return self._depth * self.constants.prompt_layer_seconds

    @cached_property
    def _depth(self) -> float:
        """The layers, where one has both attention and an MLP or experts."""
        return self.model.layers / (2 if self.model.architecture.one_block_layers else 1)

    @property
    def _routed_bytes(self) -> float:
        return self.model.experts.routed_parameters * self.formats.experts.size

    @cached_property
    def _common_bytes(self) -> float:
        """What a group reads in every step."""
        parts = [*self.formats.common_parts(self.model), (self.model.output_parameters, BF16)]
        return sum(count * each.size for count, each in parts)

    @cached_property
    def _common_seconds(self) -> float:
        """A group's work on one token, outside the routed experts."""
        parts = self.formats.common_parts(self.model)
        matrices = sum(2 * count / self._operations(each.name) for count, each in parts)
        return matrices + self._depth * self._activation_seconds

    @cached_property
    def _routed_seconds(self) -> float:
        """The routed experts' work on one token, which all groups share."""
        experts = self.model.experts
        matrices = 2 * experts.routed_parameters / self._operations(self.formats.experts.name)
        moving = experts.layers * experts.routed * self._activation_seconds
        return (matrices + moving) * experts.chosen_share / self.data

    @property
    def _activation_seconds(self) -> float:
        """For norms, sums and copies. Each device of a group repeats these, so more devices save nothing."""
        size = self.model.hidden_size * BF16.size * self.constants.activation_passes
        return size * self.tensor / self._bandwidth

    @cached_property
    def _kernel_seconds(self) -> float:
        model, constants = self.model, self.constants
        layers = self._depth + (len(model.attention) - model.mixing_layers) / 2
        return layers * constants.layer_seconds + model.experts.layers * constants.expert_layer_seconds

    @cached_property
    def _read_bytes(self) -> WindowedCost:
        layers = self.model.attention
        return WindowedCost((it.attended, self._group_bytes(it) * (1 + it.recurrent)) for it in layers)

    @cached_property
    def _decode_operations(self) -> WindowedCost:
        return WindowedCost((it.attended, it.decode_operations / it.stride) for it in self.model.attention)

    @cached_property
    def _prefill_operations(self) -> WindowedCost:
        return WindowedCost((it.attended, it.prefill_operations / it.stride) for it in self.model.attention)

    def _bytes(self, layer: AttentionLayer) -> float:
        return layer.kv.values_per_token * (layer.value_bytes or FORMATS[self.kv].size) / layer.stride

    def _group_bytes(self, layer: AttentionLayer) -> float:
        """A token's bytes on a group's devices. Dataflow devices split by position, and so make no copies."""
        return self._bytes(layer) * (1 if self.device.dataflow else max(self.tensor / layer.kv.heads, 1))

    @property
    def _bandwidth(self) -> float:
        """That of one group, like `_operations`."""
        return self.tensor * self.device.bandwidth * self.constants.memory

    def _operations(self, number_format: str) -> float:
        return self.tensor * self.device.operations_in(number_format) * self.constants.compute

    def _link_seconds(self, tokens: Amount) -> Amount:
        """Two all-reduces a layer in each group. Between groups, tokens go to their experts and come back."""
        experts, size = self.model.experts, self.model.hidden_size * BF16.size * tokens
        reduce = links.all_reduce(self.device, self.tensor, self.constants)
        seconds = 2 * self._depth * (reduce.latency + reduce.byte_seconds * size)
        if self.data == 1:
            return seconds
        spread = links.all_to_all(self.device, self.count, self.constants)
        reached = self.count * (1 - (1 - 1 / self.count) ** (experts.chosen_share * experts.routed))
        copies = reached / self.tensor  # A group's devices share the sending of its tokens.
        return seconds + 2 * experts.layers * (spread.latency + spread.byte_seconds * size * copies)
