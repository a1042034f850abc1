"""Turns the settings into runs: which requests are sent at each level of load, and how."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tercet.bench.client import BenchClient, BenchTarget
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.senders import run_agents, run_arrivals, run_concurrent
from tercet.bench.settings import BenchSettings, with_lengths
from tercet.bench.workloads import agent_turns, poisson, trace_requests, uniform_requests
from tercet.common.arguments import UsageError
from tercet.common.traces.trace import TrafficTrace

ASSUMED_CONTEXT = 4096
_REQUESTS_PER_USER = 4
_MIN_REQUESTS = 8


@dataclass(frozen=True)
class BenchPlan:
    """The requests of every run. Runs with one `run` key get the same prompts; others share no prefix."""

    settings: BenchSettings
    trace: TrafficTrace | None = None

    def count(self, level: float) -> int:
        if self.trace:
            return len(self.trace.entries)
        if self.settings.load == "agents":
            return int(level) * self.settings.turns
        return self.settings.requests or max(_MIN_REQUESTS, _REQUESTS_PER_USER * int(level))

    def requests(self, level: float, run: object) -> Iterator[BenchRequest]:
        settings, count, seed = self.settings, self.count(level), self._seed(level, run)
        if self.trace:
            speed = level if settings.unit == "speed" else level / (self.trace.rate or 1)
            return trace_requests(self.trace, seed, speed)
        requests = uniform_requests(seed, count, settings.prompt_tokens, settings.output_tokens)
        if settings.load != "poisson":
            return requests
        # Use the same pattern of arrivals at every rate, so that trials differ only in rate.
        return poisson(settings.seed, requests, count, level)

    def heaviest(self, count: int, level: float) -> Iterator[BenchRequest]:
        """Requests as long as a run's `count` longest, with new prompts and no arrival times."""
        settings, seed = self.settings, self._seed(level, "alone")
        if self.trace:
            return trace_requests(TrafficTrace(self.trace.heaviest(count)), seed)
        return uniform_requests(seed, count, settings.prompt_tokens, settings.output_tokens)

    async def drive(
        self, client: BenchClient, level: float, run: object, records: list[RequestRecord]
    ) -> None:
        settings = self.settings
        if settings.load == "agents":
            seeds = [(self._seed(level, run), agent) for agent in range(int(level))]
            agents = [agent_turns(seed, settings, client.server.tokens_per_word) for seed in seeds]
            await run_agents(client, agents, records)
        elif settings.load == "concurrency":
            await run_concurrent(client, self.requests(level, run), int(level), records)
        else:
            await run_arrivals(client, self.requests(level, run), records)

    def _seed(self, level: float, run: object) -> object:
        return (self.settings.seed, self.settings.load, level, run)


def make_plan(
    settings: BenchSettings, servers: Sequence[BenchTarget], trace: TrafficTrace | None
) -> BenchPlan:
    """Fits the workload to the smallest context. The servers must already have a common prompt format."""
    context = min((server.context for server in servers if server.context), default=None)
    settings = replace(settings, context=context)
    if trace is None:
        return BenchPlan(with_lengths(settings, context and _usable_context(context, servers[0], settings)))
    # llama-server keeps the last few tokens of its context for itself.
    room = _usable_context(context or ASSUMED_CONTEXT, servers[0], settings) - 4
    trace = trace.fitted(max(room, 2), settings.length_scale)
    settings = replace(settings, requests=len(trace.entries), length_scale=trace.scale)
    if settings.unit != "speed" or settings.goodput_trials:
        if trace.rate is None:
            raise UsageError("these requests all arrive at once, so they have no rate; raise --requests")
        if settings.unit == "speed":
            settings = replace(settings, unit="requests/s", levels=(settings.levels[0] * trace.rate,))
    return BenchPlan(settings, trace)


def _usable_context(context: int, server: BenchTarget, settings: BenchSettings) -> int:
    agents = settings.load == "agents"
    if not agents and server.token_ids:
        return context
    # Where words are not one token each, the length of a text is only an estimate.
    room = context if server.tokens_per_word == 1 else context * 4 // 5
    return room - server.added_tokens if agents else room
