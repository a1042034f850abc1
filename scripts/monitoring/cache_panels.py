"""The pool dashboard's rows for KV tiers, routing, flex work and weights."""

from monitoring.grafana import Panel
from monitoring.promql import POOL

_TOKENS = "tercet_gateway_tokens_total"
_HIT_RATE = (
    POOL.rate(_TOKENS, 'kind="cached"', by="model") + " / " + POOL.rate(_TOKENS, 'kind="prompt"', by="model")
)


def _by_role(counter: str, label: str) -> dict[str, str]:
    return {f"{{{{role}}}} {{{{{label}}}}}": POOL.rate(counter, by=f"role, {label}")}


TIERS = [
    Panel(
        "Tier bytes",
        "Each role's fullest worker. Workers that share a cold folder each report all of it.",
        "bytes",
        {
            "{{role}} {{tier}} {{state}}": POOL.highest("tercet_kv_tier_bytes", by="role, tier, state")
            + " > 0"
        },
    ),
    Panel(
        "Pages moved",
        "Pages offloaded to a lower tier, and pages restored from one.",
        "ops",
        {
            "to {{tier}}": POOL.rate("tercet_kv_written_pages_total", by="tier"),
            "from {{tier}}": POOL.rate("tercet_kv_read_pages_total", 'tier!="peer"', by="tier"),
        },
    ),
    Panel(
        "Restore time",
        "The time to restore one sequence's pages to the hot tier.",
        "s",
        POOL.percentiles("tercet_kv_restore_seconds"),
    ),
    Panel(
        "Misses",
        "Stored pages that could not be used, and were computed again.",
        "ops",
        _by_role("tercet_kv_misses_total", "cause"),
    ),
    Panel(
        "Dropped pages",
        "`full` counts evictions from the lowest tier. `disk` counts disk faults.",
        "ops",
        _by_role("tercet_kv_dropped_pages_total", "cause"),
    ),
]

ROUTING = [
    Panel(
        "Hit rate", "The share of prompt tokens that were cached.", "percentunit", {"{{model}}": _HIT_RATE}
    ),
    Panel(
        "Routes",
        "Requests by the role that reads the prompt, and by where the gateway expected it to be cached.",
        "ops",
        {"{{reader}}, cache {{cache}}": POOL.rate("tercet_gateway_routes_total", by="reader, cache")},
    ),
    Panel(
        "Fetches from peers",
        "By outcome, and the pages that they brought.",
        "ops",
        {
            "{{outcome}}": POOL.rate("tercet_kv_fetches_total", by="outcome"),
            "pages": POOL.rate("tercet_kv_read_pages_total", 'tier="peer"'),
        },
    ),
]

FLEX = [
    Panel(
        "Flex backlog",
        "Waiting sequences are on a worker, and are new or preempted.",
        "short",
        {
            "queued at gateways": POOL.total("tercet_gateway_queued_flex_requests"),
            "{{state}}": POOL.total("tercet_worker_flex_sequences", 'role="decode"', by="state"),
        },
    ),
    Panel(
        "Flex tokens/s",
        "Computed for flex work, prompts too.",
        "short",
        {"{{role}}": POOL.rate("tercet_worker_flex_tokens_total", by="role")},
    ),
    Panel(
        "Overflow tokens/s",
        "Flex tokens whose context exceeds the hot tier. Each step reads their KV from lower tiers.",
        "short",
        {"{{model}}": POOL.rate("tercet_worker_flex_tokens_total", 'kv="overflow"', by="model")},
    ),
]

WEIGHTS = [
    Panel(
        "Weights in memory",
        "Each role's fullest worker, against `weightMemory`.",
        "bytes",
        {"{{role}} {{state}}": POOL.highest("tercet_weights_bytes", by="role, state")},
    ),
    Panel(
        "Resident models",
        "Workers that have the model's weights in memory.",
        "short",
        {"{{role}} {{model}}": POOL.total("tercet_weights_resident", by="role, model")},
    ),
    Panel(
        "Model switches",
        "Loads of weights from disk, and faults of the packed files.",
        "ops",
        {
            "loads of {{model}}": POOL.rate("tercet_weights_loads_total", by="model"),
            "fault: {{cause}}": POOL.rate("tercet_weights_faults_total", by="cause"),
        },
    ),
    Panel(
        "Time spent switching",
        "Seconds a second, over all workers, that weights were loading and that models with work waited.",
        "short",
        {name: POOL.rate(f"tercet_weights_{name}_seconds_sum") for name in ("load", "wait")},
    ),
]
