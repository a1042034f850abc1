"""What a gateway reports about its connections to workers, at `/status` on its metrics port."""

from pydantic import Field

from tercet_core.settings.report import ReportModel

STATUS_PATH = "/status"


class RoleConnections(ReportModel):
    """A gateway's connections to the workers of one role."""

    listed: int = 0
    """The ready workers that discovery lists."""
    connected: int = 0
    """Those of them that can be given work."""
    error: str = ""
    """Why one of the others cannot: one short line, without secrets."""


class GatewayReport(ReportModel):
    """Whether one gateway can serve a request, and how it can reach workers."""

    pool: str
    """The operator checks it, because a pod's address may have passed to another pool."""
    transports: list[str] = Field(default_factory=list)
    """The names of the settings' transports that it can use now."""
    workers: dict[str, RoleConnections] = Field(default_factory=dict)
    """By role: prefill, decode and tools."""
    unserved: dict[str, str] = Field(default_factory=dict)
    """The models for which every request would fail although decode workers are connected, and why."""
