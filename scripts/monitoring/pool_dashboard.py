"""The dashboard of one pool: throughput and latency first, then each component."""

from monitoring.cache_panels import FLEX, ROUTING, TIERS, WEIGHTS
from monitoring.grafana import Dashboard, Panel, PanelRow
from monitoring.promql import POOL, TPOT, TTFT
from monitoring.tool_panels import AGENTS, TOOLS

DECODE = 'role="decode"'

_OUTPUT = POOL.rate("tercet_gateway_tokens_total", 'kind="output"')
_PROMPT = POOL.rate("tercet_gateway_tokens_total", 'kind="prompt"')
_PER_USER = f"{POOL.rate(f'{TPOT}_count')} / {POOL.rate(f'{TPOT}_sum')}"
_WITHIN_SLO = {name.upper(): f"1 - {POOL.missed(name)}" for name in ("ttft", "tpot")}


def _against_slo(histogram: str, objective: str) -> dict[str, str]:
    target = POOL.highest("tercet_gateway_slo_seconds", f'slo="{objective}"')
    return POOL.percentiles(histogram) | {"SLO": target}


def _replicas(role: str) -> Panel:
    pods = POOL.highest("tercet_operator_replicas", f'role="{role}"', by="state")
    queries = {"{{state}}": pods}
    description = "Replicas, as the operator counts them."
    if role != "gateway":
        queries["in routing"] = POOL.highest("tercet_gateway_workers", f'role="{role}"')
        description = "Replicas as the operator counts them, and workers that gateways send requests to."
    return Panel(f"{role.capitalize()} replicas", description, "short", queries)


def _busy(role: str) -> Panel:
    return Panel(
        f"{role.capitalize()} busy",
        "The share of time that each worker spends in steps of the model. Flex work fills it.",
        "percentunit",
        {"{{instance}}": POOL.rate("tercet_worker_step_seconds_sum", f'role="{role}"', by="instance")},
    )


def _decode_sequences() -> str:
    vllm = (
        f'label_replace({POOL.total(f"vllm:num_requests_{state}", DECODE)}, "state", "{state}", "", "")'
        for state in ("running", "waiting")
    )
    return " or ".join((POOL.total("tercet_worker_sequences", DECODE, by="state"), *vllm))


SUMMARY = [
    Panel("Output tokens/s", "Over all users, with flex work.", "short", {"tokens": _OUTPUT}, "stat"),
    Panel(
        "Tokens/s per user",
        "One over interactive requests' mean time per output token.",
        "short",
        {"tokens": _PER_USER},
        "stat",
    ),
    Panel(
        "Within the SLO", "The share of successful interactive requests.", "percentunit", _WITHIN_SLO, "stat"
    ),
    Panel(
        "Failed",
        "The share of requests that the pool failed.",
        "percentunit",
        {"failed": POOL.failed()},
        "stat",
    ),
]

THROUGHPUT = [
    Panel(
        "Throughput against tokens/s per user",
        "A point per moment. Larger batches move a pool up and to the left. Flex work adds only height.",
        "short",
        {"tokens/s per user": _PER_USER, "output tokens/s": _OUTPUT},
        "xychart",
    ),
    Panel(
        "Tokens/s",
        "A prompt's tokens are counted when its request ends.",
        "short",
        {"output": _OUTPUT, "prompt": _PROMPT, "output per user": _PER_USER},
    ),
    Panel(
        "Requests in progress",
        "Queued or being answered, flex ones too.",
        "short",
        {"{{model}}": POOL.total("tercet_gateway_active_requests", by="model")},
    ),
]

LATENCY = [
    Panel("Time to first token", "Percentiles are estimated from buckets.", "s", _against_slo(TTFT, "ttft")),
    Panel("Time per output token", "Percentiles of each request's mean.", "s", _against_slo(TPOT, "tpot")),
    Panel(
        "Requests within the SLO",
        "An exact count, of successful interactive requests.",
        "percentunit",
        _WITHIN_SLO,
    ),
    Panel(
        "Wait before work begins",
        "The part of the time to first token that more replicas would remove.",
        "s",
        POOL.percentiles("tercet_gateway_queue_seconds"),
    ),
    Panel(
        "Gaps between tokens",
        "Stalls that a request's mean hides.",
        "s",
        POOL.percentiles("tercet_gateway_token_gap_seconds"),
    ),
]

ROLES = [
    _replicas("prefill"),
    _busy("prefill"),
    Panel(
        "Queued prompt tokens",
        "Interactive prompts that wait at the gateways for a worker.",
        "short",
        {"{{model}}": POOL.total("tercet_gateway_queued_tokens", by="model")},
    ),
    _replicas("decode"),
    _busy("decode"),
    Panel(
        "Decode sequences",
        "Interactive ones. Those that wait lack KV pages, a place in the batch, or their model's weights.",
        "short",
        {"{{state}}": _decode_sequences()},
    ),
    _replicas("gateway"),
    Panel(
        "CPU",
        "Cores in use, over all of a role's processes.",
        "short",
        {"{{role}}": POOL.rate("process_cpu_seconds_total", by="role")},
    ),
    Panel(
        "Memory",
        "The resident memory of each role's largest process.",
        "bytes",
        {"{{role}}": POOL.highest("process_resident_memory_bytes", by="role")},
    ),
]

PROFILE = [
    Panel(
        "Batch limit",
        "Under `profile: speed`, the streams that keep the TPOT target, over all decode workers.",
        "short",
        {
            "limit": POOL.total("tercet_worker_batch_limit", DECODE),
            "running": POOL.total("tercet_worker_sequences", f'{DECODE}, state="running"'),
        },
    ),
    Panel(
        "Draft tokens/s",
        "Tokens drafted by n-gram lookup, under `profile: speed`. Each accepted one saves a step.",
        "short",
        {"{{kind}}": POOL.rate("tercet_worker_draft_tokens_total", DECODE, by="kind")},
    ),
]

HANDOFF = [
    Panel(
        "KV received",
        "From prefill, by decode.",
        "Bps",
        {"received": POOL.rate("tercet_handoff_bytes_total", DECODE)},
    ),
    Panel(
        "Handoff time",
        "Includes the prompt's computation, which the transfer overlaps.",
        "s",
        POOL.percentiles("tercet_handoff_seconds", DECODE),
    ),
    Panel(
        "Failed handoffs",
        "Decode read the rest of these prompts itself.",
        "ops",
        {"{{cause}}": POOL.rate("tercet_handoff_failures_total", DECODE, by="cause")},
    ),
    Panel(
        "vLLM handoffs and fallbacks",
        "In a fallback, named by its cause, decode read the prompt itself.",
        "ops",
        {
            "handoffs": POOL.rate("tercet_gateway_handoffs_total"),
            "{{cause}}": POOL.rate("tercet_gateway_fallbacks_total", by="cause"),
        },
    ),
]

_USED_PAGES = POOL.total("tercet_kv_pages", 'state="used"', by="role, instance")
_USED_SHARE = f"{_USED_PAGES} / {POOL.total('tercet_kv_pages', by='role, instance')}"
_VLLM_USED_SHARE = POOL.highest("vllm:kv_cache_usage_perc", by="role, instance")
KV = [
    Panel(
        "KV in use",
        "The share of each worker's hot pages that sequences hold, flex ones too. Cached ones are free.",
        "percentunit",
        {"{{role}} {{instance}}": f"{_USED_SHARE} or {_VLLM_USED_SHARE}"},
    ),
    Panel(
        "Where prompts' KV came from",
        "Shares of prompt tokens. Cached is from any tier or peer. Decode computed the rest.",
        "percentunit",
        {
            kind: POOL.rate("tercet_gateway_tokens_total", f'kind="{kind}"') + f" / {_PROMPT}"
            for kind in ("cached", "transferred")
        },
    ),
    Panel(
        "Preemptions",
        "Preempted sequences, including flex ones. Pages that no tier keeps are computed again.",
        "ops",
        {"{{role}}": POOL.preemptions()},
    ),
]

ERRORS = [
    Panel(
        "Errors sent to clients",
        "By code, clients' own mistakes included.",
        "reqps",
        {"{{code}}": POOL.rate("tercet_gateway_errors_total", by="code")},
    ),
    Panel(
        "Faults inside the pool",
        "Clients need not have noticed these.",
        "ops",
        {
            "migrations": POOL.rate("tercet_gateway_migrations_total"),
            "failed steps": POOL.rate("tercet_worker_step_errors_total"),
            "refusals by workers": POOL.rate("tercet_worker_refusals_total"),
            "failed reloads": POOL.rate("tercet_gateway_reload_failures_total"),
        },
    ),
]

DASHBOARD = Dashboard(
    uid="tercet-pool",
    title="Tercet pool",
    variables={
        "namespace": "tercet_gateway_slo_seconds",
        "pool": 'tercet_gateway_slo_seconds{namespace="$namespace"}',
    },
    rows=[
        PanelRow("Now", SUMMARY, columns=4),
        PanelRow("Throughput", THROUGHPUT),
        PanelRow("Latency of interactive requests", LATENCY),
        PanelRow("Load and replicas", ROLES),
        PanelRow("Profile", PROFILE, columns=2),
        PanelRow("Handoff", HANDOFF),
        PanelRow("KV cache", KV),
        PanelRow("Warm and cold tiers", TIERS),
        PanelRow("Routing", ROUTING),
        PanelRow("Flex work", FLEX),
        PanelRow("Weights", WEIGHTS, columns=2),
        PanelRow("Agent loops", AGENTS),
        PanelRow("Tools", [*TOOLS, _replicas("tools")]),
        PanelRow("Errors", ERRORS),
    ],
)
