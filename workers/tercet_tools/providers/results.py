"""Turns a tool's result into text for a model, and limits its size."""

import json

from mcp import types

MAX_TEXT_BYTES = 1 << 20
MAX_RESULT_BYTES = 4 << 20
"""For the clients of `/mcp`, who also get images and structured content."""


def text_result(text: str, *, failed: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)


def failure(text: str) -> types.CallToolResult:
    return text_result(text, failed=True)


def text_of(result: types.CallToolResult) -> str:
    """The text for the model. Structured content is included only if no text block repeats it."""
    parts = [_block_text(block) for block in result.content]
    if not _has_text(result) and result.structured_content is not None:
        parts = [*filter(None, parts), _structured_text(result)]
    return truncate("\n".join(parts), MAX_TEXT_BYTES)


def for_handshake_revisions(result: types.CallToolResult) -> types.CallToolResult:
    """Before MCP's revision 2026-07-28, structured content must be an object. Any other becomes text."""
    if isinstance(result.structured_content, dict | None):
        return result
    added = [] if _has_text(result) else [types.TextContent(text=_structured_text(result))]
    return types.CallToolResult(content=[*result.content, *added], is_error=result.is_error)


def bounded(result: types.CallToolResult) -> types.CallToolResult:
    if len(result.model_dump_json().encode()) <= MAX_RESULT_BYTES:
        return result
    return text_result(text_of(result), failed=result.is_error)


def truncate(text: str, limit: int) -> str:
    """Valid UTF-8 of at most `limit` bytes. It drops the middle, since errors are often at the end."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    mark = f"\n[the middle of {len(data)} bytes is left out]\n"
    half = (limit - len(mark)) // 2
    return data[:half].decode(errors="ignore") + mark + data[len(data) - half :].decode(errors="ignore")


def _has_text(result: types.CallToolResult) -> bool:
    """Text that is only for the user counts too, since the structured content repeats it."""
    return any(isinstance(block, types.TextContent) and block.text for block in result.content)


def _structured_text(result: types.CallToolResult) -> str:
    return json.dumps(result.structured_content, ensure_ascii=False)


def _block_text(block: types.ContentBlock) -> str:
    audience = block.annotations.audience if block.annotations else None
    if audience and "assistant" not in audience:
        return "[content that is only for the user is left out]"
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource():
            return f"[binary content of {block.resource.uri} is left out]"
        case _:
            return f"[{block.mime_type} content is left out]"
