"""The arguments of `tercet bench`. Every start of `tercet` imports this, so it imports the rest lazily."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tercet.common.traces.options import BlockTokensOption, TimeUnitOption, TraceOption


class BenchApi(StrEnum):
    """The OpenAI endpoint that the benchmark calls."""

    COMPLETIONS = "completions"
    CHAT = "chat"


def bench(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Servers, with or without /v1. NAME=URL adds a label."),
    ],
    concurrency: Annotated[
        str | None, Option(metavar="N,...", help="Users, each with one request in flight. Default: 1,4,16.")
    ] = None,
    rate: Annotated[
        str | None, Option(metavar="R,...", help="Requests per second: Poisson, or a trace's mean rate.")
    ] = None,
    agents: Annotated[
        str | None, Option(metavar="N,...", help="Agents that hold conversations and pause for tools.")
    ] = None,
    trace: TraceOption = None,
    time_unit: TimeUnitOption = None,
    block_tokens: BlockTokensOption = None,
    goodput: Annotated[
        bool, Option("--goodput", help="Find the highest rate at which 90% meet both SLOs.")
    ] = False,
    ttft: Annotated[str, Option(metavar="TIME", help="SLO for time to first token.")] = "2s",
    tpot: Annotated[str, Option(metavar="TIME", help="SLO for time per output token.")] = "100ms",
    requests: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1_000_000, help="Requests per run, or to take from a trace."),
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(metavar="N", min=1, max=10_000_000, help="Tokens per prompt. Default: 256.")
    ] = None,
    output_tokens: Annotated[
        int | None, Option(metavar="N", min=1, max=10_000_000, help="Tokens per answer. Default: 64.")
    ] = None,
    turns: Annotated[
        int | None, Option(metavar="N", min=1, max=10_000, help="Requests per agent. Default: 4.")
    ] = None,
    tool_tokens: Annotated[
        int | None, Option(metavar="N", min=1, max=10_000_000, help="Tokens per tool result. Default: 64.")
    ] = None,
    pause: Annotated[str | None, Option(metavar="TIME", help="Mean tool call time. Default: 1s.")] = None,
    speed: Annotated[
        str | None, Option(metavar="X,...", help="Replay a trace this many times as fast. Default: 1.")
    ] = None,
    length_scale: Annotated[
        str | None, Option(metavar="X", help="Multiply a trace's lengths. Default: so that 99% fit.")
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", min=1, max=30, help="Most rates that --goodput tries. Default: 8.")
    ] = None,
    rounds: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1000, help="Runs at each level. Default: 1, or 2 to compare servers."),
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, help="Repeat an earlier run's prompts. Default: new ones.")
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Model name, once or per URL. Default: the first listed."),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            help="API key, once or per URL. Default: $OPENAI_API_KEY, only for $OPENAI_BASE_URL.",
        ),
    ] = None,
    header: Annotated[
        list[str] | None, Option(metavar="NAME:VALUE", help="Add a header to every request. May be repeated.")
    ] = None,
    api: Annotated[
        BenchApi | None, Option(help="The API to call. Default: completions, or chat for agents.")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", min=16, help="The model's context. Default: from /v1/models.")
    ] = None,
    body: Annotated[
        str | None, Option(metavar="JSON", help='Extra fields in each request, like {"temperature": 0.7}.')
    ] = None,
    timeout: Annotated[str, Option(metavar="TIME", help="Time limit per request.")] = "10m",
    json: Annotated[
        Path | None, Option(metavar="FILE", help="Write the results as JSON; - for standard output.")
    ] = None,
    chart: Annotated[Path | None, Option(metavar="FILE", help="Draw a chart, as .png or .svg.")] = None,
) -> None:
    """Measure OpenAI-compatible servers under load."""
    arguments = dict(locals())
    from tercet.bench.benchmark import run_benchmark

    raise typer.Exit(run_benchmark(arguments))
