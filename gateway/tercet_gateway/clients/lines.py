"""Splits an HTTP body into lines, which may be longer than aiohttp's own reader allows."""

from collections.abc import AsyncIterator

import aiohttp


async def read_lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Empty lines are left out, and so is a last one that was cut short."""
    begun = bytearray()
    async for data in content.iter_any():
        *lines, rest = data.split(b"\n")
        if lines and begun:
            lines[0], begun = bytes(begun + lines[0]), bytearray()
        begun += rest
        for line in filter(None, lines):
            yield line
