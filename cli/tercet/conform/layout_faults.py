"""The common ways to get a page's layout wrong, so that a failed rule can name the cause.

Each fault maps correct KV to what a worker with that fault would treat as correct. A prefill worker probably
has the fault if it sends that KV, and a decode worker if it answers correctly when given it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from operator import itemgetter

import numpy as np

from tercet.conform.kv import ROTATED, Floats, Kv
from tercet.conform.reference.rope import rotate, to_halves, to_neighbours
from tercet_core.shape import ModelShape
from tercet_proto.encodings import LayerArrays
from tercet_proto.keys import PAGE_TOKENS

_Faults = Iterator[tuple[str, Kv]]


def layout_faults(kv: Kv, shape: ModelShape, raw_latents: Sequence[Floats]) -> _Faults:
    """`kv` has whole pages, and `raw_latents` are the reference's for the same tokens."""
    yield from _latent_faults(kv, shape.latent.rank, raw_latents) if shape.latent else _head_faults(kv, shape)
    yield "its layers are in reverse order", _laid_out(kv, lambda page: _arrays(page.layers[::-1]))
    rotated = [layer for layer in range(shape.layers) if layer not in shape.layers_without_rope]
    for name, change in _rope_faults(shape, kv.tokens):
        yield name, kv.with_part(ROTATED, rotated, change)
    scaled = kv.with_part(ROTATED, range(shape.layers), lambda keys: keys * np.float32(shape.attention_scale))
    yield "its keys are scaled by 1 / sqrt(head_size), or the model's own scale for scores", scaled


def _head_faults(kv: Kv, shape: ModelShape) -> _Faults:
    for order in map(list, _head_orders(shape.kv_heads)):
        yield f"its KV heads are in the order {order}, not the checkpoint's", kv.map(itemgetter(order))
    layouts: dict[str, Callable[[Kv], Sequence[Floats]]] = {
        "[layer][key, value][token][KV head][dimension]": lambda page: [
            part.swapaxes(0, 1) for part in _arrays(page.layers)
        ],
        "[layer][key, value][KV head][dimension][token]": lambda page: [
            part.swapaxes(1, 2) for part in _arrays(page.layers)
        ],
        "[layer][KV head][token][key, value][dimension]": lambda page: [
            np.concatenate(layer, axis=-1) for layer in page.layers
        ],
        "[key, value][layer][KV head][token][dimension]": lambda page: [
            layer[part] for part in range(2) for layer in page.layers
        ],
    }
    yield (
        "it has values before keys",
        _laid_out(kv, lambda page: [it for layer in page.layers for it in layer[::-1]]),
    )
    for name, arrays in layouts.items():
        yield f"its pages are laid out as {name}", _laid_out(kv, arrays)


def _latent_faults(kv: Kv, rank: int, raw_latents: Sequence[Floats]) -> _Faults:
    yield "it has the rotary part before the latent", kv.map(lambda keys: np.roll(keys, -rank, axis=-1))
    yield (
        "a layer has the latents of all 32 tokens and then their rotary parts, not both for each token",
        _laid_out(kv, lambda page: [it for keys, _ in page.layers for it in np.split(keys, [rank], axis=-1)]),
    )
    yield (
        "its pages are laid out as [layer][dimension][token]",
        _laid_out(kv, lambda page: [keys.swapaxes(1, 2) for keys, _ in page.layers]),
    )
    raw = kv.map(np.copy)
    for (keys, _), latent in zip(raw.layers, raw_latents, strict=True):
        keys[..., :rank] = latent
    yield "its latent is not normalised", raw


def _rope_faults(shape: ModelShape, tokens: int) -> Iterator[tuple[str, Callable[[Floats], Floats]]]:
    positions = np.arange(tokens)

    def plain(keys: Floats) -> Floats:
        return rotate(shape, keys, -positions)

    pairing = f"its RoPE pairs neighbouring dimensions, not i with i + {shape.rotary_size // 2}"
    yield f"{pairing}, so keys must be permuted", to_neighbours
    yield (
        f"{pairing}, on weights not permuted for that",
        lambda keys: to_neighbours(rotate(shape, to_halves(plain(keys)), positions)),
    )
    yield "its keys are without RoPE", plain
    yield "its RoPE turns the other way", lambda keys: rotate(shape, plain(keys), -positions)
    yield "its RoPE counts positions from 1", lambda keys: rotate(shape, plain(keys), positions + 1)
    yield (
        "its RoPE counts positions from each page's start",
        lambda keys: rotate(shape, plain(keys), positions % PAGE_TOKENS),
    )
    if shape.rope_factor != 1:
        yield "its keys lack YaRN's attention factor", lambda keys: keys / np.float32(shape.rope_factor)


def _laid_out(kv: Kv, arrays: Callable[[Kv], Sequence[Floats]]) -> Kv:
    """What is read from pages that were written as these arrays, one after another."""
    return Kv.of_pages(kv.spec, (np.concatenate(arrays(page), axis=None) for page in kv.pages()))


def _arrays(layers: Sequence[LayerArrays]) -> list[Floats]:
    return [part for layer in layers for part in layer]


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
