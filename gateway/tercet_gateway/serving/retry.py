"""Decides whether a sequence whose worker failed is tried again, and when. There is no I/O here."""

from collections.abc import Sequence

from tercet_gateway.routing.worker_state import WorkerState

MAX_MIGRATIONS = 8
"""Moves from a draining worker do not count, since a rollout may move a stream once for each pod."""
MAX_FAILURES_SINCE_TOKEN = 3
"""Lower, because a request that fails without a token may be what crashes the workers."""
_BACKOFF_SECONDS = 2.0
"""The wait before a last retry. Workers that were lost together are all noticed within this time."""


class RetryPolicy:
    """Counts one sequence's worker failures against the limits."""

    def __init__(self) -> None:
        self._failures = 0
        self._failures_since_token: list[WorkerState | None] = []
        """For each, the worker that was lost, or None if the worker stayed up."""

    @property
    def on_last_retry(self) -> bool:
        return len(self._failures_since_token) >= MAX_FAILURES_SINCE_TOKEN - 1

    @property
    def exhausted(self) -> bool:
        return len(self._failures_since_token) >= MAX_FAILURES_SINCE_TOKEN or self._failures > MAX_MIGRATIONS

    def on_token(self) -> None:
        self._failures_since_token.clear()

    def on_failure(self, worker: WorkerState, available: Sequence[WorkerState]) -> float:
        """Counts a failure on that worker, and returns the seconds to wait before the next try."""
        # A process that is back was only frozen or cut off, so this request did not crash it.
        recent = [it for it in self._failures_since_token if not (it and _is_up(it, available))]
        lost = None if _is_up(worker, available) else worker
        self._failures_since_token = [*recent, lost]
        self._failures += 1
        return _BACKOFF_SECONDS if lost and self.on_last_retry else 0


def _is_up(worker: WorkerState, available: Sequence[WorkerState]) -> bool:
    """Whether the same process is known to be serving."""
    same = (it.instance == worker.instance and it.address == worker.address for it in available)
    return worker.capabilities.has_instance_id and any(same)
