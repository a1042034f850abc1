"""Images on their way to a worker, and their place among a prompt's tokens.

The template writes one placeholder token for an image, which the engine expands. In the gateway, a prompt has
padding for the other tokens: ids outside every vocabulary, taken from the image's digest. So its length is
the real one, and its page keys differ for each image, with no other code knowing of images.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

_FIRST_PADDING_ID = 1 << 31


class Image(NamedTuple):
    """An image whose header has been checked."""

    data_url: str
    digest: bytes
    """SHA-256 of the tenant and the file, so that tenants share no cache of images."""
    pixels: int


class PromptImage(NamedTuple):
    """An image, and how many tokens it takes in one model's prompt."""

    image: Image
    tokens: int


def with_padding(tokens: Sequence[int], placeholder: int, images: Iterable[PromptImage]) -> list[int]:
    """Pads before each `placeholder`. There must be one for each image."""
    padded, start = list[int](), 0
    for image, count in images:
        at = tokens.index(placeholder, start)
        words = [word | _FIRST_PADDING_ID for word in struct.unpack("<8I", image.digest)]
        padded += [*tokens[start:at], *islice(cycle(words), count - 1), placeholder]
        start = at + 1
    return [*padded, *tokens[start:]]


def without_padding(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if token < _FIRST_PADDING_ID]
