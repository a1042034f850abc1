"""Splits an HTTP body into lines, which may be longer than aiohttp's own reader allows."""

from collections.abc import AsyncIterator

import aiohttp


async def read_lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Empty lines are left out, and so is a last one that was cut short."""
    rest = b""
    async for data in content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for line in filter(None, lines):
            yield line
