"""Runs `tercet plan predict`, and prints its result."""

from dataclasses import replace

from tercet.common.arguments import Arguments, UsageError
from tercet.plan import options
from tercet.plan.layout import CandidateLayout, RoleLayout
from tercet.plan.options import EXAMPLE_LINK, PlanInputs
from tercet.plan.output import Json, as_json, figure, print_notes
from tercet.plan.predict import predict
from tercet.plan.replica import Replica
from tercet.plan.steady import Load

_FOR_PREFILL = ("prefill_replicas", "prefill_accelerator", "prefill_data_parallel", "link")


def run_predict(arguments: Arguments) -> None:
    inputs = PlanInputs.of(arguments)
    load = {name: arguments[name] for name in ("input", "output", "concurrency")}
    inputs.require_context(load["input"] + load["output"])
    layout = _layout(inputs, arguments)
    link = options.speed("--link", arguments["link"] or EXAMPLE_LINK)
    prediction, replica = predict(layout, Load(*load.values()), link), layout.decode.replica
    parts = prediction.step._asdict() | {"prompts": prediction.prompts}
    notes = inputs.notes([role.replica for role in layout.roles.values()])
    result = {
        "model": inputs.model.name,
        **_role(layout.decode),
        "prefill": layout.prefill and _role(layout.prefill),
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
        "modelled_from_vendor_figures": layout.from_vendor_figures,
        "notes": notes + ([options.LINK_NOTE] if layout.prefill and not arguments["link"] else []),
    }
    if arguments["json"]:
        print(as_json(result))
    else:
        _print(result)


def _layout(inputs: PlanInputs, arguments: Arguments) -> CandidateLayout:
    replica = inputs.replica(inputs.device(arguments["accelerator"]), arguments["devices"])
    decode = RoleLayout(_in_groups(replica, arguments["data_parallel"], "--"), arguments["replicas"])
    if not (count := arguments["prefill_devices"]):
        if given := next((name for name in _FOR_PREFILL if arguments[name]), None):
            raise UsageError(f"--{given.replace('_', '-')} needs --prefill-devices")
        return CandidateLayout(decode)
    name = arguments["prefill_accelerator"] or arguments["accelerator"]
    reader = inputs.replica(inputs.device(name, flag="--prefill-accelerator"), count)
    groups = arguments["prefill_data_parallel"] or decode.replica.groups_on(count)
    prefill = RoleLayout(_in_groups(reader, groups, "--prefill-"), arguments["prefill_replicas"] or 1)
    return CandidateLayout.split(prefill, decode)


def _in_groups(replica: Replica, groups: int, prefix: str) -> Replica:
    if replica.count % groups:
        raise UsageError(f"{prefix}data-parallel {groups} does not divide {prefix}devices {replica.count}")
    return replace(replica, data=groups)


def _role(role: RoleLayout) -> Json:
    replica = role.replica
    sizes = {"devices": replica.count, "nodes": replica.nodes, "data_parallel": replica.data}
    return {"accelerator": replica.device.name, **sizes, "replicas": role.replicas}


def _hardware(role: Json) -> str:
    replicas = f"{role['replicas']} x " * (role["replicas"] > 1)
    groups = f" in {role['data_parallel']} groups" * (role["data_parallel"] > 1)
    return f"{replicas}{role['devices']} {role['accelerator']}{groups}"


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
    formats = "weights in {weights} and KV in {kv}".format_map(result)
    print(f"{result['model']} on {_hardware(result)}, with {formats}")
    if result["prefill"]:
        print(f"Prefill on {_hardware(result['prefill'])}")
    print("{concurrency:,} at a time, each with {input:,} tokens in and {output:,} out\n".format_map(result))
    width = max(map(len, lines.values()))
    for name, text in lines.items():
        verb = "mostly" if name == "Memory" else "limited by"
        print(f"{name:<10}  {text:<{width}}  {verb} {result['limits'][name.lower()]}")
    print_notes(result["notes"])
