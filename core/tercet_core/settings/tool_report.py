"""What a tool worker tells the operator, at `/tools` on its metrics port.

A report stands alone. Unknown fields are ignored, so that an operator and an image of different versions
understand each other.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tercet_core.settings.load_report import Amount

TOOLS_PATH = "/tools"

State = Literal["starting", "up", "down"]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class ToolProviderState(_Part):
    """Of an MCP server or the sandbox."""

    state: State
    reason: str = ""
    """Why it is down: one short line, without secrets."""
    tools: int = 0


class ToolReport(_Part):
    """The sandbox and each server have a queue of their own. The figures are of the busiest one.

    They are means over `WINDOW_SECONDS`. A server that is down adds nothing to them.
    """

    pool: str
    """An address can pass to another pool's worker before the operator hears of it."""
    running: Amount = 0
    queued: Amount = 0
    capacity: int = 1
    """How many calls can run at once."""
    tenants: int = 0
    """How many tenants have a process or session here, whose state would end with this worker."""
    sandbox: ToolProviderState | None = None
    """None: `python` is not asked for."""
    servers: dict[str, ToolProviderState] = {}
