"""A request to send, and the record of what happened to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tercet.common.arguments import LatencySlo


@dataclass(frozen=True)
class BenchChat:
    """A conversation whose turns alternate between user and assistant, starting and ending with the user."""

    turns: tuple[str, ...]


@dataclass(frozen=True)
class BenchRequest:
    """One request of a workload."""

    prompt: Sequence[int] | str | BenchChat
    output_tokens: int
    arrival: float = 0.0
    """Seconds after the start of a run with timed arrivals."""
    sampling: Mapping[str, object] = field(default_factory=dict)
    """Fields for the request's body, such as `top_p`. Without a `temperature` it is greedy."""


@dataclass(slots=True)
class RequestRecord:
    """The measurements of one request, filled in while it runs. Times are from `time.perf_counter`."""

    arrival: float
    """When the request was due. Latency counts from here, so a late start cannot hide a slow server."""
    asked_tokens: int
    sent: float = 0.0
    chunks: list[float] = field(default_factory=list)
    """When each chunk with text arrived. A chunk may hold several tokens."""
    last_token: float | None = None
    ended: float | None = None
    """None while the request runs, or if the run was stopped first."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    has_usage: bool = False
    """Whether the server reported token counts. If not, each chunk counts as one token."""
    text: str = ""
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.ended is not None and self.error is None

    @property
    def ttft(self) -> float | None:
        return self.chunks[0] - self.arrival if self.chunks else None

    @property
    def tpot(self) -> float | None:
        """The mean time for each token after the first."""
        if self.last_token is None or not self.chunks or self.output_tokens < 2:
            return None
        return (self.last_token - self.chunks[0]) / (self.output_tokens - 1)

    def meets(self, slo: LatencySlo) -> bool:
        return self.ok and (self.ttft or 0) <= slo.ttft and (self.tpot or 0) <= slo.tpot
