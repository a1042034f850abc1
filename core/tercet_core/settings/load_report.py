"""What a gateway tells the operator about a pool's load, at `/load` on its metrics port.

A report covers the last few seconds and stands alone, so either side may restart between two of them.
Unknown fields are ignored, so that an operator and an image of different versions understand each other.
"""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

LOAD_PATH = "/load"
WINDOW_SECONDS = 10.0
POLL_SECONDS = 2.0
WAKE_WAIT_SECONDS = 600.0
"""How long gateways and the autoscaler wait for a role's first pod: for a node, an image and the weights."""

Amount = Annotated[float, Field(ge=0, le=1e12)]


class ReportModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class GatewayLoad(ReportModel):
    """One gateway's share of the traffic. The pool's is the sum over its gateways."""

    requests: Amount = 0
    """Sequences that are queued or on a worker."""
    arrivals: Amount = 0
    """New sequences a second."""
    arriving_tokens: Amount = 0
    """Their tokens that a prefill worker would be asked to read."""
    queued_requests: Amount = 0
    """Sequences that wait for room on a prefill worker."""
    queued_tokens: Amount = 0
    """Their tokens that it would be asked to read."""
    reading_tokens: Amount = 0
    """Tokens that hold room on a prefill worker."""
    read_tokens: Amount = 0
    """Tokens a second that give that room back."""
    streams: Amount = 0
    """Sequences between one token and the next."""
    output_tokens: Amount = 0
    """Tokens a second, without each sequence's first."""


class WorkerLoad(ReportModel):
    """Sums over the workers, as they report themselves. Every gateway hears the same."""

    prefill_workers: Amount = 0
    prefill_busy: Amount = 0
    """Workers that have a prompt to read."""
    decode_workers: Amount = 0
    decode_busy: Amount = 0
    """Workers that run a sequence."""
    decode_running: Amount = 0
    decode_waiting: Amount = 0
    """Sequences that decode workers have no room for."""
    decode_fullness: Amount = 0
    """Each worker's share of KV pages in use, or 1 if it keeps sequences waiting."""


class PoolLoad(ReportModel):
    """Means over `WINDOW_SECONDS`."""

    own: GatewayLoad
    workers: WorkerLoad
    complete: bool
    """If not, a gateway has only just started or did not answer, and the true load may be higher."""

    @classmethod
    def combined(cls, loads: Sequence["PoolLoad"], *, complete: bool) -> Self:
        """Of one or more gateways."""
        own = {name: sum(getattr(it.own, name) for it in loads) for name in GatewayLoad.model_fields}
        workers = {name: max(getattr(it.workers, name) for it in loads) for name in WorkerLoad.model_fields}
        return cls(
            own=GatewayLoad.model_construct(None, **own),
            workers=WorkerLoad(**workers),
            complete=complete and all(it.complete for it in loads),
        )


class LoadReport(PoolLoad):
    pool: str
    """An address can pass to another pool's gateway before the operator hears of it."""
