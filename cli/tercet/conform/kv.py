"""A sequence's KV as arrays, for layers of any kind and size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tercet_proto.encodings import LayerArrays, split_page
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import KvSpec

Floats = NDArray[np.float32]

ROTATED, PLAIN = 0, 1
"""The two parts of a layer: its keys and its values, or a latent layer's rotary part and its latent."""


@dataclass(frozen=True)
class Kv:
    """The KV of consecutive tokens. Indexing it with a slice selects tokens."""

    spec: KvSpec
    layers: list[LayerArrays]

    @classmethod
    def of_pages(cls, spec: KvSpec, pages: Iterable[Floats]) -> Self:
        """Each page is a flat array in the wire's order."""
        by_layer = zip(*(split_page(page, spec) for page in pages), strict=True)
        joined = [[np.concatenate(part, axis=1) for part in zip(*layer, strict=True)] for layer in by_layer]
        return cls(spec, [LayerArrays(*parts) for parts in joined])

    def pages(self) -> Iterator["Kv"]:
        return (self[start : start + PAGE_TOKENS] for start in range(0, self.tokens, PAGE_TOKENS))

    def flat(self) -> Floats:
        """For one page, these are its numbers in the wire's order."""
        return np.concatenate([part for layer in self.layers for part in layer], axis=None)

    @property
    def tokens(self) -> int:
        return int(self.layers[0].keys.shape[1])

    def __getitem__(self, tokens: slice) -> "Kv":
        return self.map(lambda part: part[:, tokens])

    def map(self, change: Callable[[Floats], Floats]) -> "Kv":
        """Changes the keys and the values of every layer."""
        return Kv(self.spec, [LayerArrays(*map(change, layer)) for layer in self.layers])

    def part(self, layer: int, part: int) -> Floats:
        """A view of `ROTATED` or `PLAIN`, as [KV head][token][dimension]."""
        keys, values = self.layers[layer]
        if latent := self.spec.by_layer[layer].latent_size:
            return keys[..., latent:] if part == ROTATED else keys[..., :latent]
        return keys if part == ROTATED else values

    def with_part(self, part: int, layers: Iterable[int], change: Callable[[Floats], Floats]) -> "Kv":
        """A copy in which that part of those layers is changed."""
        copy = self.map(np.copy)
        for layer in layers:
            copy.part(layer, part)[:] = change(self.part(layer, part))
        return copy

    def part_name(self, layer: int, part: int, head: int) -> str:
        if self.spec.by_layer[layer].latent_size:
            return f"the {('rotary parts', 'latents')[part]} of layer {layer}"
        return f"the {('keys', 'values')[part]} of layer {layer}, KV head {head}"
