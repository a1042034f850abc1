"""Commands on their way to one worker.

Those that gather during a write go together in the next, since a write costs as much as tokenising a chat.
"""

import asyncio
from collections import deque

from tercet_proto.transport import MAX_MESSAGE_BYTES
from tercet_proto.v1 import worker_pb2 as pb

BATCH_BYTES = 1 << 20
"""Far below what a worker accepts. A command that is larger goes alone."""


class CommandBatcher:
    def __init__(self) -> None:
        self._waiting: deque[tuple[pb.Command, int]] = deque()
        self._any = asyncio.Event()

    def add(self, command: pb.Command) -> bool:
        """False, and it is dropped, if no message can hold it. The worker would end the whole session."""
        if (size := command.ByteSize()) > MAX_MESSAGE_BYTES:
            return False
        self._waiting.append((command, size))
        self._any.set()
        return True

    async def take(self) -> pb.Command:
        """A worker applies starts before cancels, so a sequence's own commands keep their order."""
        await self._any.wait()
        batch, size = self._waiting.popleft()
        while self._waiting and (size := size + self._waiting[0][1]) <= BATCH_BYTES:
            batch.MergeFrom(self._waiting.popleft()[0])
        if not self._waiting:
            self._any.clear()
        return batch
