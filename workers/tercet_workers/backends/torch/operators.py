"""The operations that a model's layers leave to plain PyTorch or to Triton."""

from typing import Protocol

from torch import Tensor

from tercet_workers.backends.torch.batch import DeviceBatch


class Operators(Protocol):
    """The operations between matrix products. `kv` is one layer of the cache, and sums are in f32."""

    @property
    def tile_tokens(self) -> int:
        """The most tokens in a tile of attention."""

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        """Add the update to the residual in place, and return the sum's RMS norm in the update's dtype."""

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotation: Tensor, slots: Tensor, kv: Tensor
    ) -> None:
        """Apply the norm and RoPE. Queries change in place; keys and values go to the cache."""

    def attend(
        self, qkv: Tensor, kv: Tensor, batch: DeviceBatch, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """Each token's attention to the last `window` positions. `sinks` has a score for each head."""

    def activate(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half, times the second."""
