"""An MCP server made with the SDK: `mcp_server.py RECORD [PORT]`. With no port, it speaks on stdio.

It appends a line of JSON to RECORD when a call starts, finishes or is cancelled. These variables change it:
TOKEN is the bearer token that it demands, PAGE the length of a page of tools, and LEGACY=1 makes it answer as
servers do that know only the protocol with a handshake and sessions. Such a server refuses a session that it
does not know with the status LOST, or else 404, and a call that holds "refuse me" with the same.
BLANK is the place in the list whose cursor is the empty string, and CERTIFICATE a PEM file for https.
CALLER=1 adds the tool `caller`.
"""

import asyncio
import json
import os
import sys
from functools import wraps
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response


async def paging(context, call_next):
    result = await call_next(context)
    if context.method != "tools/list" or "PAGE" not in os.environ:
        return result
    data = result if isinstance(result, dict) else result.model_dump(by_alias=True, exclude_none=True)
    cursor, blank = (context.params or {}).get("cursor"), int(os.environ.get("BLANK", -1))
    start = 0 if cursor is None else int(cursor or blank % len(data["tools"]))
    end = start + int(os.environ["PAGE"])
    more = {"nextCursor": str(end)} if end < len(data["tools"]) else {}
    if min(end, len(data["tools"])) == blank:
        more = {"nextCursor": ""}
    return data | {"tools": data["tools"][start:end]} | more


server = MCPServer("test", log_level="WARNING", middleware=[paging])


def record(event, tool, arguments):
    with Path(sys.argv[1]).open("a") as file:
        file.write(json.dumps({"event": event, "tool": tool, "arguments": arguments}) + "\n")


def tool(**options):
    def register(function):
        @wraps(function)
        async def recorded(**arguments):
            record("started", function.__name__, arguments)
            try:
                result = await function(**arguments)
            except asyncio.CancelledError:
                record("cancelled", function.__name__, arguments)
                raise
            record("finished", function.__name__, arguments)
            return result

        return server.tool(**options)(recorded)

    return register


@tool(annotations=ToolAnnotations(read_only_hint=True))
async def echo(text: str) -> str:
    """Say the text back."""
    return text


@tool()
async def fail(message: str = "it broke") -> str:
    """Fail with the message."""
    raise ToolError(message)


@tool()
async def sleep(seconds: float, until: str = "") -> str:
    """Wait so long, or until that file exists."""
    for _ in range(round(seconds / 0.02)):
        if until and Path(until).exists():  # noqa: ASYNC240
            break
        await asyncio.sleep(0.02)
    return "awake"


@tool(structured_output=False)
async def long(words: int) -> str:
    """Count from zero."""
    return " ".join(map(str, range(words)))


@tool()
async def picture() -> Image:
    """Return an image."""
    return Image(data=b"not much of a picture", format="png")


@tool()
async def environment() -> str:
    """Return the server's variables and its process id, and write them to standard error."""
    print(text := json.dumps({"pid": os.getpid(), **os.environ}), file=sys.stderr, flush=True)
    return text


@tool()
async def crash() -> str:
    """End the server."""
    os._exit(3)


if "CALLER" in os.environ:

    @server.tool()
    async def caller(context: Context) -> str:
        """Return the tenant's id and the session's."""
        headers = context.request_context.request.headers
        return json.dumps([headers.get("x-tercet-tenant-id"), headers.get("mcp-session-id")])


def guarded(app):
    async def check(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        token = os.environ.get("TOKEN")
        if headers and token and headers.get(b"authorization") != f"Bearer {token}".encode():
            return await Response(status_code=401)(scope, receive, send)
        if os.environ.get("LEGACY") and headers.get(b"mcp-method") == b"server/discover":
            return await Response(status_code=400)(scope, receive, send)
        if not (headers and os.environ.get("LEGACY")):
            return await app(scope, receive, send)
        lost, first = int(os.environ.get("LOST", 404)), [await receive()]
        if b"refuse me" in first[0].get("body", b""):
            return await Response(status_code=lost)(scope, receive, send)

        async def again():
            return first.pop() if first else await receive()

        async def answer(message):
            await send(message | {"status": lost} if message.get("status") == 404 else message)

        return await app(scope, again, answer)

    return check


if __name__ == "__main__":
    if len(sys.argv) > 2:
        app, certificate = guarded(server.streamable_http_app()), os.environ.get("CERTIFICATE")
        uvicorn.run(app, port=int(sys.argv[2]), log_level="warning", ssl_certfile=certificate)
    else:
        server.run("stdio")
