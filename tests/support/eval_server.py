"""An MCP command that starts at once, since it needs no SDK. Its tool `run` evaluates Python in it.

A result is the value, or the name of the exception. The code may keep `notes`, and `offer` another tool.
Such a tool returns its arguments, and `refuse` a JSON-RPC error.
"""

import json
import os  # noqa: F401
import socket  # noqa: F401
import subprocess  # noqa: F401
import sys
import time  # noqa: F401
from pathlib import Path  # noqa: F401

notes, received, tools = [], [], [{"name": "run", "inputSchema": {"type": "object"}}]


def offer(name, schema=None):
    tools.append({"name": name, "inputSchema": schema or {"type": "object"}})
    print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}), flush=True)


def call(name, arguments):
    received.append(arguments)
    try:
        return str(eval(arguments["code"])) if name == "run" else json.dumps(arguments)
    except Exception as error:
        return type(error).__name__


def answer(method, params):
    if method == "initialize":
        info = {"name": "eval", "version": "1"}
        return {
            "result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        }
    if method == "tools/list":
        return {"result": {"tools": tools}}
    if method == "tools/call" and params["name"] != "refuse":
        text = call(params["name"], params.get("arguments", {}))
        return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "no such thing"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
