"""A TCP relay on loopback, to put in front of a process and then slow down, cut or listen to."""

import asyncio
import threading
from contextlib import suppress

from support.processes import free_port


class Wire:
    """It runs in a thread of its own. While it is `cut`, nothing passes and nothing is closed."""

    def __init__(self, process, *, records=False):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.settings = process.settings
        self.cut = False
        self.delay = 0.0
        self.heard = bytearray() if records else None

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),), daemon=True)
        self._thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *_):
        self._stop()
        self._thread.join(30)

    async def _serve(self, started):
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()
        self._stop = lambda: loop.call_soon_threadsafe(stopped.set)
        server = await asyncio.start_server(self._relay, "127.0.0.1", self.port)
        started.set()
        await stopped.wait()
        server.close()

    async def _relay(self, reader, writer):
        writers = [writer]
        with suppress(OSError, asyncio.CancelledError):
            await self._pause()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.settings.port)
            writers.append(far_writer)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        for it in writers:
            it.close()

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 18):
                await self._pause()
                if self.heard is not None:
                    self.heard += data
                writer.write(data)
                await writer.drain()
        await self._pause()
        writer.close()

    async def _pause(self):
        await asyncio.sleep(self.delay)
        while self.cut:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
