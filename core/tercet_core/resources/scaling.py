"""What autoscaling aims for, the bounds that it keeps to, and what it reports."""

from enum import StrEnum
from typing import Literal

from pydantic import ConfigDict, Field

from tercet_core.resources.base import Rule, Section
from tercet_core.resources.duration import Duration

MAX_REPLICAS = 10_000

ScalableRole = Literal["prefill", "decode", "tools"]
SCALABLE_ROLES: tuple[ScalableRole, ...] = ("prefill", "decode", "tools")


class Slo(Section):
    ttft: Duration = "2s"
    """Time to first token."""
    tpot: Duration = "100ms"
    """Time per output token after the first."""


class Autoscale(Section):
    min: int = Field(1, ge=0, le=MAX_REPLICAS)
    """The fewest pods. With 0, idle prefill or decode stops, and the next request wakes it."""
    max: int = Field(ge=1, le=MAX_REPLICAS)
    """The most pods."""
    scale_down_after: Duration = "5m"
    """For how long fewer pods must have been enough before any is removed."""

    rules = (Rule("min must not be more than max", "self.min <= self.max", lambda it: it.min <= it.max),)


class ScalingReason(StrEnum):
    """The values of `status.autoscaling.<role>.reason`, and the reasons of the Events that go with it."""

    # The size changed.
    QUEUED_PROMPTS = "QueuedPrompts"
    SLOW_TOKENS = "SlowTokens"
    KV_PRESSURE = "KvPressure"
    QUEUED_CALLS = "QueuedCalls"
    WOKEN = "Woken"
    LOAD_FELL = "LoadFell"
    IDLE = "Idle"
    OUT_OF_BOUNDS = "OutOfBounds"
    # It did not.
    STEADY = "Steady"
    AT_MAXIMUM = "AtMaximum"
    TPOT_UNREACHABLE = "TpotUnreachable"
    SCALE_REFUSED = "ScaleRefused"
    SIGNALS_MISSING = "SignalsMissing"


class Scaling(Section):
    model_config = ConfigDict(extra="ignore")

    reason: str
    """Why the role has the size it has, as one word for programs."""
    message: str = ""
    """The same, for people."""


class AutoscalingStatus(Section):
    # A newer operator may have written more than this version knows.
    model_config = ConfigDict(extra="ignore")

    prefill: Scaling | None = None
    """The last decision for prefill."""
    decode: Scaling | None = None
    """The last decision for decode."""
    tools: Scaling | None = None
    """The last decision for the tool workers."""
