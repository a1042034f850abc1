"""The MCP server of the `agents` row. Its tool answers as a slow document store would."""

import asyncio
import random
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import MCPServer
from pydantic import Field
from starlette.responses import Response

from compare.agents import PAGE_WORDS, TOOL_SECONDS, words

server = MCPServer("pages")


@server.tool(structured_output=False)
async def read_page(page: Annotated[int, Field(ge=100, le=999)]) -> str:
    """Read one page of the report."""
    await asyncio.sleep(TOOL_SECONDS)
    return words(random.Random(page), PAGE_WORDS)


if __name__ == "__main__":
    app = server.streamable_http_app()
    app.add_route("/health", lambda _: Response())
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
