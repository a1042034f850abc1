"""An MCP server for a pod: `python -c THIS`, with the bearer token that it demands in `TOKEN`."""

import os

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from starlette.responses import Response

server = MCPServer("wiki", log_level="WARNING")


@server.tool()
def shout(text: str) -> str:
    """Say the text back in capitals."""
    return text.upper()


@server.tool()
def caller(context: Context) -> str:
    """Return the id of the tenant that calls."""
    return context.request_context.request.headers["x-tercet-tenant-id"]


async def guarded(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    refused = headers and headers.get(b"authorization") != f"Bearer {os.environ['TOKEN']}".encode()
    await (Response(status_code=401) if refused else app)(scope, receive, send)


app = server.streamable_http_app(host="0.0.0.0")
uvicorn.run(guarded, host="0.0.0.0", port=8080, log_level="warning")
