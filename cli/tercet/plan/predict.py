"""`tercet plan predict`: one replica under a fixed number of users, each with one request in flight."""

from dataclasses import dataclass, replace

from tercet.common.arguments import Arguments
from tercet.plan.options import PlanInputs
from tercet.plan.output import Json, as_json, figure, print_notes
from tercet.plan.replica import CHUNK_TOKENS, MAX_DEVICES, Replica, StepTime
from tercet_core.errors import NotEnoughMemoryError

_CAUSES = {
    "weights": "memory bandwidth, for weights",
    "compute": "compute",
    "kv": "memory bandwidth, for KV",
    "links": "the link between devices",
    "overhead": "fixed overheads",
}


@dataclass(frozen=True)
class Prediction:
    """One replica's predicted latency, throughput and memory, and what limits each."""

    batch: int
    max_batch: int
    ttft: float
    tpot: float
    tokens_per_second: float
    """Output tokens, over all users."""
    kv_bytes: float
    step: StepTime
    prompts: float
    """The part of `tpot` that goes to other users' prompts."""
    limits: dict[str, str]


def predict(replica: Replica, prompt: int, output: int, users: int) -> Prediction:
    """Assumes that a request holds half its output on average. Requests that do not fit in memory wait."""
    require_room(replica, prompt + output)
    context = prompt + output / 2
    most = int(replica.sequences(context))
    batch, constants = min(users, most), replica.constants
    step = replica.step(batch, context)
    delay = replica.prompt_delay(prompt, rows=batch)
    each_step = (batch - 1) / output
    prompts = each_step * delay
    if each_step > 1 or each_step * prompt > CHUNK_TOKENS:  # They share steps, and the rest wait.
        tokens = min(each_step * prompt, CHUNK_TOKENS)
        prompts = replica.prompt_delay(tokens, max(prompt - tokens, 0) / 2, batch)
    tpot = step.seconds + prompts
    chunks, reading = replica.prompt_step(prompt)
    served = chunks * step.seconds + delay
    backlog = users * replica.prompt_work(prompt) - (output - 1) * tpot - served
    ahead = max(constants.bunching * (batch - 1) * delay, backlog)
    queued = (users / batch - 1) * (served + (output - 1) * tpot)
    ttft = constants.request_seconds + served + max(ahead, queued)

    for_tpot = _by_cause(step) | {"other users' prompts": prompts}
    for_ttft = _by_cause(reading, chunks) | {"other users' prompts": ahead, "memory capacity": queued}
    for_ttft[_CAUSES["overhead"]] += constants.request_seconds
    kv_bytes = float(batch * replica.held_bytes.of(context))
    limits = {
        "ttft": _largest(for_ttft),
        "tpot": _largest(for_tpot),
        "throughput": "memory capacity" if users > most else _largest(for_tpot),
        "memory": "weights" if replica.weight_bytes > kv_bytes else "KV",
        "batch": "memory capacity" if users > most else "concurrency",
    }
    return Prediction(
        batch=batch,
        max_batch=most,
        ttft=float(ttft),
        tpot=float(tpot),
        tokens_per_second=float(users * output / (ttft + (output - 1) * tpot)),
        kv_bytes=kv_bytes,
        step=step,
        prompts=float(prompts),
        limits=limits,
    )


def require_room(replica: Replica, tokens: int) -> None:
    if replica.longest_sequence >= tokens:
        return
    advice = f"even {MAX_DEVICES:,} devices would not hold that"
    if needed := replica.devices_needed(tokens):
        counts = range(needed, replica.model.heads + 1)
        even = next((count for count in counts if replace(replica, count=count).splits_evenly), needed)
        advice = f"it needs {needed:,} devices" + (f", or {even} to split evenly" if even > needed else "")
    raise NotEnoughMemoryError(
        f"the model does not fit on {replica.count} {replica.device.name}: its weights take "
        f"{replica.weight_bytes / 1e9:,.1f} GB in {replica.weights} and the KV of one request "
        f"{replica.held_bytes.of(tokens) / 1e9:,.1f} GB, of {replica.usable_bytes / 1e9:,.1f} GB; "
        f"{advice}"
    )


def _by_cause(step: StepTime, times: float = 1) -> dict[str, float]:
    return {_CAUSES[name]: times * seconds for name, seconds in step._asdict().items()}


def _largest(parts: dict[str, float]) -> str:
    return max(parts, key=parts.__getitem__)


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
