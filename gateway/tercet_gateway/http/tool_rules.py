"""What holds for tools and for the choice among them, in every API."""

import re
from collections.abc import Iterable, Sequence

from tercet_gateway.errors import invalid, quoted
from tercet_gateway.text.calls import MAX_PARALLEL_CALLS, Schema, Tool, ToolChoice

MAX_TOOLS = 512
NAME = re.compile(r"[-A-Za-z0-9_.:/]{1,128}")
NO_PARAMETERS = {"type": "object", "properties": {}}
ANY_OBJECT = {"type": "object"}
_MAX_WARNING_CHARACTERS = 2000


def checked(tools: Sequence[Tool]) -> Sequence[Tool]:
    if len(tools) > MAX_TOOLS:
        raise invalid(f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}", "tools")
    seen = set()
    for tool in tools:
        if not NAME.fullmatch(tool.name):
            raise invalid(
                f"the tool name {quoted(tool.name)} must be 1 to 128 letters, digits and -_.:/", "tools"
            )
        if tool.name in seen:
            raise invalid(f"two tools are named {quoted(tool.name)}", "tools")
        seen.add(tool.name)
    return tools


def function(
    name: str, description: str, parameters: dict[str, object] | None, param: str, strict: bool
) -> Tool:
    return Tool(name, description, Schema(parameters or NO_PARAMETERS, param, strict))


def choice_among(
    tools: Sequence[Tool], mode: str, names: Iterable[str] | None = None, *, parallel: bool = True
) -> ToolChoice:
    """`mode` is none, auto, required, or `forced` for exactly one call of what the client has named."""
    allowed = frozenset() if mode == "none" else None if names is None else frozenset(names)
    if unknown := sorted((allowed or set()) - {tool.name for tool in tools}):
        raise invalid(f"tool_choice names {quoted(unknown[0])}, which is not among the tools", "tool_choice")
    required = mode in ("required", "forced")
    if required and not (tools if allowed is None else allowed):
        raise invalid("tool_choice requires a call, but there is no tool to call", "tool_choice")
    return ToolChoice(allowed, required, MAX_PARALLEL_CALLS if parallel else 1, forced=mode == "forced")


def warning_headers(warnings: Sequence[str]) -> dict[str, str]:
    text = "; ".join(warnings).encode("unicode_escape").decode()
    return {"X-Tercet-Warning": text[:_MAX_WARNING_CHARACTERS]} if text else {}
