"""Reads the JSON-RPC messages on `/mcp` as far as routing needs, and writes the gateway's own errors."""

import hashlib
import json
from typing import NamedTuple

import pydantic_core

from tercet_gateway.http.common.body import Json
from tercet_gateway.types.errors import RequestError


class McpMessage(NamedTuple):
    """The parts of a client's message that routing needs. The tool worker checks the rest."""

    initializes: bool = False
    tool: str | None = None
    """The tool that it calls."""
    call: str | None = None
    """A name for that call, if the client can cancel it by a notification."""
    cancels: str | None = None
    """The name of the call that it cancels."""


def session_prefix(tenant: str, session: str) -> str:
    """The prefix of the names of a session's calls. It covers the tenant, so none can cancel another's."""
    return _digest([tenant, session])


def read_message(body: bytes, tenant: str, session: str | None) -> McpMessage:
    def call_name(request_id: str | int) -> str | None:
        return session_prefix(tenant, session) + _digest(request_id) if session else None

    try:
        message = pydantic_core.from_json(body)
    except ValueError:
        return McpMessage()
    match message:
        case {"method": "initialize"}:
            return McpMessage(initializes=True)
        case {"method": "tools/call", "id": str() | int() as request_id, "params": {"name": str(tool)}}:
            return McpMessage(tool=tool, call=call_name(request_id))
        case {"method": "notifications/cancelled", "params": {"requestId": str() | int() as request_id}}:
            return McpMessage(cancels=call_name(request_id))
    return McpMessage()


def jsonrpc_error(error: RequestError) -> Json:
    """The error's code is the HTTP status, since MCP clients do not pass the status on."""
    details = {"code": error.status, "message": str(error), "data": {"code": error.code}}
    return {"jsonrpc": "2.0", "id": None, "error": details}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
