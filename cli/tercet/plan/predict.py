"""Predicts a layout's latency, throughput and memory under a fixed number of users, and what limits each."""

import math
from dataclasses import dataclass, replace

from tercet.plan.layout import CandidateLayout
from tercet.plan.replica import MAX_DEVICES, Replica, StepTime
from tercet.plan.steady import Load, steady_state
from tercet_core.errors import NotEnoughMemoryError

_CAUSES = {
    "weights": "memory bandwidth, for weights",
    "compute": "compute",
    "kv": "memory bandwidth, for KV",
    "links": "the link between devices",
    "overhead": "fixed overheads",
}
_MEMORY, _PROMPTS, _HANDOFF = "memory capacity", "other users' prompts", "the link from prefill to decode"


@dataclass(frozen=True)
class Prediction:
    """A pool's latency and throughput, the batch and memory of one decode replica, and what limits each."""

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


def predict(layout: CandidateLayout, load: Load, link: float = math.inf) -> Prediction:
    """`link` is the bytes per second from one prefill replica to decode."""
    replica, reader = layout.decode.replica, (layout.prefill or layout.decode).replica
    require_room(replica, load.prompt + load.output)
    require_room(reader, load.prompt, " for prefill")
    state = steady_state(layout, load, link)
    batch, most = math.ceil(state.batch), int(replica.sequences(load.context))

    chunks, reading = reader.prompt_step(load.prompt)
    for_tpot = _by_cause(state.step) | {_PROMPTS: state.prompts}
    waits = {_PROMPTS: state.behind_prompts, _MEMORY: state.for_memory, _HANDOFF: state.sending}
    for_ttft = _by_cause(reading, chunks) | waits
    for_ttft[_CAUSES["overhead"]] += reader.constants.request_seconds
    kv_bytes = float(batch * replica.held_bytes.of(load.context))
    limit = _MEMORY if state.for_memory > 0 else ""
    if not limit and state.starved:
        limit = _HANDOFF if state.sending > reader.prompt_share(load.prompt) else "prefill"
    return Prediction(
        batch=batch,
        max_batch=most,
        ttft=float(state.ttft),
        tpot=float(state.tpot),
        tokens_per_second=float(load.users * load.output / (state.ttft + (load.output - 1) * state.tpot)),
        kv_bytes=kv_bytes,
        step=state.step,
        prompts=float(state.prompts),
        limits={
            "ttft": _largest(for_ttft),
            "tpot": _largest(for_tpot),
            "throughput": limit or _largest(for_tpot),
            "memory": "weights" if replica.weight_bytes > kv_bytes else "KV",
            "batch": limit or "concurrency",
        },
    )


def require_room(replica: Replica, tokens: int, purpose: str = "") -> None:
    if replica.longest_sequence >= tokens:
        return
    advice = f"even {MAX_DEVICES:,} devices would not hold that"
    if needed := replica.devices_needed(tokens):
        counts = range(needed, replica.data * replica.model.heads + 1, replica.data)
        even = next((count for count in counts if replace(replica, count=count).splits_evenly), needed)
        advice = f"it needs {needed:,} devices" + (f", or {even} to split evenly" if even > needed else "")
    groups = f" in each of {replica.data} groups" if replica.data > 1 else ""
    raise NotEnoughMemoryError(
        f"the model does not fit on {replica.count} {replica.device.name}{purpose}: its weights take "
        f"{replica.weight_bytes / 1e9:,.1f} GB in {replica.weights} and the KV of one request "
        f"{replica.held_bytes.of(tokens) / 1e9:,.1f} GB{groups}, of {replica.usable_bytes / 1e9:,.1f} GB; "
        f"{advice}"
    )


def _by_cause(step: StepTime, times: float = 1) -> dict[str, float]:
    return {_CAUSES[name]: times * seconds for name, seconds in step._asdict().items()}


def _largest(parts: dict[str, float]) -> str:
    return max(parts, key=parts.__getitem__)
