"""The latency targets that `tercet bench` measures against and `tercet plan` plans for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LatencySlo:
    """The limits on a request's time to first token (TTFT) and time per output token (TPOT), in seconds."""

    ttft: float
    tpot: float
