"""Sizes the attention kernel's tiles to fit a GPU's shared memory, which is from 99 to 227 KiB a block."""

from typing import NamedTuple

from tercet_core.errors import TercetError

LEAST_DOT = 16
"""The shortest side that tensor cores multiply."""
_MOST_ROWS = _MOST_SPAN = 128
_SPAN_BYTES = 16 << 10
_SPARE_BYTES = 2 << 10  # For block numbers, barriers and reductions.


class AttentionTile(NamedTuple):
    """What one program of `attend` holds at a time. Both are powers of two."""

    rows: int
    """Queries."""
    span: int
    """Keys, and as many values."""

    def shared_bytes(self, width: int, itemsize: int) -> int:
        """An upper bound on what Triton allocates. The tests compare it with the compiler's own figure.

        Beside the queries, it holds two spans each of keys and of values from Hopper on. On other GPUs it
        holds one of each, and the scores.
        """
        queries, span, scores = self.rows * width, self.span * width, self.rows * self.span
        return (queries + max(4 * span, 2 * span + scores)) * itemsize + _SPARE_BYTES


def fit_tile(least_rows: int, width: int, itemsize: int, shared_bytes: int) -> AttentionTile:
    """The tile for prompts, halved until it fits. `width` is a head's size, rounded up to a power of two."""
    span = max(LEAST_DOT, min(_MOST_SPAN, _SPAN_BYTES // (width * itemsize)))
    tile = AttentionTile(max(_MOST_ROWS, least_rows), span)
    while (needed := tile.shared_bytes(width, itemsize)) > shared_bytes:
        if tile.rows > least_rows and (tile.rows > tile.span or tile.span == LEAST_DOT):
            tile = tile._replace(rows=tile.rows // 2)
        elif tile.span > LEAST_DOT:
            tile = tile._replace(span=tile.span // 2)
        else:
            advice = "set kvCache.format to bf16" if itemsize > 2 else "use the vllm engine"
            raise TercetError(
                f"this model's attention heads need {needed >> 10} KiB of shared memory, "
                f"and the GPU has {shared_bytes >> 10} KiB; {advice}"
            )
    return tile
