"""The usage and timings of a loop's turns, added up."""

from tercet_gateway.serving.request_output import RequestTimings, TokenUsage


class LoopTotals:
    def __init__(self) -> None:
        self.usage = TokenUsage(0, 0, 0)
        self._turns: list[tuple[RequestTimings, int]] = []

    def add(self, usage: TokenUsage, timings: RequestTimings) -> None:
        self.usage = TokenUsage(*map(sum, zip(self.usage, usage, strict=True)))
        self._turns.append((timings, max(0, usage.output_tokens - 1)))

    @property
    def timings(self) -> RequestTimings:
        turns = [timings for timings, _ in self._turns]
        gaps = sum(count for _, count in self._turns)
        return RequestTimings(
            queue_ms=round(sum(it.queue_ms for it in turns), 3),
            ttft_ms=turns[0].ttft_ms if turns else 0.0,
            tpot_ms=round(sum(it.tpot_ms * count for it, count in self._turns) / max(gaps, 1), 3),
            transferred_tokens=sum(it.transferred_tokens for it in turns),
            migrations=sum(it.migrations for it in turns),
        )
