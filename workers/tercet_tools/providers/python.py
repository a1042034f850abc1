"""The built-in `python` tool."""

import logging
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mcp.types import CallToolResult, Tool, ToolAnnotations
from prometheus_client import Counter

from tercet_tools.providers.base import BUILT_IN, ToolListing, ToolProvider
from tercet_tools.providers.results import failure, text_result
from tercet_tools.sandbox.python.client import Sandbox
from tercet_tools.sandbox.types import SandboxError, SandboxLimits, SandboxResult

log = logging.getLogger(__name__)

TOOL = Tool(
    name="python",
    description="Run a Python program and return what it prints. Each call starts afresh, with no network.",
    input_schema={
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The program."}},
        "required": ["code"],
    },
    annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
)


class PythonProvider(ToolProvider):
    """Provides the `python` tool, which runs code in the sandbox."""

    def __init__(self, sandbox: Sandbox, limits_hit: Counter) -> None:
        reason = sandbox.unavailable
        super().__init__(BUILT_IN, ToolListing("down", reason) if reason else ToolListing("up", tools=[TOOL]))
        if reason:
            log.warning("python is off: %s", reason)
        self._sandbox = sandbox
        self._limits_hit = limits_hit

    def refusal(self, tool: str, arguments: Mapping[str, Any], tenant: str) -> str | None:
        if tool != TOOL.name:
            return f"there is no built-in tool {tool[:80]!r}"
        if self.listing.state == "down":
            return f"python is off: {self.listing.reason}"
        if not isinstance(arguments.get("code"), str):
            return "python needs the argument code, a string"
        return None

    async def call(self, tool: str, arguments: dict[str, Any], tenant: str) -> CallToolResult:
        try:
            result = await self._sandbox.run(arguments["code"])
        except SandboxError as error:
            log.error("a call failed in the sandbox: %s", error)
            return failure(f"the sandbox failed, and the code may have run: {error}")
        if result.limit:
            self._limits_hit.labels(result.limit).inc()
        text = describe(result, self._sandbox.limits)
        return text_result(text, failed=bool(result.exit_status or result.limit))


def describe(result: SandboxResult, limits: SandboxLimits) -> str:
    """The text for the model. A clean run gives only its output, which a small model repeats best."""
    parts = [result.stdout] if result.stdout else []
    if result.stderr:
        parts.append(f"[stderr]\n{result.stderr}")
    if result.limit:
        amount = {
            "time": f"{limits.seconds:g} s",
            "memory": _size(limits.memory_bytes),
            "output": _size(limits.output_bytes),
            "processes": str(limits.processes),
            "disk": _size(limits.disk_bytes),
        }[result.limit]
        parts.append(f"[stopped at the limit on {result.limit}: {amount}]")
    if result.exit_status or result.limit:
        parts.append(f"[exit status {_status(result.exit_status)}]")
    if not parts:
        return "[exit status 0, and nothing was printed]"
    return "".join(part.removesuffix("\n") + "\n" for part in parts[:-1]) + parts[-1]


def _status(number: int) -> str:
    with suppress(ValueError):
        return f"{number}: {signal.Signals(-number).name}"
    return str(number)


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} bytes"
