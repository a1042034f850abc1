"""What a model stores in the KV cache, layer by layer. Workers, memory requests and the planner all use this.

docs/protocol.md defines the page that this describes. The module imports neither numpy nor protobuf, so that
core can use it and start quickly.
"""

import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from tercet_proto.keys import PAGE_TOKENS

if TYPE_CHECKING:
    from tercet_proto.v1.worker_pb2 import ModelInfo

NumberFormat = Literal["bf16", "f16", "f32"]
"""The formats in which a back end can hold KV."""
PageFormat = Literal[NumberFormat, "int8"]
"""The formats in which a page can be sent. `int8` has scales, so it applies only to whole pages."""
VALUE_BYTES: dict[NumberFormat, int] = {"bf16": 2, "f16": 2, "f32": 4}


class LayerKv(NamedTuple):
    """One layer's part of a page: keys as [head][token][key_size], then values in the same order."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    """Position p attends to the positions from `p - window + 1` to p. None: to all up to p."""
    latent_size: int = 0
    """Not 0 in a latent (MLA) layer, whose one key is a latent of this size and then the rotary part."""

    @classmethod
    def latent(cls, latent_size: int, rotary_size: int) -> Self:
        return cls(1, latent_size + rotary_size, 0, latent_size=latent_size)

    @property
    def kind(self) -> Literal["full", "sliding", "latent"]:
        return "latent" if self.latent_size else "sliding" if self.window else "full"

    @property
    def values_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)

    @property
    def scales(self) -> tuple[int, int]:
        """How many scales an int8 page has for this layer's keys, and for its values."""
        return self.heads * self.key_size, self.heads * PAGE_TOKENS if self.value_size else 0

    def __str__(self) -> str:
        if self.latent_size:
            sizes = f"a latent of {self.latent_size} with a rotary part of {self.key_size - self.latent_size}"
        else:
            sizes = f"{self.heads} KV heads with keys of {self.key_size} and values of {self.value_size}"
        return f"{sizes}, in a window of {self.window}" if self.window else sizes


@dataclass(frozen=True)
class KvSpec:
    """The layers of a page, in order. A page always has all of them, even outside a layer's window."""

    by_layer: tuple[LayerKv, ...]

    @classmethod
    def dense(cls, layers: int, kv_heads: int, head_size: int) -> Self:
        return cls((LayerKv(kv_heads, head_size, head_size),) * layers)

    @classmethod
    def of(cls, model: "ModelInfo") -> Self:
        """The reverse of `info_fields`."""
        if not model.kv_layers:
            return cls.dense(model.layers, model.kv_heads, model.head_size)
        return cls(
            tuple(
                LayerKv(it.kv_heads, it.key_size, it.value_size, it.window or None, it.latent_size)
                for it in model.kv_layers
            )
        )

    def info_fields(self) -> dict[str, Any]:
        """The fields of `ModelInfo` that describe the layers."""
        if self.is_dense:
            first = self.by_layer[0]
            return {"layers": self.layers, "kv_heads": first.heads, "head_size": first.key_size}
        names = ("kv_heads", "key_size", "value_size", "window", "latent_size")
        return {
            "layers": self.layers,
            "kv_layers": [dict(zip(names, it, strict=True)) for it in self.by_layer],
        }

    def layout_id(self) -> bytes:
        """What a model's fingerprint includes of its layers. It is empty for a dense model."""
        layers = () if self.is_dense else self.by_layer
        return b"".join(struct.pack("<5I", *(number or 0 for number in layer)) for layer in layers)

    def within(self, context: int) -> "KvSpec":
        """The spec as it is served: a window that holds the whole context is no window."""
        return KvSpec(
            tuple(it._replace(window=None) if (it.window or 0) >= context else it for it in self.by_layer)
        )

    def part(self, layers: range) -> "KvSpec":
        return self if len(layers) == self.layers else KvSpec(self.by_layer[layers.start : layers.stop])

    @property
    def layers(self) -> int:
        return len(self.by_layer)

    @cached_property
    def is_dense(self) -> bool:
        """Whether all layers are full and alike, with keys and values of one size."""
        first = self.by_layer[0]
        return set(self.by_layer) == {LayerKv(first.heads, first.key_size, first.key_size)}

    @cached_property
    def has_equal_layers(self) -> bool:
        """Whether every layer takes the same room in a page."""
        return len({layer.values_per_token for layer in self.by_layer}) == 1

    @property
    def values_per_token(self) -> int:
        """What pages hold for a token. Windows do not reduce it."""
        return self._offsets[-1] // PAGE_TOKENS

    def values_for(self, tokens: float) -> float:
        """What attention reads at the end of a sequence of this length. Windows do reduce it."""
        return sum(it.values_per_token * min(tokens, it.window or tokens) for it in self.by_layer)

    def page_bytes(self, page_format: PageFormat) -> int:
        if page_format != "int8":
            return self._offsets[-1] * VALUE_BYTES[page_format]
        return self._offsets[-1] + sum(sum(layer.scales) for layer in self.by_layer) * VALUE_BYTES["bf16"]

    def byte_range(self, layers: range, number_format: NumberFormat) -> slice:
        """Where these consecutive layers are in a page."""
        size = VALUE_BYTES[number_format]
        return slice(self._offsets[layers.start] * size, self._offsets[layers.stop] * size)

    @cached_property
    def _offsets(self) -> tuple[int, ...]:
        """How many numbers of a page come before each layer, and lastly how many it has."""
        return tuple(accumulate((it.values_per_token * PAGE_TOKENS for it in self.by_layer), initial=0))
