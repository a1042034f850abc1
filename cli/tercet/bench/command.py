"""The arguments of `tercet bench`. Every start of `tercet` imports this, so it imports the rest lazily."""

from pathlib import Path
from typing import Literal

from typer import Argument, Exit, Option

from tercet.common.options import BLOCK_TOKENS, TIME_UNIT, TRACE, TimeUnit, count, option

_Api = Literal["completions", "chat"]


def bench(
    urls: list[str] = Argument(metavar="URL...", help="Servers, with or without /v1. NAME=URL adds a label."),
    concurrency: str | None = option("N,...", "Users, each with one request in flight. Default: 1,4,16."),
    rate: str | None = option("R,...", "Requests per second: Poisson, or a trace's mean rate."),
    agents: str | None = option("N,...", "Agents that hold conversations and pause for tools."),
    trace: Path | None = TRACE,
    time_unit: TimeUnit | None = TIME_UNIT,
    block_tokens: int | None = BLOCK_TOKENS,
    goodput: bool = Option(False, "--goodput", help="Find the highest rate at which 90% meet both SLOs."),
    ttft: str = option("TIME", "SLO for time to first token.", default="2s"),
    tpot: str = option("TIME", "SLO for time per output token.", default="100ms"),
    requests: int | None = count("Requests per run, or to take from a trace.", most=1_000_000),
    prompt_tokens: int | None = count("Tokens per prompt. Default: 256."),
    output_tokens: int | None = count("Tokens per answer. Default: 64."),
    turns: int | None = count("Requests per agent. Default: 4.", most=10_000),
    tool_tokens: int | None = count("Tokens per tool result. Default: 64."),
    pause: str | None = option("TIME", "Mean tool call time. Default: 1s."),
    speed: str | None = option("X,...", "Replay a trace this many times as fast. Default: 1."),
    length_scale: str | None = option("X", "Multiply a trace's lengths. Default: so that 99% fit."),
    trials: int | None = count("Most rates that --goodput tries. Default: 8.", most=30),
    rounds: int | None = count("Runs at each level. Default: 1, or 2 to compare servers.", most=1000),
    seed: int | None = count("Repeat an earlier run's prompts. Default: new ones.", least=0, most=None),
    model: list[str] | None = option("NAME", "Model name, once or per URL. Default: the first listed."),
    api_key: list[str] | None = option(
        "KEY", "API key, once or per URL. Default: $OPENAI_API_KEY, only for $OPENAI_BASE_URL."
    ),
    header: list[str] | None = option("NAME:VALUE", "Add a header to every request. May be repeated."),
    api: _Api | None = option(None, "The API to call. Default: completions, or chat for agents."),
    context: int | None = count("The model's context. Default: from /v1/models.", least=16, most=None),
    body: str | None = option("JSON", 'Extra fields in each request, like {"temperature": 0.7}.'),
    timeout: str = option("TIME", "Time limit per request.", default="10m"),
    json: Path | None = option("FILE", "Write the results as JSON; - for standard output."),
    chart: Path | None = option("FILE", "Draw a chart, as .png or .svg."),
) -> None:
    """Measure OpenAI-compatible servers under load."""
    arguments = dict(locals())
    from tercet.bench.benchmark import run_benchmark

    raise Exit(run_benchmark(arguments))
