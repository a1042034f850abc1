"""What a tool worker reports about its tools and its load, at `/tools` on its metrics port."""

from typing import Literal

from pydantic import Field

from tercet_core.settings.report import Amount, ReportModel

TOOLS_PATH = "/tools"

State = Literal["starting", "up", "down"]


class ToolProviderState(ReportModel):
    """The state of an MCP server or of the sandbox."""

    state: State
    reason: str = ""
    """Why it is down: one short line, without secrets."""
    tools: int = 0


class ToolReport(ReportModel):
    """One tool worker's answer at `/tools`.

    The sandbox and each server have their own queue, and the figures describe the busiest. They are means
    over `load_report.WINDOW_SECONDS`. A server that is down adds nothing to them.
    """

    pool: str
    """The operator checks it, because a pod's address may have passed to another pool."""
    running: Amount = 0
    queued: Amount = 0
    capacity: int = 1
    """How many calls can run at once."""
    tenants: int = 0
    """How many tenants have a process or session here, whose state would end with this worker."""
    sandbox: ToolProviderState | None = None
    """None if the pool does not offer `python`."""
    servers: dict[str, ToolProviderState] = Field(default_factory=dict)
