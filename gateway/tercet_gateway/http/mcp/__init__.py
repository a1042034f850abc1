"""`/mcp`: the pool's tools as one MCP server."""
