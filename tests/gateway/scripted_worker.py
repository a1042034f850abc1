"""A worker that says only what a test tells it to, for orders of events and faults that real ones hide."""

import asyncio
import time

import grpc

from support.processes import SMOL
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server


class ScriptedWorker(WorkerServicer):
    def __init__(self, role="decode", *, source=SMOL.source, fingerprint=b"a", room=64, max_tokens=512):
        model = pb.ModelInfo(name="smol", source=source, fingerprint=fingerprint, max_tokens=max_tokens)
        self.info = pb.WorkerInfo(
            instance=str(id(self)), role=f"ROLE_{role.upper()}", models=[model], prefill_room_tokens=room
        )
        self.starts = asyncio.Queue()
        self.last_start = 0.0
        self.cancels = []
        self.sessions = 0
        self._draining = False
        self._updates = asyncio.Queue()

    async def __aenter__(self):
        self._server = grpc.aio.server()
        add_WorkerServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{self.port}"
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        await self.die()

    async def die(self):
        await self._server.stop(None)

    async def next_start(self):
        return await asyncio.wait_for(self.starts.get(), 20)

    def send(self, start, **event):
        self._updates.put_nowait(pb.Update(events=[pb.Event(id=start.id, **event)]))

    def drain(self, start, **event):
        self._draining = True
        self.send(start, **event)

    def hang_up(self):
        self._updates.put_nowait(None)

    async def answer(self):
        """End the next sequence after one token, and return its Start."""
        start = await self.next_start()
        self.send(start, tokens=[100], finish="FINISH_LENGTH")
        return start

    async def Session(self, commands, context):
        self.sessions += 1
        reader = asyncio.create_task(self._read(commands))
        try:
            await context.write(pb.Update(info=self.info))
            while True:
                try:
                    update = await asyncio.wait_for(self._updates.get(), 0.5)
                except TimeoutError:
                    update = pb.Update()
                if update is None:
                    return
                update.draining = self._draining
                await context.write(update)
        finally:
            self.sessions -= 1
            reader.cancel()

    async def _read(self, commands):
        async for command in commands:
            self.cancels += command.cancels
            for start in command.starts:
                self.last_start = time.monotonic()
                self.starts.put_nowait(start)
