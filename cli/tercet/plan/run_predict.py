"""`tercet plan predict`."""

from tercet.plan.options import Arguments, PlanInputs
from tercet.plan.output import Json, as_json, figure, print_notes
from tercet.plan.predict import predict


def run_predict(arguments: Arguments) -> None:
    subject = PlanInputs.of(arguments)
    load = {name: arguments[name] for name in ("input", "output", "concurrency")}
    subject.require_context(load["input"] + load["output"])
    replica = subject.replica(subject.device(arguments["accelerator"]), arguments["devices"])
    it = predict(replica, *load.values())
    parts = it.step._asdict() | {"prompts": it.prompts}
    result = {
        "model": subject.model.name,
        "accelerator": replica.device.name,
        "devices": replica.count,
        "weights": replica.weights,
        "kv": replica.kv,
        **load,
        "ttft_ms": 1000 * it.ttft,
        "tpot_ms": 1000 * it.tpot,
        "tokens_per_second": it.tokens_per_second,
        "tokens_per_second_per_user": 1 / it.tpot,
        "batch": it.batch,
        "max_batch": it.max_batch,
        "memory": {
            "weight_bytes": replica.weight_bytes,
            "kv_bytes": round(it.kv_bytes),
            "usable_bytes": round(replica.usable_bytes),
        },
        "limits": it.limits,
        "tpot_parts_ms": {name: 1000 * float(seconds) for name, seconds in parts.items()},
        "modelled_from_vendor_figures": replica.device.from_vendor_figures,
        "notes": subject.notes([replica]),
    }
    if arguments["json"]:
        print(as_json(result))
    else:
        _print(result)


def _print(it: Json) -> None:
    weights, kv, usable = (figure(size / 1e9) for size in it["memory"].values())
    lines = {
        "TTFT": f"{figure(it['ttft_ms'])} ms",
        "TPOT": f"{figure(it['tpot_ms'])} ms: {figure(it['tokens_per_second_per_user'])} tokens/s a user",
        "Throughput": f"{figure(it['tokens_per_second'])} output tokens/s",
        "Batch": f"{it['batch']:,}, of {it['max_batch']:,} that fit",
        "Memory": f"{weights} GB of weights and {kv} GB of KV, of {usable} GB",
    }
    print("{model} on {devices} {accelerator}, with weights in {weights} and KV in {kv}".format_map(it))
    print("{concurrency:,} at a time, each with {input:,} tokens in and {output:,} out\n".format_map(it))
    width = max(map(len, lines.values()))
    for name, text in lines.items():
        verb = "mostly" if name == "Memory" else "limited by"
        print(f"{name:<10}  {text:<{width}}  {verb} {it['limits'][name.lower()]}")
    print_notes(it["notes"])
