"""`tercet bench` in this process, and a server whose faults a test chooses."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web
from typer.testing import CliRunner

from tercet.main import app


def bench(*arguments):
    """A TercetError is raised, as `main` would catch it."""
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def bench_json(*arguments):
    return json.loads(bench(*arguments, "--json", "-").stdout)


def event(text="", finish=None, **fields):
    return (
        f"data: {json.dumps({'choices': [{'text': text, 'finish_reason': finish}], **fields})}\n\n".encode()
    )


async def stream(request, *events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for data in events:
        await response.write(data)
    return response


async def answer(request, body):
    count = body.get("max_tokens") or body["max_completion_tokens"]
    usage = {"usage": {"completion_tokens": count}} if "stream_options" in body else {}
    return await stream(request, *[event(" a")] * count, event("", "length", **usage), b"data: [DONE]\n\n")


@contextmanager
def faulty_server(handler=answer, model="double"):
    """Gives its URL and the bodies that it has received. It runs in a thread of its own."""
    bodies = []

    async def models(_):
        return web.json_response({"data": [{"id": model}] if model else []})

    async def generate(request):
        bodies.append(body := await request.json())
        return await handler(request, body)

    async def start():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/{api:.*}", generate)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", bodies
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
