"""Batches the commands for one worker, since a gRPC write costs as much as tokenising a chat."""

import asyncio
from collections import deque

from tercet_proto.transport import MAX_MESSAGE_BYTES
from tercet_proto.v1 import worker_pb2 as pb

BATCH_BYTES = 1 << 20
"""Far below what a worker accepts. A larger command is sent alone."""


class CommandBatcher:
    """A queue that merges the commands that arrive during one write into the next."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[pb.Command, int]] = deque()
        self._not_empty = asyncio.Event()

    def add(self, command: pb.Command) -> bool:
        """Returns False and drops a command that is too large, since the worker would end the session."""
        if (size := command.ByteSize()) > MAX_MESSAGE_BYTES:
            return False
        self._waiting.append((command, size))
        self._not_empty.set()
        return True

    async def take(self) -> pb.Command:
        """A worker applies starts before cancels, so a sequence's own commands keep their order."""
        await self._not_empty.wait()
        batch, size = self._waiting.popleft()
        while self._waiting and (size := size + self._waiting[0][1]) <= BATCH_BYTES:
            batch.MergeFrom(self._waiting.popleft()[0])
        if not self._waiting:
            self._not_empty.clear()
        return batch
