"""The arguments of `tercet plan`. Every start of `tercet` imports this, so it imports the rest lazily."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from tercet.common.options import BlockTokensOption, TimeUnitOption, TraceOption, count, option

plan = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Estimate which hardware a model needs, without running it.",
)


_Model = Annotated[
    str,
    Option(
        "--model",
        metavar="M",
        help="A hub id, a folder, llama-3.1-8b, llama-3.1-70b, llama-3.1-405b or deepseek-r1.",
    ),
]
_Weights = Annotated[
    Literal["auto", "bf16", "fp8", "int8"],
    Option(case_sensitive=False, help="Weight format. auto: the checkpoint's."),
]
_Kv = Annotated[
    Literal["auto", "bf16", "fp8"],
    Option(case_sensitive=False, help="KV format. auto: the engine's usual one."),
]
_Engine = Annotated[str, option("NAME", "vllm, trtllm or sglang. Others use the default constants.")]
_Classes = Annotated[Path | None, option("FILE", "A manifest with more AcceleratorClasses.")]
_Accelerators = Annotated[
    list[str] | None, option("CLASS,...", "Classes to compare. Default: all with figures.")
]
_Prices = Annotated[
    list[str] | None, option("CLASS=DOLLARS", "Price per device-hour. Default: the class's, or an example.")
]
_Disk = Annotated[str | None, option("SPEED", "Cold tier speed per replica. Default: 5GB/s, an example.")]
_Json = Annotated[bool, Option("--json", help="Print JSON.")]


@plan.command()
def predict(
    model: _Model,
    accelerator: Annotated[str, option("CLASS", "An AcceleratorClass, such as nvidia-h100.")],
    devices: Annotated[int, count("Devices that share one copy of the model.", most=65_536)] = 1,
    weights: _Weights = "auto",
    kv: _Kv = "auto",
    input: Annotated[int, count("Tokens per prompt.")] = 1024,
    output: Annotated[int, count("Tokens per answer.")] = 1024,
    concurrency: Annotated[int, count("Users, each with one request in flight.")] = 16,
    engine: _Engine = "",
    classes: _Classes = None,
    json: _Json = False,
) -> None:
    """Predict one replica's latency, throughput and memory."""
    arguments = dict(locals())
    from tercet.plan.predict import run_predict

    run_predict(arguments)


@plan.command()
def search(
    model: _Model,
    trace: TraceOption = None,
    time_unit: TimeUnitOption = None,
    block_tokens: BlockTokensOption = None,
    rate: Annotated[str | None, option("R", "Requests per second: Poisson, or a trace's mean rate.")] = None,
    input: Annotated[int | None, count("Tokens per prompt, with no trace. Default: 1024.")] = None,
    output: Annotated[int | None, count("Tokens per answer, with no trace. Default: 1024.")] = None,
    requests: Annotated[int | None, count("Requests to simulate. Default: enough.", 1, 1_000_000)] = None,
    turns: Annotated[int, count("Make each request an agent job of this many turns.", most=200)] = 1,
    tool_time: Annotated[str, option("TIME", "Time between turns.")] = "1s",
    tool_tokens: Annotated[int, count("Tokens per tool result.", 0)] = 256,
    ttft: Annotated[str, option("TIME", "SLO for time to first token.")] = "2s",
    tpot: Annotated[str, option("TIME", "SLO for time per output token.")] = "20ms",
    out: Annotated[Path | None, option("DIR", "Write pool.yaml, frontier.png and plan.json here.")] = None,
    accelerator: _Accelerators = None,
    price: _Prices = None,
    link: Annotated[
        str | None, option("SPEED", "Speed from a prefill replica to decode. Default: 400Gbit/s, an example.")
    ] = None,
    warm: Annotated[str | None, option("SIZE", "Host memory for KV, per replica.")] = None,
    cold: Annotated[str | None, option("SIZE", "Disk for KV, per replica.")] = None,
    disk: _Disk = None,
    max_devices: Annotated[int, count("Most devices in a layout.", most=65_536)] = 1024,
    weights: _Weights = "auto",
    kv: _Kv = "auto",
    engine: _Engine = "vllm",
    classes: _Classes = None,
    json: _Json = False,
) -> None:
    """Find the cheapest layouts that meet an SLO for your traffic."""
    arguments = dict(locals())
    from tercet.plan.run_search import run_search

    raise typer.Exit(run_search(arguments))


@plan.command()
def capacity(
    model: _Model,
    context: Annotated[int, count("Tokens per agent.", 2)],
    budget: Annotated[str | None, option("DOLLARS", "Budget per hour.")] = None,
    devices: Annotated[
        int | None, count("Device count, if there is no budget or price.", most=65_536)
    ] = None,
    input: Annotated[int, count("New prompt tokens per turn.")] = 512,
    output: Annotated[int, count("Output tokens per turn.")] = 256,
    tool_time: Annotated[str, option("TIME", "Time between turns.")] = "10s",
    accelerator: _Accelerators = None,
    price: _Prices = None,
    warm: Annotated[
        str | None, option("SIZE", "Warm KV per device. Default: its own, or 128Gi, an example.")
    ] = None,
    cold: Annotated[str | None, option("SIZE", "Cold KV per device. Default: 1Ti, an example.")] = None,
    disk: _Disk = None,
    weights: _Weights = "auto",
    kv: _Kv = "auto",
    engine: _Engine = "vllm",
    classes: _Classes = None,
    json: _Json = False,
) -> None:
    """Estimate how many agents a budget holds, and their speed."""
    arguments = dict(locals())
    from tercet.plan.capacity import run_capacity

    run_capacity(arguments)
