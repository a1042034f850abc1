"""The gRPC services. They pass calls to the handlers, and turn refusals into status codes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2

from tercet_core.runtime.grpc_server import NOT_A_MEMBER, offered_secrets
from tercet_core.settings.process import LIVENESS_SERVICE
from tercet_proto.transport import SERVICE
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.bulk import BulkListener
from tercet_workers.kv_transfer.sender import PageSender
from tercet_workers.service.messages import RefusedRequestError, agreed_format, requested_keys
from tercet_workers.service.prefill import PrefillHandler
from tercet_workers.service.session import GatewaySession
from tercet_workers.service.worker import ModelWorker

Context = grpc.aio.ServicerContext[Any, Any]

_STATUS = {
    pb.Failure.CODE_INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.Failure.CODE_TOO_LONG: grpc.StatusCode.OUT_OF_RANGE,
    pb.Failure.CODE_INTERNAL: grpc.StatusCode.INTERNAL,
}
_DETAIL_CHARACTERS = 500
"""A status's text travels in metadata, which is limited to 8 KiB. A character can take 12 bytes there."""


class WorkerService:
    """The protocol's `Worker` service."""

    def __init__(self, worker: ModelWorker, listener: BulkListener) -> None:
        self._worker = worker
        self._listener = listener
        self.sessions: set[GatewaySession] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        """Like the generated handler, except that KV frames are already serialised."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                self.Describe, pb.DescribeRequest.FromString, pb.WorkerInfo.SerializeToString
            ),
            "Session": grpc.stream_stream_rpc_method_handler(
                self.Session, pb.Command.FromString, pb.Update.SerializeToString
            ),
            "Prefill": grpc.unary_stream_rpc_method_handler(self.Prefill, pb.PrefillRequest.FromString),
            "Fetch": grpc.unary_stream_rpc_method_handler(self.Fetch, pb.PrefillRequest.FromString),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.WorkerInfo:
        return self._worker.info

    async def Session(self, commands: AsyncIterator[pb.Command], context: Context) -> None:
        session = GatewaySession(self._worker, offered_secrets(context.invocation_metadata()))
        self.sessions.add(session)
        try:
            await session.serve(commands, context.write)
        except RefusedRequestError as refusal:
            await self._refuse(context, _STATUS[refusal.code], str(refusal))
        except PermissionError:
            await self._refuse(context, grpc.StatusCode.UNAUTHENTICATED, NOT_A_MEMBER)
        finally:
            self.sessions.discard(session)

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> None:
        worker = self._worker
        if worker.role != "prefill":
            await self._refuse(context, grpc.StatusCode.UNIMPLEMENTED, "this is not a prefill worker")
        if worker.draining:
            await self._refuse(context, grpc.StatusCode.UNAVAILABLE, "this worker is draining")
        async with self._sending(request, context) as engines:
            handler = PrefillHandler(request, engines[0], worker.peers, worker.is_stuck)
            await handler.stream(context.write, self._listener)

    async def Fetch(self, request: pb.PrefillRequest, context: Context) -> None:
        """Sends what some tier has, even while draining: pages are wanted most when sequences move."""
        async with self._sending(request, context) as engines:
            info, first = engines[0].model.info, request.first_page
            keys, page_format = requested_keys(request, info), agreed_format(request, info)
            if engine := next((it for it in engines if keys[first] in it.cache), None):
                bulk = self._listener.is_wanted(request)
                async with self._listener.offer(context.write, wanted=bulk) as write:
                    await PageSender(engine.cache, write, page_format, keys, first).send_cached()

    @asynccontextmanager
    async def _sending(self, request: pb.PrefillRequest, context: Context) -> AsyncIterator[list[Engine]]:
        if request.instance != self._worker.info.instance:
            await self._refuse(context, grpc.StatusCode.FAILED_PRECONDITION, "this is another instance")
        if not (engines := self._worker.engines_for(request.fingerprint)):
            await self._refuse(context, grpc.StatusCode.FAILED_PRECONDITION, "no model has that fingerprint")
        try:
            yield engines
        except OSError:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the bulk connection broke")
        except RefusedRequestError as refusal:
            await self._refuse(context, _STATUS[refusal.code], str(refusal))

    async def _refuse(self, context: Context, code: grpc.StatusCode, message: str) -> NoReturn:
        self._worker.metrics.refusals.inc()
        await context.abort(code, message[:_DETAIL_CHARACTERS])


class WorkerHealthService(health.aio.HealthServicer):
    """gRPC health checks. Liveness is computed on each check, so it also tests the event loop."""

    def __init__(self, worker: ModelWorker) -> None:
        super().__init__()
        self._worker = worker

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> Any:
        await self.set(LIVENESS_SERVICE, serving_status(not self._worker.is_stuck()))
        return await super().Check(request, context)


def serving_status(serving: bool) -> int:
    response = health_pb2.HealthCheckResponse
    return response.SERVING if serving else response.NOT_SERVING
