"""Builds a search's traffic from its arguments, long enough for the load to reach a steady state."""

import math
import sys
from statistics import fmean

from tercet.common.arguments import UsageError, parse_seconds
from tercet.common.traces.reader import read_trace
from tercet.common.traces.trace import TrafficTrace
from tercet.plan import options
from tercet.plan.options import Arguments
from tercet.plan.traffic import AgentJob, SimulatedTraffic, poisson_trace, traffic_of

_TRACE_REQUESTS = 20_000
_MIN_POISSON_REQUESTS, _MAX_POISSON_REQUESTS = 5000, 100_000
_LIFETIMES = 5
"""Jobs must keep arriving for this many times the length of one job."""
_SLOWEST_TPOT = 0.05


def read_traffic(arguments: Arguments, tpot: float, notes: list[str]) -> SimulatedTraffic:
    pause = parse_seconds("--tool-time", arguments["tool_time"], may_be_zero=True)
    turns = AgentJob(arguments["turns"], pause, arguments["tool_tokens"])
    rate = None if arguments["rate"] is None else options.number("--rate", arguments["rate"])
    if arguments["trace"]:
        trace = _recorded(arguments, turns, notes)
    elif arguments["time_unit"] or arguments["block_tokens"]:
        raise UsageError("--time-unit and --block-tokens need --trace")
    elif rate:
        trace = _poisson(arguments, rate, turns, tpot)
    else:
        raise UsageError("give --trace FILE, or --rate with --input and --output")
    traffic = traffic_of(trace, rate or trace.rate or 1, turns, tpot)
    needed = _settling_seconds(fmean(it.output_tokens for it in trace.entries), turns, tpot)
    if traffic.seconds < 0.99 * needed:
        notes.append(
            f"this is a burst of {traffic.seconds:,.0f} s, and a steady load takes {needed:,.0f} s to judge; "
            "if it goes on, these layouts are too small"
        )
    return traffic


def _settling_seconds(output: float, turns: AgentJob, tpot: float) -> float:
    writing = turns.count * output * min(tpot, _SLOWEST_TPOT)
    return _LIFETIMES * (writing + (turns.count - 1) * turns.tool_seconds)


def _recorded(arguments: Arguments, turns: AgentJob, notes: list[str]) -> TrafficTrace:
    if arguments["input"] or arguments["output"]:
        raise UsageError("--input and --output cannot go with --trace, which has its own lengths")
    file, jobs = arguments["trace"], max((arguments["requests"] or _TRACE_REQUESTS) // turns.count, 2)
    trace = read_trace(file, jobs, time_unit=arguments["time_unit"], block_tokens=arguments["block_tokens"])
    notes += [*trace.notes, *trace.warnings]
    for warning in trace.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if not trace.rate:
        raise UsageError(f"{file}: its requests all arrive at one moment, so it has no rate to plan for")
    return trace


def _poisson(arguments: Arguments, rate: float, turns: AgentJob, tpot: float) -> TrafficTrace:
    prompt, output = arguments["input"] or 1024, arguments["output"] or 1024
    needed = math.ceil(rate * _settling_seconds(output, turns, tpot)) * turns.count
    if not arguments["requests"] and needed > _MAX_POISSON_REQUESTS:
        parts = math.ceil(needed / _MAX_POISSON_REQUESTS)
        raise UsageError(
            f"this load takes {needed:,} requests to judge; plan for --rate {rate / parts:.3g} "
            f"and deploy {parts} times that, or give --requests"
        )
    requests = arguments["requests"] or max(needed, _MIN_POISSON_REQUESTS)
    return poisson_trace(rate, prompt, output, max(requests // turns.count, 1))
