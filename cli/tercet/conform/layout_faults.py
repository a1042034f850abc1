"""The common ways to get a page's layout wrong, so that a failed rule can name the cause.

Each fault maps correct KV to what a worker with that fault would treat as correct. A prefill worker probably
has the fault if it sends that KV, and a decode worker if it answers correctly when given it.
"""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from tercet.conform.reference import Floats, ReferenceModel
from tercet_proto.keys import PAGE_TOKENS


def layout_faults(kv: Floats, reference: ReferenceModel) -> Iterator[tuple[str, Floats]]:
    """`kv` is [layer][key, value][KV head][token][dimension], for whole pages."""
    for order in _head_orders(kv.shape[2]):
        yield f"its KV heads are in the order {list(order)}, not the checkpoint's", kv[:, :, order]
    yield "it has values before keys", kv[:, ::-1]
    yield "its layers are in reverse order", kv[::-1]
    for axes, name in (
        ((0, 1, 3, 2, 4), "[layer][key, value][token][KV head][dimension]"),
        ((0, 1, 2, 4, 3), "[layer][key, value][KV head][dimension][token]"),
        ((1, 0, 2, 3, 4), "[key, value][layer][KV head][token][dimension]"),
    ):
        pages = np.split(kv, kv.shape[3] // PAGE_TOKENS, axis=3)
        laid_out = [page.transpose(axes).reshape(page.shape) for page in pages]
        yield f"its pages are laid out as {name}", np.concatenate(laid_out, axis=3)
    for name, keys in _key_faults(kv[:, 0], reference):
        yield name, np.stack([keys, kv[:, 1]], axis=1)


def _head_orders(heads: int) -> list[tuple[int, ...]]:
    right = tuple(range(heads))
    likely = [
        right[::-1],
        right[1:] + right[:1],
        right[1::-1] + right[2:],
        right[::2] + right[1::2],
        right[heads // 2 :] + right[: heads // 2],
    ]
    return sorted(set(permutations(right) if heads <= 3 else likely) - {right})


def _key_faults(keys: Floats, reference: ReferenceModel) -> Iterator[tuple[str, Floats]]:
    tokens, size = keys.shape[-2:]
    positions = np.arange(tokens)
    plain = reference.rotate(keys, -positions)
    to_neighbours = np.arange(size).reshape(2, -1).T.ravel()
    pairing = "its RoPE pairs neighbouring dimensions, not i with i + head_size / 2"
    yield f"{pairing}, so keys must be permuted", keys[..., to_neighbours]
    unpermuted = reference.rotate(plain[..., np.argsort(to_neighbours)], positions)
    yield f"{pairing}, on weights not permuted for that", unpermuted[..., to_neighbours]
    yield "its keys are without RoPE", plain
    yield "its RoPE turns the other way", reference.rotate(plain, -positions)
    yield "its RoPE counts positions from 1", reference.rotate(plain, positions + 1)
    yield "its RoPE counts positions from each page's start", reference.rotate(plain, positions % PAGE_TOKENS)
    yield "its keys are scaled by 1 / sqrt(head_size)", keys * np.float32(size**-0.5)
