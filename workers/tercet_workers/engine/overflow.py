"""One step of a folded sequence: each layer's KV is read from the tiers below just before that layer runs."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import product

from tercet_proto.encodings import Data, convert
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Backend, Row, Sampled
from tercet_workers.kv_cache.read_ahead import read_ahead
from tercet_workers.kv_cache.tiered_cache import TieredCache
from tercet_workers.scheduling.sequence import Sequence

RunLayers = Callable[[range], Awaitable[list[Sampled]]]


class LostPageError(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(f"page {number} is in no tier")
        self.number = number


async def run_folded(
    sequence: Sequence, row: Row, cache: TieredCache, backend: Backend, run: RunLayers
) -> list[Sampled]:
    """No page may be given out until this returns. The pages that the row has filled are then stored."""
    store, shape, keys = cache.store, cache.shape, sequence.keys(row.end // PAGE_TOKENS)
    layers, size = shape.layers, shape.page_bytes(backend.kv_format)

    async def window_page(place: tuple[int, int]) -> bytes | LostPageError:
        layer, first = place
        parts: list[Data] = []
        for part in await store.get_layer(keys[first : min(first + layers, row.folded)], shape, layer):
            if part is None:
                return LostPageError(first + len(parts))
            parts.append(convert(part.data, part.format, backend.kv_format))
        return b"".join(parts).ljust(size, b"\0")

    firsts, samples = range(0, row.folded, layers), list[Sampled]()
    async with aclosing(read_ahead(window_page, product(range(layers), firsts))) as window:
        for layer in range(layers):
            for first in firsts:
                if isinstance(data := await anext(window), LostPageError):
                    raise data
                backend.import_page(row.pages[first], data)
            samples = await run(range(layer, layer + 1))
    if row.folded < len(keys) and sequence.folded:
        store.hints.protect(sequence, keys, needed=True)
        for number in range(row.folded, len(keys)):
            await store.put(keys[number], cache.export(row.pages[number]))
    return samples
