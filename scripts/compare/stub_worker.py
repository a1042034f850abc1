"""A stand-in for a decode worker, because no real model on two cores is fast enough to load a gateway.

On every tick it gives each open sequence one token: as ids over Tercet's protocol, and as an OpenAI server's
events over HTTP. It computes nothing. Its arguments are `FOLDER GRPC_PORT HTTP_PORT SECONDS_PER_TOKEN`.
"""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from tercet.bench.prompts import WORDS
from tercet_proto.transport import SERVER_OPTIONS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

MODEL = "model"
_CONTEXT = 4096


class StubWorker(WorkerServicer):
    """A decode worker that sends one token to each sequence on every tick."""

    def __init__(self, folder: Path) -> None:
        model = pb.ModelInfo(name=MODEL, source=str(folder), fingerprint=bytes(32), max_tokens=_CONTEXT)
        self._info = pb.WorkerInfo(instance="stub", role=pb.ROLE_DECODE, models=[model])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokens = [tokenizer.encode(f" {word}", add_special_tokens=False).ids[-1] for word in WORDS]
        self._events = [_event(tokenizer.decode([token]), None) for token in self._tokens]
        self._tick = asyncio.Event()

    async def tick_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds - time.monotonic() % seconds + 0.001)
            self._tick.set()
            self._tick.clear()

    def Describe(self, request: pb.DescribeRequest, context: Any) -> pb.WorkerInfo:
        return self._info

    def Prefill(self, request: pb.PrefillRequest, context: Any) -> Any:
        raise NotImplementedError

    def Fetch(self, request: pb.PrefillRequest, context: Any) -> Any:
        raise NotImplementedError

    async def Session(self, commands: Any, context: Any) -> AsyncIterator[pb.Update]:
        left: dict[int, int] = {}

        async def read() -> None:
            async for command in commands:
                left.update({start.id: start.max_tokens for start in command.starts})
                for number in command.cancels:
                    left.pop(number, None)

        reader = asyncio.create_task(read())
        yield pb.Update(info=self._info)
        quiet_since = time.monotonic()
        while not reader.done():
            await self._tick.wait()
            update = pb.Update(load=pb.Load(running=len(left)))
            for number, count in list(left.items()):
                event = update.events.add(id=number, tokens=[self._tokens[count % len(self._tokens)]])
                left[number] -= 1
                if count == 1:
                    event.finish = pb.FINISH_LENGTH
                    del left[number]
            if update.events or time.monotonic() - quiet_since > 0.5:
                quiet_since = time.monotonic()
                yield update

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        tokens = body.get("max_completion_tokens") or body["max_tokens"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for count in range(tokens, 0, -1):
            await self._tick.wait()
            await response.write(self._events[count % len(self._events)])
        await response.write_eof(_event("", "length") + b"data: [DONE]\n\n")
        return response


def _event(text: str, finish: str | None) -> bytes:
    """The same fields as in Tercet's, so that both gateways write as many bytes."""
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": finish}
    head = {"id": "chatcmpl-" + "0" * 24, "object": "chat.completion.chunk", "created": int(time.time())}
    chunk = {**head, "model": MODEL, "choices": [choice], "usage": None}
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


async def _describe(_: web.Request) -> web.Response:
    return web.json_response({"served_model_name": MODEL})


async def serve(folder: Path, grpc_port: int, http_port: int, seconds: float) -> None:
    stub = StubWorker(folder)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    add_WorkerServicer_to_server(stub, server)
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await server.start()
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", stub.complete), web.get("/{any}", _describe)])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", http_port, backlog=1024).start()
    await stub.tick_every(seconds)


if __name__ == "__main__":
    uvloop.run(serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
