"""Runs `tercet plan predict` and prints its result."""

from tercet.plan.options import Arguments, PlanInputs
from tercet.plan.output import Json, as_json, figure, print_notes
from tercet.plan.predict import predict


def run_predict(arguments: Arguments) -> None:
    inputs = PlanInputs.of(arguments)
    load = {name: arguments[name] for name in ("input", "output", "concurrency")}
    inputs.require_context(load["input"] + load["output"])
    replica = inputs.replica(inputs.device(arguments["accelerator"]), arguments["devices"])
    prediction = predict(replica, *load.values())
    parts = prediction.step._asdict() | {"prompts": prediction.prompts}
    result = {
        "model": inputs.model.name,
        "accelerator": replica.device.name,
        "devices": replica.count,
        "weights": replica.weights,
        "kv": replica.kv,
        **load,
        "ttft_ms": 1000 * prediction.ttft,
        "tpot_ms": 1000 * prediction.tpot,
        "tokens_per_second": prediction.tokens_per_second,
        "tokens_per_second_per_user": 1 / prediction.tpot,
        "batch": prediction.batch,
        "max_batch": prediction.max_batch,
        "memory": {
            "weight_bytes": replica.weight_bytes,
            "kv_bytes": round(prediction.kv_bytes),
            "usable_bytes": round(replica.usable_bytes),
        },
        "limits": prediction.limits,
        "tpot_parts_ms": {name: 1000 * float(seconds) for name, seconds in parts.items()},
        "modelled_from_vendor_figures": replica.device.from_vendor_figures,
        "notes": inputs.notes([replica]),
    }
    if arguments["json"]:
        print(as_json(result))
    else:
        _print(result)


def _print(result: Json) -> None:
    weights, kv, usable = (figure(size / 1e9) for size in result["memory"].values())
    per_user = figure(result["tokens_per_second_per_user"])
    lines = {
        "TTFT": f"{figure(result['ttft_ms'])} ms",
        "TPOT": f"{figure(result['tpot_ms'])} ms: {per_user} tokens/s a user",
        "Throughput": f"{figure(result['tokens_per_second'])} output tokens/s",
        "Batch": f"{result['batch']:,}, of {result['max_batch']:,} that fit",
        "Memory": f"{weights} GB of weights and {kv} GB of KV, of {usable} GB",
    }
    print("{model} on {devices} {accelerator}, with weights in {weights} and KV in {kv}".format_map(result))
    print("{concurrency:,} at a time, each with {input:,} tokens in and {output:,} out\n".format_map(result))
    width = max(map(len, lines.values()))
    for name, text in lines.items():
        verb = "mostly" if name == "Memory" else "limited by"
        print(f"{name:<10}  {text:<{width}}  {verb} {result['limits'][name.lower()]}")
    print_notes(result["notes"])
