"""`make bench`: measures Tercet beside its peers, on the same cores and the same weights.

A row is a function in `ROWS` that takes a `BenchRun` (run.py) and yields `Measurement`s (measurement.py). It
starts the servers that it needs (servers.py) and times them in turns (rounds.py). Asking for a peer that was
not supplied raises `MissingPeerError` and ends the row, so a row yields Tercet's own figures first. Each
measurement is saved as it is yielded (results.py). docs/reference/performance.md describes the method.
"""

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}

ROWS = {
    "decode": "serving:decode",
    "step": "step:measure",
    "depth": "serving:depth",
    "streams": "serving:streams",
    "prefill": "serving:prefill",
    "int8": "serving:int8",
    "experts": "experts:measure",
    "accuracy": "accuracy:measure",
    "interference": "interference:measure",
    "goodput": "goodput:measure",
    "handoff": "handoff:measure",
    "gateway": "gateway:measure",
    "footprint": "footprint:measure",
    "profiles": "profiles:measure",
    "restore": "tiers:restore",
    "overflow": "tiers:overflow",
    "flex": "flex:measure",
    "routing": "routing:measure",
    "routing-vllm": "routing_vllm:measure",
    "models": "models:measure",
    "grammar": "grammar:measure",
    "sandbox": "sandbox:measure",
    "agents": "agents:measure",
    "failover": "failover:measure",
    "overload": "overload:measure",
    "crowd": "gateway:crowd",
    "tls": "tls:measure",
    "limits": "limits:measure",
}
"""Name: module and function, in the table's order. A module is imported only when its row runs."""

ONCE = frozenset(
    {"gateway", "restore", "overflow", "flex", "routing", "models", "grammar", "sandbox", "agents"}
    | {"failover", "overload", "crowd", "tls", "limits", "routing-vllm"}
)
"""Rows that run with the first model only."""

OWN_MODELS = {"experts": "ibm-granite/granite-3.1-1b-a400m-instruct"}
"""Rows that run once, with a model of their own."""
