"""The arguments of `tercet plan`. Every start of `tercet` imports this, so it imports the rest lazily."""

from pathlib import Path
from typing import Literal

import typer
from typer import Option

from tercet.common.options import BLOCK_TOKENS, TIME_UNIT, TRACE, TimeUnit, count, option

_HELP = "Estimate which hardware a model needs, without running it."
plan = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=_HELP)

_Weights = Literal["auto", "bf16", "fp8", "int8", "fp4", "int4"]
_Kv = Literal["auto", "bf16", "fp8"]
_MODEL = option(
    "M", "A hub id, a folder, or a preset such as llama-3.1-70b, deepseek-r1 or gpt-oss-120b.", ...
)
_WEIGHTS = Option("auto", case_sensitive=False, help="Weight format. auto: the checkpoint's.")
_KV = Option("auto", case_sensitive=False, help="KV format. auto: the engine's usual one.")
_ENGINE_HELP = "vllm, trtllm or sglang. Others use the default constants."
_CLASSES = option("FILE", "A manifest with more AcceleratorClasses.")
_ACCELERATORS = option("CLASS,...", "Classes to compare. Default: all with figures.")
_PRICES = option("CLASS=DOLLARS", "Price per device-hour. Default: the class's, or an example.")
_DISK = option("SPEED", "Cold tier speed per replica. Default: 5GB/s, an example.")
_LINK = option("SPEED", "Speed from a prefill replica to decode. Default: 400Gbit/s, an example.")
_JSON = Option(False, "--json", help="Print JSON.")


@plan.command()
def predict(
    model: str = _MODEL,
    accelerator: str = option("CLASS", "An AcceleratorClass, such as nvidia-h100.", default=...),
    devices: int = count("Devices that share one copy of the model.", default=1, most=65_536),
    data_parallel: int = count(
        "Attention groups among them, which share the experts.", default=1, most=65_536
    ),
    replicas: int = count("Such copies. With --prefill-devices, they only decode.", default=1, most=65_536),
    prefill_devices: int | None = count("Devices in a prefill replica. Default: no split.", most=65_536),
    prefill_replicas: int | None = count("Prefill replicas. Default: 1.", most=65_536),
    prefill_accelerator: str | None = option("CLASS", "Their class. Default: that of decode."),
    prefill_data_parallel: int | None = count(
        "Attention groups in one. Default: groups of decode's size, if it has several.", most=65_536
    ),
    link: str | None = _LINK,
    weights: _Weights = _WEIGHTS,
    kv: _Kv = _KV,
    input: int = count("Tokens per prompt.", default=1024),
    output: int = count("Tokens per answer.", default=1024),
    concurrency: int = count("Users of the whole pool, each with one request in flight.", default=16),
    engine: str = option("NAME", _ENGINE_HELP, default=""),
    classes: Path | None = _CLASSES,
    json: bool = _JSON,
) -> None:
    """Predict a layout's latency, throughput and memory."""
    arguments = dict(locals())
    from tercet.plan.run_predict import run_predict

    run_predict(arguments)


@plan.command()
def search(
    model: str = _MODEL,
    trace: Path | None = TRACE,
    time_unit: TimeUnit | None = TIME_UNIT,
    block_tokens: int | None = BLOCK_TOKENS,
    rate: str | None = option("R", "Requests per second: Poisson, or a trace's mean rate."),
    input: int | None = count("Tokens per prompt, with no trace. Default: 1024."),
    output: int | None = count("Tokens per answer, with no trace. Default: 1024."),
    requests: int | None = count("Requests to simulate. Default: enough.", most=1_000_000),
    turns: int = count("Make each request an agent job of this many turns.", default=1, most=200),
    tool_time: str = option("TIME", "Time between turns.", default="1s"),
    tool_tokens: int = count("Tokens per tool result.", default=256, least=0),
    ttft: str = option("TIME", "SLO for time to first token.", default="2s"),
    tpot: str = option("TIME", "SLO for time per output token.", default="20ms"),
    out: Path | None = option("DIR", "Write pool.yaml, frontier.png and plan.json here."),
    accelerator: list[str] | None = _ACCELERATORS,
    price: list[str] | None = _PRICES,
    link: str | None = _LINK,
    warm: str | None = option("SIZE", "Host memory for KV, per replica."),
    cold: str | None = option("SIZE", "Disk for KV, per replica."),
    disk: str | None = _DISK,
    max_devices: int = count("Most devices in a layout.", default=1024, most=65_536),
    weights: _Weights = _WEIGHTS,
    kv: _Kv = _KV,
    engine: str = option("NAME", _ENGINE_HELP, default="vllm"),
    classes: Path | None = _CLASSES,
    json: bool = _JSON,
) -> None:
    """Find the cheapest layouts that meet an SLO for your traffic."""
    arguments = dict(locals())
    from tercet.plan.run_search import run_search

    raise typer.Exit(run_search(arguments))


@plan.command()
def capacity(
    model: str = _MODEL,
    context: int = count("Tokens per agent.", default=..., least=2),
    budget: str | None = option("DOLLARS", "Budget per hour."),
    devices: int | None = count("Device count, if there is no budget or price.", most=65_536),
    input: int = count("New prompt tokens per turn.", default=512),
    output: int = count("Output tokens per turn.", default=256),
    tool_time: str = option("TIME", "Time between turns.", default="10s"),
    accelerator: list[str] | None = _ACCELERATORS,
    price: list[str] | None = _PRICES,
    warm: str | None = option("SIZE", "Warm KV per device. Default: its own, or 128Gi, an example."),
    cold: str | None = option("SIZE", "Cold KV per device. Default: 1Ti, an example."),
    disk: str | None = _DISK,
    weights: _Weights = _WEIGHTS,
    kv: _Kv = _KV,
    engine: str = option("NAME", _ENGINE_HELP, default="vllm"),
    classes: Path | None = _CLASSES,
    json: bool = _JSON,
) -> None:
    """Estimate how many agents a budget holds, and their speed."""
    arguments = dict(locals())
    from tercet.plan.capacity import run_capacity

    run_capacity(arguments)
