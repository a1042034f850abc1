"""An MCP server on stdio whose tools and results have the rarer shapes that the protocol allows."""

from typing import Annotated

from mcp.server import MCPServer
from mcp.types import Annotations, CallToolResult, TextContent
from pydantic import Field

server = MCPServer("shapes", log_level="WARNING")


@server.tool()
async def rows() -> CallToolResult:
    return CallToolResult(content=[], structured_content=[1, "é"])


@server.tool()
async def region(name: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return name


@server.tool()
async def audiences() -> CallToolResult:
    whom = {"for all": None, "for both": ["user", "assistant"], "for the user": ["user"]}
    blocks = [TextContent(text=text, annotations=Annotations(audience=it)) for text, it in whom.items()]
    return CallToolResult(content=blocks)


if __name__ == "__main__":
    server.run("stdio")
