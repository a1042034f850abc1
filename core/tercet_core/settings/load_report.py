"""The load that a gateway reports to the autoscaler, at `/load` on its metrics port."""

from collections.abc import Sequence
from typing import Self

from tercet_core.settings.report import Amount, ReportModel

LOAD_PATH = "/load"
WINDOW_SECONDS = 10.0
POLL_SECONDS = 2.0
WAKE_WAIT_SECONDS = 600.0
"""How long gateways and the autoscaler wait for a role's first pod: for a node, an image and the weights."""


class GatewayLoad(ReportModel):
    """One gateway's share of the traffic. The pool's is the sum over its gateways."""

    requests: Amount = 0
    """Sequences that are queued or on a worker."""
    arrivals: Amount = 0
    """New sequences per second."""
    arriving_tokens: Amount = 0
    """Tokens per second of those that a prefill worker would have to compute."""
    queued_requests: Amount = 0
    """Sequences that wait for room on a prefill worker."""
    queued_tokens: Amount = 0
    """The tokens of those that it would have to compute."""
    reading_tokens: Amount = 0
    """Tokens that are reserved on a prefill worker."""
    read_tokens: Amount = 0
    """Tokens per second whose reservation ends."""
    streams: Amount = 0
    """Sequences that have had their first token and wait for the next."""
    output_tokens: Amount = 0
    """Tokens per second, without each sequence's first."""


class WorkerLoad(ReportModel):
    """The workers' own figures, summed over the workers. Every gateway reports the same sums."""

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
    """A pool's load, as means over `WINDOW_SECONDS`."""

    own: GatewayLoad
    workers: WorkerLoad
    complete: bool
    """False if a gateway has just started or did not answer. The true load may then be higher."""

    @classmethod
    def combined(cls, loads: Sequence["PoolLoad"], *, complete: bool) -> Self:
        """The load that one or more gateways report together."""
        own = {name: sum(getattr(it.own, name) for it in loads) for name in GatewayLoad.model_fields}
        workers = {name: max(getattr(it.workers, name) for it in loads) for name in WorkerLoad.model_fields}
        return cls(
            own=GatewayLoad.model_construct(None, **own),
            workers=WorkerLoad(**workers),
            complete=complete and all(it.complete for it in loads),
        )


class LoadReport(PoolLoad):
    """One gateway's answer at `/load`."""

    pool: str
    """The operator checks it, because a pod's address may have passed to another pool."""
