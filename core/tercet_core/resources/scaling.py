"""The autoscaler's targets, its bounds, and the reasons that it reports."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from tercet_core.resources.base import Section, ValidationRule
from tercet_core.resources.quantity import Duration

MAX_REPLICAS = 10_000

ScalableRole = Literal["prefill", "decode", "tools"]
SCALABLE_ROLES: tuple[ScalableRole, ...] = ("prefill", "decode", "tools")


class SloSpec(Section):
    """The latency that a pool's requests should get."""

    ttft: Duration = "2s"
    """Time to first token."""
    tpot: Duration = "100ms"
    """Time per output token after the first."""


class AutoscaleSpec(Section):
    """The bounds of a role's autoscaling."""

    min: int = Field(1, ge=0, le=MAX_REPLICAS)
    """The fewest replicas. With 0, idle prefill or decode stops, and a request wakes it. Tools need 1."""
    max: int = Field(ge=1, le=MAX_REPLICAS)
    """The most replicas."""
    scale_down_after: Duration = "5m"
    """How long the load must fit fewer replicas before any is removed."""

    rules = (
        ValidationRule("min must not be more than max", "self.min <= self.max", lambda it: it.min <= it.max),
    )


class ScalingReason(StrEnum):
    """The values of `status.autoscaling.<role>.reason`, and the reasons of the Events that go with it."""

    QUEUED_PROMPTS = "QueuedPrompts"
    """Prefill grew for its queue."""
    SLOW_TOKENS = "SlowTokens"
    """Decode grew for TPOT."""
    KV_PRESSURE = "KvPressure"
    """Decode grew for KV memory, or for a full batch."""
    QUEUED_CALLS = "QueuedCalls"
    """Tools grew for their queue."""
    WOKEN = "Woken"
    """A request started the role again."""
    LOAD_FELL = "LoadFell"
    """The role shrank."""
    IDLE = "Idle"
    """The role stopped."""
    OUT_OF_BOUNDS = "OutOfBounds"
    """The role was scaled to within `min` and `max`."""

    STEADY = "Steady"
    """No change was needed, or a warning has ended."""
    AT_MAXIMUM = "AtMaximum"
    """The load needs more than `max`.

    Raise it.
    """
    TPOT_UNREACHABLE = "TpotUnreachable"
    """One stream alone on a worker would miss `slo.tpot`.

    Raise it, or use faster hardware or a smaller model.
    """
    SCALE_REFUSED = "ScaleRefused"
    """The API server, or an admission policy, refuses the new count.

    The message has its answer.
    """
    SIGNALS_MISSING = "SignalsMissing"
    """No gateway (for tools, no tool worker) is ready, or the operator cannot reach one.

    Let the operator reach their port 9090.
    """
