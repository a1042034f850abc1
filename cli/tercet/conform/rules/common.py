"""Rules for workers of either role."""

import asyncio
import secrets
import sys
import time
from dataclasses import replace
from functools import partial

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from tercet.conform.errors import NotTestedError, require
from tercet.conform.peer import PeerScript
from tercet.conform.rules.base import RuleList
from tercet.conform.session import SessionClient
from tercet.conform.worker import LONGEST_GAP_SECONDS, WorkerUnderTest
from tercet_core.models.files import weight_files
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.settings.process import LIVENESS_SERVICE
from tercet_proto import transport
from tercet_proto.kv_spec import KvSpec
from tercet_proto.transport import SILENCE_SECONDS, join_address, open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub
from tercet_workers.models.fingerprint import fingerprint_files

FIRST, LAST = RuleList(), RuleList()


@FIRST.add()
async def describe(worker: WorkerUnderTest) -> None:
    """Describe gives an instance, the model's layers and its KV formats."""
    info, model = worker.info, worker.model
    require(info.instance, "instance is empty")
    require(info.role != pb.ROLE_PREFILL or info.prefill_room_tokens, "prefill_room_tokens is 0")
    for name in ("vocabulary_size", "layers"):
        _require_as_configured(name, getattr(model, name), getattr(worker.reference.shape, name))
    _require_layers(model, _served_layers(worker))
    context = worker.reference.shape.max_context
    require(model.max_tokens <= context, f"max_tokens is {model.max_tokens}; the model has {context}")
    require(worker.formats[:1] not in ([], ["int8"]), "kv_formats must begin with bf16, f16 or f32")


@FIRST.add()
async def members_only(worker: WorkerUnderTest) -> None:
    """Each call without the pool's secret gets UNAUTHENTICATED. The health service asks for none."""
    if worker.trust.secrets_dir is None:
        raise NotTestedError("start the worker with a secret, and give that with --secrets")
    for secret in (None, secrets.token_hex(16)):
        outsider = PoolCredentials(worker.trust.model_copy(update={"secrets_dir": None, "secret": secret}))
        async with open_channel(join_address(worker.host, worker.port), outsider) as channel:
            stub, pages = WorkerStub(channel), pb.PrefillRequest()
            calls: dict[str, grpc.aio.Call] = {
                "Describe": stub.Describe(pb.DescribeRequest(), timeout=SILENCE_SECONDS),
                "Session": stub.Session(timeout=SILENCE_SECONDS),
                "Prefill": stub.Prefill(pages, timeout=SILENCE_SECONDS),
                "Fetch": stub.Fetch(pages, timeout=SILENCE_SECONDS),
            }
            for name, call in calls.items():
                status = (await call.code()).name
                require(status == "UNAUTHENTICATED", f"a stranger's {name} ended with {status}")
            require(await replace(worker, channel=channel).health(""), "it is not ready for a probe")


@FIRST.add()
async def mutual_tls(worker: WorkerUnderTest) -> None:
    """With mutual TLS, a caller that shows no certificate cannot connect, whatever secret it has."""
    credentials = PoolCredentials(worker.trust)
    if (tls := credentials.tls) is None:
        raise NotTestedError("start the worker with a certificate, and give that with --tls")
    address = join_address(worker.host, worker.port)
    metadata = tuple((transport.SECRET_HEADER, it) for it in credentials.secrets)
    options = (*transport.CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", tls.name))
    anonymous = grpc.ssl_channel_credentials(tls.authority)
    channels = {
        "in plaintext": grpc.aio.insecure_channel(address, transport.CHANNEL_OPTIONS),
        "with no certificate": grpc.aio.secure_channel(address, anonymous, options),
    }
    for how, channel in channels.items():
        async with channel:
            stub = WorkerStub(channel)
            call = stub.Describe(pb.DescribeRequest(), timeout=SILENCE_SECONDS, metadata=metadata)
            require(await call.code() != grpc.StatusCode.OK, f"it answered a call {how}")


@FIRST.add()
async def fingerprint(worker: WorkerUnderTest) -> None:
    """The fingerprint is that of the model's files and layers, and says whether the wire is lossy."""
    folder = worker.reference.folder
    wire, other = ("int8", "lossless") if "int8" in worker.formats else ("lossless", "int8")
    layout = _served_layers(worker).layout_id()
    made = partial(fingerprint_files, folder / "config.json", weight_files(folder), layout=layout)
    right = [await asyncio.to_thread(made, weights, wire) for weights in ("bf16", "int8")]
    wrong = [await asyncio.to_thread(made, weights, other) for weights in ("bf16", "int8")]
    given, expected = worker.model.fingerprint, right[0].hex()
    require(given not in wrong, f'it is made with "{other}", but kv_formats calls for "{wire}"')
    plain = [await asyncio.to_thread(made, weights, wire, layout=b"") for weights in ("bf16", "int8")]
    require(not layout or given not in plain, "it is made without kv_layers, which this model's must include")
    require(given in right, f"it is {given.hex() or 'empty'}, but the files in {folder} give {expected}")


@FIRST.add()
async def health(worker: WorkerUnderTest) -> None:
    """The health service reports readiness and liveness."""
    for service in ("", LIVENESS_SERVICE):
        require(await worker.health(service), f"the service {service!r} is not SERVING")


@FIRST.add()
async def handshake(worker: WorkerUnderTest) -> None:
    """A session's first update has the same info as Describe, and the load."""
    async with worker.session() as session:
        first = await session.update()
    require(first.HasField("info"), "the first update has no info")
    require(first.info == worker.info, "the first update's info differs from Describe's")
    require(first.load.total_pages, "load.total_pages is 0")


@FIRST.add()
async def heartbeats(worker: WorkerUnderTest) -> None:
    """An idle session gets an update every second."""
    async with worker.session() as session:
        await session.update()
        for _ in range(2):
            began = time.monotonic()
            update = await session.update()
            gap = time.monotonic() - began
            require(gap <= LONGEST_GAP_SECONDS, f"{gap:.1f} s passed between two updates")
            require(not update.HasField("info"), "an update after the first has info")


@FIRST.add()
async def session_close(worker: WorkerUnderTest) -> None:
    """A session ends with OK when the gateway closes its side."""
    async with worker.session() as session:
        await session.update()
        await session.call.done_writing()
        status = await session.status()
    require(status == grpc.StatusCode.OK, f"it ended with {status.name}")


@FIRST.add()
async def large_messages(worker: WorkerUnderTest) -> None:
    """A message of 16 MiB is accepted, and its unknown fields are ignored."""
    padding = BytesValue(value=bytes(transport.MAX_MESSAGE_BYTES - 8)).SerializeToString()
    await WorkerStub(worker.channel).Describe(pb.DescribeRequest.FromString(padding))


@LAST.add()
async def internal_errors(worker: WorkerUnderTest) -> None:
    """A failed step gives CODE_INTERNAL or INTERNAL, and a stuck one fails liveness."""
    raise NotTestedError("a caller cannot make a sound back end fail")


@LAST.add()
async def draining(worker: WorkerUnderTest) -> None:
    """A draining worker says so and ends its sessions with OK. Decode finishes its work and refuses more."""
    if not worker.wait_for_drain:
        raise NotTestedError("it stops the worker; ask for it with --drain")
    async with worker.session() as session:
        await session.update()
        if worker.info.role == pb.ROLE_DECODE:
            await _drain_with_a_sequence(worker, session)
        else:
            await _until_draining(session)
        status = await session.status()
    require(status == grpc.StatusCode.OK, f"the session ended with {status.name}")


def _served_layers(worker: WorkerUnderTest) -> KvSpec:
    """A worker may state a window that none of its sequences can exceed, since its pool's context may."""
    model, spec = worker.model, worker.reference.shape.kv_spec
    states_window = any(layer.window for layer in model.kv_layers)
    return spec if states_window else spec.within(max(model.max_tokens, model.max_flex_tokens))


def _require_layers(model: pb.ModelInfo, spec: KvSpec) -> None:
    if spec.is_dense:
        require(not model.kv_layers, "kv_layers must be empty, since the model is dense")
        _require_as_configured("kv_heads", model.kv_heads, spec.by_layer[0].heads)
        _require_as_configured("head_size", model.head_size, spec.by_layer[0].key_size)
        return
    kinds = " and ".join(sorted({layer.kind for layer in spec.by_layer}))
    count = len(model.kv_layers)
    require(
        count == spec.layers, f"kv_layers has {count} entries, but the model has {spec.layers} {kinds} layers"
    )
    require(not (model.kv_heads or model.head_size), "kv_heads and head_size must be 0 beside kv_layers")
    for number, (given, right) in enumerate(zip(KvSpec.of(model).by_layer, spec.by_layer, strict=True)):
        _require_as_configured(f"kv_layers[{number}]", given, right)


def _require_as_configured(name: str, given: object, right: object) -> None:
    require(given == right, f"{name} is {given}, but the model's config.json says {right}")


async def _drain_with_a_sequence(worker: WorkerUnderTest, session: SessionClient) -> None:
    script = PeerScript(hold=True)
    held = await session.start(prompt=worker.expected.prompt, prefill=worker.peer.register(script))
    await session.until(lambda: script.request or held.ending)
    require(not held.ending, "a sequence did not wait for its pages, so none can be kept running")
    await _until_draining(session)
    require(not await worker.health(""), "it is still ready while it drains")
    late = await session.start()
    await session.until(lambda: late.ending)
    require(late.ending == "CODE_UNAVAILABLE", f"a new sequence ended with {late.ending}")
    script.hold = False
    await session.finished(held)


async def _until_draining(session: SessionClient) -> None:
    print("Send the worker SIGTERM now.", file=sys.stderr, flush=True)
    while not (await session.update()).draining:
        pass
