"""The arguments of `tercet plan`. Every start of `tercet` imports this, so the rest is imported late."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from tercet.common.traces.options import BlockTokensOption, TimeUnitOption, TraceOption

plan = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Work out which hardware a model needs, with none at hand.",
)


class WeightsOption(StrEnum):
    AUTO = "auto"
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"


class KvOption(StrEnum):
    AUTO = "auto"
    BF16 = "bf16"
    FP8 = "fp8"


def _count(text: str, least: int = 1, most: int = 10_000_000) -> Any:
    return Option(metavar="N", min=least, max=most, help=text)


_Model = Annotated[
    str,
    Option(
        "--model",
        metavar="M",
        help="A hub id, a folder, llama-3.1-8b, llama-3.1-70b, llama-3.1-405b or deepseek-r1.",
    ),
]
_Weights = Annotated[WeightsOption, Option(case_sensitive=False, help="auto: the checkpoint's format.")]
_Kv = Annotated[KvOption, Option(case_sensitive=False, help="auto: what the engine is usually run with.")]
_Engine = Annotated[
    str, Option(metavar="NAME", help="vllm, trtllm or sglang. Any other gets the default constants.")
]
_Classes = Annotated[Path | None, Option(metavar="FILE", help="A manifest with more AcceleratorClasses.")]
_Accelerators = Annotated[
    list[str] | None,
    Option(metavar="CLASS,...", help="The classes to compare. Default: all that have figures."),
]
_Prices = Annotated[
    list[str] | None,
    Option(metavar="CLASS=DOLLARS", help="For one device and hour. Default: the class's, or an example."),
]
_Disk = Annotated[
    str | None, Option(metavar="SPEED", help="Of a replica's cold tier. Default: 5GB/s, an example.")
]
_Json = Annotated[bool, Option("--json", help="Print JSON.")]


@plan.command()
def predict(
    model: _Model,
    accelerator: Annotated[str, Option(metavar="CLASS", help="An AcceleratorClass, such as nvidia-h100.")],
    devices: Annotated[int, _count("The devices that share one copy of the model.", most=65_536)] = 1,
    weights: _Weights = WeightsOption.AUTO,
    kv: _Kv = KvOption.AUTO,
    input: Annotated[int, _count("Each prompt's tokens.")] = 1024,
    output: Annotated[int, _count("Each answer's tokens.")] = 1024,
    concurrency: Annotated[int, _count("Users that each send a request at a time.")] = 16,
    engine: _Engine = "",
    classes: _Classes = None,
    json: _Json = False,
) -> None:
    """Latency, throughput and memory of one replica."""
    arguments = dict(locals())
    from tercet.plan.run_predict import run_predict

    run_predict(arguments)


@plan.command()
def search(
    model: _Model,
    trace: TraceOption = None,
    time_unit: TimeUnitOption = None,
    block_tokens: BlockTokensOption = None,
    rate: Annotated[
        str | None, Option(metavar="R", help="Requests a second: Poisson arrivals, or a trace's mean.")
    ] = None,
    input: Annotated[int | None, _count("Each prompt's tokens, with no trace. Default: 1024.")] = None,
    output: Annotated[int | None, _count("Each answer's tokens, with no trace. Default: 1024.")] = None,
    requests: Annotated[int | None, _count("How many to simulate. Default: enough.", 1, 1_000_000)] = None,
    turns: Annotated[int, _count("Makes each request an agent's job with this many.", most=200)] = 1,
    tool_time: Annotated[str, Option(metavar="TIME", help="Between two turns.")] = "1s",
    tool_tokens: Annotated[int, _count("Each tool's result.", 0)] = 256,
    ttft: Annotated[str, Option(metavar="TIME", help="The SLO for the first token.")] = "2s",
    tpot: Annotated[str, Option(metavar="TIME", help="The SLO for each later token.")] = "20ms",
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For pool.yaml, frontier.png and plan.json.")
    ] = None,
    accelerator: _Accelerators = None,
    price: _Prices = None,
    link: Annotated[
        str | None,
        Option(metavar="SPEED", help="From a prefill replica to decode. Default: 400Gbit/s, an example."),
    ] = None,
    warm: Annotated[str | None, Option(metavar="SIZE", help="Host memory for KV, for each replica.")] = None,
    cold: Annotated[str | None, Option(metavar="SIZE", help="Disk for KV, for each replica.")] = None,
    disk: _Disk = None,
    max_devices: Annotated[int, _count("In one layout.", most=65_536)] = 1024,
    weights: _Weights = WeightsOption.AUTO,
    kv: _Kv = KvOption.AUTO,
    engine: _Engine = "vllm",
    classes: _Classes = None,
    json: _Json = False,
) -> None:
    """The cheapest layouts that meet an SLO under your traffic."""
    arguments = dict(locals())
    from tercet.plan.run_search import run_search

    raise typer.Exit(run_search(arguments))


@plan.command()
def capacity(
    model: _Model,
    context: Annotated[int, _count("Each agent's tokens.", 2)],
    budget: Annotated[str | None, Option(metavar="DOLLARS", help="For an hour.")] = None,
    devices: Annotated[
        int | None, _count("Instead of a budget, or for classes with no price.", most=65_536)
    ] = None,
    input: Annotated[int, _count("New prompt tokens in each turn.")] = 512,
    output: Annotated[int, _count("Tokens written in each turn.")] = 256,
    tool_time: Annotated[str, Option(metavar="TIME", help="Between two turns.")] = "10s",
    accelerator: _Accelerators = None,
    price: _Prices = None,
    warm: Annotated[
        str | None, Option(metavar="SIZE", help="For each device. Default: its own, or 128Gi, an example.")
    ] = None,
    cold: Annotated[
        str | None, Option(metavar="SIZE", help="For each device. Default: 1Ti, an example.")
    ] = None,
    disk: _Disk = None,
    weights: _Weights = WeightsOption.AUTO,
    kv: _Kv = KvOption.AUTO,
    engine: _Engine = "vllm",
    classes: _Classes = None,
    json: _Json = False,
) -> None:
    """How many unattended agents a budget holds, and their speed."""
    arguments = dict(locals())
    from tercet.plan.run_capacity import run_capacity

    run_capacity(arguments)
