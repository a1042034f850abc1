"""What a gateway tells the operator about its connections to workers, at `/status` on its metrics port.

A report stands alone. Unknown fields are ignored, so that an operator and an image of different versions
understand each other.
"""

from pydantic import BaseModel, ConfigDict

STATUS_PATH = "/status"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class RoleConnections(_Part):
    """A gateway's connections to the workers of one role."""

    listed: int = 0
    """The ready workers that discovery lists."""
    connected: int = 0
    """Those of them that can be given work."""
    error: str = ""
    """Why one of the others cannot: one short line, without secrets."""


class GatewayReport(_Part):
    """Whether one gateway can serve a request, and how it can reach workers."""

    pool: str
    """An address can pass to another pool's gateway before the operator hears of it."""
    transports: list[str] = []
    """The names of the settings' transports that it can use now."""
    workers: dict[str, RoleConnections] = {}
    """By role: prefill, decode and tools."""
    unserved: dict[str, str] = {}
    """The models for which every request would fail although decode workers are connected, and why."""
