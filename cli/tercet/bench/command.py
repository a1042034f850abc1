"""The arguments of `tercet bench`. Every start of `tercet` imports this, so it imports the rest lazily."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from tercet.common.options import BlockTokensOption, TimeUnitOption, TraceOption, count, option


def bench(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Servers, with or without /v1. NAME=URL adds a label."),
    ],
    concurrency: Annotated[
        str | None, option("N,...", "Users, each with one request in flight. Default: 1,4,16.")
    ] = None,
    rate: Annotated[
        str | None, option("R,...", "Requests per second: Poisson, or a trace's mean rate.")
    ] = None,
    agents: Annotated[
        str | None, option("N,...", "Agents that hold conversations and pause for tools.")
    ] = None,
    trace: TraceOption = None,
    time_unit: TimeUnitOption = None,
    block_tokens: BlockTokensOption = None,
    goodput: Annotated[
        bool, Option("--goodput", help="Find the highest rate at which 90% meet both SLOs.")
    ] = False,
    ttft: Annotated[str, option("TIME", "SLO for time to first token.")] = "2s",
    tpot: Annotated[str, option("TIME", "SLO for time per output token.")] = "100ms",
    requests: Annotated[
        int | None, count("Requests per run, or to take from a trace.", most=1_000_000)
    ] = None,
    prompt_tokens: Annotated[int | None, count("Tokens per prompt. Default: 256.")] = None,
    output_tokens: Annotated[int | None, count("Tokens per answer. Default: 64.")] = None,
    turns: Annotated[int | None, count("Requests per agent. Default: 4.", most=10_000)] = None,
    tool_tokens: Annotated[int | None, count("Tokens per tool result. Default: 64.")] = None,
    pause: Annotated[str | None, option("TIME", "Mean tool call time. Default: 1s.")] = None,
    speed: Annotated[
        str | None, option("X,...", "Replay a trace this many times as fast. Default: 1.")
    ] = None,
    length_scale: Annotated[
        str | None, option("X", "Multiply a trace's lengths. Default: so that 99% fit.")
    ] = None,
    trials: Annotated[int | None, count("Most rates that --goodput tries. Default: 8.", most=30)] = None,
    rounds: Annotated[
        int | None, count("Runs at each level. Default: 1, or 2 to compare servers.", most=1000)
    ] = None,
    seed: Annotated[
        int | None, count("Repeat an earlier run's prompts. Default: new ones.", 0, most=None)
    ] = None,
    model: Annotated[
        list[str] | None, option("NAME", "Model name, once or per URL. Default: the first listed.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        option("KEY", "API key, once or per URL. Default: $OPENAI_API_KEY, only for $OPENAI_BASE_URL."),
    ] = None,
    header: Annotated[
        list[str] | None, option("NAME:VALUE", "Add a header to every request. May be repeated.")
    ] = None,
    api: Annotated[
        Literal["completions", "chat"] | None,
        Option(help="The API to call. Default: completions, or chat for agents."),
    ] = None,
    context: Annotated[
        int | None, count("The model's context. Default: from /v1/models.", 16, most=None)
    ] = None,
    body: Annotated[
        str | None, option("JSON", 'Extra fields in each request, like {"temperature": 0.7}.')
    ] = None,
    timeout: Annotated[str, option("TIME", "Time limit per request.")] = "10m",
    json: Annotated[Path | None, option("FILE", "Write the results as JSON; - for standard output.")] = None,
    chart: Annotated[Path | None, option("FILE", "Draw a chart, as .png or .svg.")] = None,
) -> None:
    """Measure OpenAI-compatible servers under load."""
    arguments = dict(locals())
    from tercet.bench.benchmark import run_benchmark

    raise typer.Exit(run_benchmark(arguments))
