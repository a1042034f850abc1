"""The client of one gRPC worker. Its one stream is always read, and is reopened when it breaks."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Sequence
from functools import partial

import grpc

from tercet_core.settings.process import WorkerRole
from tercet_gateway.clients.base import ClientContext, WorkerClient
from tercet_gateway.clients.grpc import messages
from tercet_gateway.routing.prefix_index import PrefixIndex
from tercet_gateway.routing.query import Route
from tercet_gateway.types.errors import internal, too_long
from tercet_gateway.types.request import Cancel, EngineRequest, GenerationListener
from tercet_proto.transport import MAX_MESSAGE_BYTES, open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
BATCH_BYTES = 1 << 20
"""Far below what a worker accepts. A larger command is sent alone."""


class CommandBatcher:
    """A queue that merges waiting commands, since a gRPC write costs as much as tokenising a chat."""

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


class GrpcWorkerClient(WorkerClient):
    """A prefill or decode worker that speaks Tercet's protocol."""

    port_name = "grpc"

    def __init__(self, role: WorkerRole, address: str, context: ClientContext) -> None:
        super().__init__(role, address, context)
        self._listeners: dict[int, GenerationListener] = {}
        self._handed_back: set[int] = set()
        """Sequences that a draining worker gave up. It serves their pages until they are cancelled."""
        self._commands = CommandBatcher()
        self._ids = itertools.count(1)
        self._secrets: Sequence[str] = ()
        """The pool secrets that were last sent in this session."""

    def start(
        self, request: EngineRequest, output: Sequence[int], route: Route, listener: GenerationListener
    ) -> Cancel:
        sequence_id = next(self._ids)
        start = messages.start_message(sequence_id, request, output, route)
        if not self._commands.add(pb.Command(starts=[start])):
            error = too_long("the prompt and the grammar are more than one message to a worker can hold")
            return asyncio.get_running_loop().call_soon(listener.on_error, error).cancel
        self._listeners[sequence_id] = listener
        return partial(self._cancel, sequence_id)

    def pause(self, request: EngineRequest, tokens: Sequence[int], seconds: float) -> Cancel:
        pause_id, model, tenant = next(self._ids), request.model, request.tenant
        pause = pb.Pause(id=pause_id, model=model, tenant=tenant, tokens=tokens, seconds=seconds)
        self._commands.add(pb.Command(pauses=[pause]))
        return partial(self._commands.add, pb.Command(cancels=[pause_id]))

    async def run(self) -> None:
        """Each session gets a new channel, since the old one may be dead or have an expired certificate."""
        async for transport in self.dialer.attempts(lambda: self.listed):
            async with open_channel(self.address, transport) as channel:
                call = WorkerStub(channel).Session()
                writer = asyncio.create_task(self._write(call))
                try:
                    reason = await self.dialer.read(call, self._on_update, self._wanted, self._send_secrets)
                finally:
                    writer.cancel()
                self._on_disconnected(reason)
            await asyncio.sleep(_RETRY_SECONDS)

    def _cancel(self, sequence_id: int) -> None:
        if self._listeners.pop(sequence_id, None) or sequence_id in self._handed_back:
            self._handed_back.discard(sequence_id)
            self._commands.add(pb.Command(cancels=[sequence_id]))

    async def _write(self, call: "grpc.aio.StreamStreamCall[pb.Command, pb.Update]") -> None:
        try:
            while True:
                await call.write(await self._commands.take())
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # The reader learns the reason, after any updates that are still on their way.

    def _wanted(self) -> bool:
        return bool(self.listed or self._listeners or self._handed_back)

    def _send_secrets(self) -> None:
        if self._secrets != (secrets := self.dialer.transport.secrets):
            self._secrets = secrets
            self._commands.add(pb.Command(secrets=self._secrets))

    def _on_update(self, update: pb.Update) -> str | None:
        """Returns a reason if the session must end."""
        state, listeners = self.state, self._listeners
        if state is None:
            if update.info.role != messages.ROLES[self.role]:
                return f"it is not a {self.role} worker"
            self.dialer.on_connected()
            self.state = state = messages.worker_state(self.role, self.address, update.info)
            state.draining, state.transport = update.draining, self.dialer.transport
            self._context.on_change()
        messages.record_load(state, update.load)
        if update.HasField("cache"):
            state.prefix_index.report(update.cache.added, update.cache.removed)
        if update.draining != state.draining:
            state.draining = update.draining
            self._context.on_change()
        for event in update.events:
            if listener := listeners.get(event.id):
                finish, failed = event.finish, event.HasField("failure")
                if finish or failed:
                    del listeners[event.id]
                if failed and state.draining:
                    self._handed_back.add(event.id)
                try:
                    messages.deliver(event, finish, listener)
                    if failed:
                        messages.deliver_failure(event.failure, listener)
                except Exception:  # One bad event must not end the other sequences on this stream.
                    log.exception("cannot handle an event from %s", self.address)
                    listener.on_error(internal())
        return None

    def _on_disconnected(self, reason: str) -> None:
        state, self.state = self.state, None
        listeners, self._listeners = self._listeners, {}
        self._commands, self._handed_back, self._secrets = CommandBatcher(), set(), ()
        if state:
            state.prefix_index = PrefixIndex()
        self.dialer.on_failed(reason, listed=self.listed, draining=bool(state and state.draining))
        self._context.on_change()
        for listener in listeners.values():
            listener.on_worker_lost(reason)
