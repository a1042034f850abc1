"""Fetches an MCP server's list of tools, within limits and with secrets hidden."""

from mcp import Client
from mcp.types import Tool
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from tercet_core.errors import TercetError
from tercet_tools.providers.mcp.credentials import McpCredentials

MAX_LIST_BYTES = 4 << 20
MAX_PAGES = 100
_MAX_TTL_SECONDS = 300.0

RenamedKeys = dict[str, dict[str, str]]
"""For each tool, the original of each key in which a secret was hidden."""


async def fetch_tools(client: Client, credentials: McpCredentials) -> tuple[list[Tool], RenamedKeys, float]:
    """The tools of all pages, their renamed keys, and for how many seconds the list stays valid."""
    tools: dict[str, Tool] = {}
    renamed: RenamedKeys = {}
    cursor, size, ttl_seconds = None, 0, _MAX_TTL_SECONDS
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        if (size := size + len(page.model_dump_json().encode())) > MAX_LIST_BYTES:
            raise TercetError(f"its list of tools is over {MAX_LIST_BYTES >> 20} MiB")
        ttl_seconds = min(1000 * ttl_seconds, page.ttl_ms) / 1000
        for tool in page.tools:
            # A tool cannot be called by another name, so one with a secret in its name is left out.
            if tool.name not in tools and not credentials.is_in_name(tool.name):
                data = tool.model_dump(mode="json", by_alias=True, exclude_unset=True)
                data = credentials.hide_in_annotations(data)
                data = credentials.hide_within(data, renamed.setdefault(tool.name, {}))
                tools[tool.name] = Tool.model_validate(data | {"name": tool.name})
        # Only the newer protocol forbids ending a list with an empty cursor.
        cursor = page.next_cursor
        if cursor is None or (not cursor and client.protocol_version not in MODERN_PROTOCOL_VERSIONS):
            return list(tools.values()), renamed, ttl_seconds
    raise TercetError(f"its list of tools has over {MAX_PAGES} pages")
