"""The size of a model's KV cache. Workers, the operator's memory requests and the planner all use this.

The module imports neither numpy nor protobuf, so that core can use it and start quickly.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from tercet_proto.keys import PAGE_TOKENS

if TYPE_CHECKING:
    from tercet_proto.v1.worker_pb2 import ModelInfo

NumberFormat = Literal["bf16", "f16", "f32"]
"""The formats in which a back end can hold KV."""
PageFormat = Literal[NumberFormat, "int8"]
"""The formats in which a page can be sent. `int8` has scales, so it applies only to whole pages."""
VALUE_BYTES: dict[NumberFormat, int] = {"bf16": 2, "f16": 2, "f32": 4}


class KvSpec(NamedTuple):
    """What a model stores in the KV cache for each token. All of its layers store the same."""

    layers: int
    kv_heads: int
    head_size: int
    kind: Literal["full", "latent"] = "full"
    """A `full` layer stores a key and a value for each head. A `latent` one (MLA) stores one vector."""

    @classmethod
    def of(cls, model: "ModelInfo") -> Self:
        return cls(model.layers, model.kv_heads, model.head_size)

    @property
    def values_per_token(self) -> int:
        return self.layers * (1 if self.kind == "latent" else 2) * self.kv_heads * self.head_size

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The layout of a `full` page: [layer][key, value][KV head][token][dimension]."""
        return (self.layers, 2, self.kv_heads, PAGE_TOKENS, self.head_size)

    def page_bytes(self, page_format: PageFormat) -> int:
        values = self.values_per_token * PAGE_TOKENS
        if page_format != "int8":
            return values * VALUE_BYTES[page_format]
        scales = self.layers * self.kv_heads * (self.head_size + PAGE_TOKENS)
        return values + scales * VALUE_BYTES["bf16"]
