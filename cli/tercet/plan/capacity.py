"""`tercet plan capacity`: how many unattended agents some devices hold, and how fast those agents work."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tercet.common.arguments import Arguments, UsageError, parse_seconds
from tercet.plan import options
from tercet.plan.devices import DeviceSpecs
from tercet.plan.layout import CandidateLayout, KvStorage, RoleLayout
from tercet.plan.options import EXAMPLE_DISK, PlanInputs, price_notes
from tercet.plan.output import VENDOR_MARK, Json, as_json, dollars_per_million, print_notes, print_table
from tercet.plan.replica import MAX_DEVICES, Replica
from tercet.plan.search import replica_sizes
from tercet_core.errors import NotEnoughMemoryError

_EXAMPLE_WARM, _EXAMPLE_COLD = "128Gi", "1Ti"
_COLUMNS = {
    "replicas x devices": "layout",
    "KV in": "tiers",
    "agents": "agents",
    "tokens/s\nwriting": "tokens_per_second_while_writing",
    "tokens/s\noverall": "tokens_per_second_per_agent",
    "a turn,\ns": "turn_seconds",
    "$/h": "dollars_per_hour",
    "$/h an\nagent": "dollars_per_agent_hour",
    "$/M\ntokens": "dollars_per_million_tokens",
    "throughput is\nlimited by": "limit",
    "": "remark",
}
TIERS = ("hot", "hot+warm", "hot+warm+cold")


class AgentProfile(NamedTuple):
    """An agent's work. In each turn it reads `prompt` new tokens, writes `output` and waits for a tool."""

    context: int
    prompt: int
    output: int
    tool_seconds: float


@dataclass(frozen=True)
class AgentCapacity:
    """The agents that one layout holds with one set of KV tiers, and their speed."""

    role: RoleLayout
    tiers: str
    agents: int
    tpot: float
    turn_seconds: float
    """Includes the tool's time and the wait for a place in the batch."""
    tokens_per_second: float
    limit: str


def capacities(
    sizes: Sequence[Replica], devices: int, agent: AgentProfile, storage: Callable[[Replica], KvStorage]
) -> Iterator[AgentCapacity]:
    """One result for each set of tiers that adds agents, using the replica size with most throughput."""
    roles = [RoleLayout(it, devices // it.count) for it in sizes if it.count <= devices]
    if not roles:
        return
    within = [it for it in roles if not it.replica.device.spans_nodes(it.replica.tensor)] or roles
    for depth in range(1, len(TIERS) + 1):
        candidates = (_capacity(role, depth, agent, storage) for role in within)
        found = max(candidates, key=lambda it: it.tokens_per_second)
        if depth == 1 or found.agents > _capacity(found.role, depth - 1, agent, storage).agents:
            yield found


def _capacity(
    role: RoleLayout, depth: int, agent: AgentProfile, storage: Callable[[Replica], KvStorage]
) -> AgentCapacity:
    """Fills the first `depth` tiers with agents. KV from a lower tier is restored while others decode."""
    replica, tiers = role.replica, storage(role.replica).tiers(role.replica)[:depth]
    held = [int(replica.sequences(agent.context)), *(int(tokens // agent.context) for tokens, _ in tiers[1:])]
    agents, most = sum(held), min(held[0], role.rows)
    restoring = sum(count * seconds for count, (_, seconds) in zip(held, tiers, strict=True))
    restoring *= agent.context / agents

    # For each batch size: the turns per second, and so how many agents are decoding or waiting for tools.
    rows = np.append(np.geomspace(0.001, 1, 60), np.linspace(1, most, 4 * most))
    batch = np.maximum(rows, 1)
    delay = replica.prompt_delay(agent.prompt, agent.context - agent.prompt - agent.output)
    working = (
        agent.output * replica.step(batch, agent.context).seconds
        + np.maximum(batch / replica.data, 1) * delay
    )
    rates = rows / working
    wanted = float(np.interp(agents, rows + rates * (agent.tool_seconds + restoring), rates))
    rate = min(wanted, 1 / restoring) if restoring else wanted
    limit = "restoring KV" if rate < wanted else "a full batch" if rate >= rates[-1] else "too few agents fit"
    return AgentCapacity(
        role=role,
        tiers=TIERS[depth - 1],
        agents=agents * role.replicas,
        tpot=float(np.interp(rate, rates, working)) / agent.output,
        turn_seconds=agents / rate,
        tokens_per_second=rate * agent.output * role.replicas,
        limit=limit,
    )


def run_capacity(arguments: Arguments) -> None:
    inputs, agent, storage = PlanInputs.of(arguments), _agent(arguments), _storage(arguments)
    inputs.require_context(agent.context)
    if arguments["budget"] is None and not arguments["devices"]:
        raise UsageError("give --budget in dollars an hour, or --devices")
    budget = None if arguments["budget"] is None else options.number("--budget", arguments["budget"])
    devices = inputs.devices(arguments["accelerator"], arguments["price"])
    found: list[AgentCapacity] = []
    lacks = []
    for device in devices:
        sizes = replica_sizes(replica := inputs.replica(device), agent.context, MAX_DEVICES)
        count = arguments["devices"] or max(device.per_node or 8, sizes[0].count if sizes else 0)
        if budget and device.price:
            count = min(int(budget / device.price), MAX_DEVICES)
        found += (own := list(capacities(sizes, count, agent, storage)))
        if not own:
            needed = sizes[0].count if sizes else replica.devices_needed(agent.context)
            lacks.append(f"{device.name} needs {needed or 'too many'} devices for one agent, and has {count}")
    if not found:
        raise NotEnoughMemoryError("\n".join(lacks))
    found.sort(key=_order)
    notes = [*lacks, *price_notes(devices), *_input_notes(arguments, devices)]
    notes += inputs.notes([it.role.replica for it in found])
    rows = list(map(_row, found))
    if arguments["json"]:
        result = {"model": inputs.model.name, "agent": agent._asdict(), "capacities": rows, "notes": notes}
        print(as_json(result))
        return
    print(f"{inputs.model.name} in {inputs.weights}, for agents with {agent.context:,} tokens of context")
    print(
        f"In a turn, one reads {agent.prompt:,}, writes {agent.output:,} and waits {agent.tool_seconds:g} s"
    )
    print_table(_COLUMNS, rows)
    print_notes(notes)


def _order(capacity: AgentCapacity) -> tuple[tuple[float, ...], str]:
    """The sort key: classes with a price come first by name, and the others by devices and power."""
    device = capacity.role.replica.device
    return () if device.price else CandidateLayout(capacity.role).rank, device.name


def _agent(arguments: Arguments) -> AgentProfile:
    pause = parse_seconds("--tool-time", arguments["tool_time"], may_be_zero=True)
    agent = AgentProfile(arguments["context"], arguments["input"], arguments["output"], pause)
    if agent.prompt + agent.output > agent.context:
        raise UsageError("--context must be at least --input and --output together")
    return agent


def _storage(arguments: Arguments) -> Callable[[Replica], KvStorage]:
    warm = options.size("--warm", arguments["warm"] or _EXAMPLE_WARM)
    cold = options.size("--cold", arguments["cold"] or _EXAMPLE_COLD)
    disk = options.speed("--disk", arguments["disk"] or EXAMPLE_DISK)

    def of(replica: Replica) -> KvStorage:
        uses_own = replica.device.own_warm_memory and not arguments["warm"]
        return KvStorage(0, disk, None if uses_own else warm * replica.count, cold * replica.count)

    return of


def _input_notes(arguments: Arguments, devices: list[DeviceSpecs]) -> list[str]:
    examples = {"warm": _EXAMPLE_WARM, "cold": _EXAMPLE_COLD, "disk": EXAMPLE_DISK}
    assumed = " ".join(f"--{name} {value}" for name, value in examples.items() if not arguments[name])
    notes = [f"example values: {assumed}"] if assumed else []
    notes += options.tier_notes(devices)
    return [*notes, "prices are for the devices alone, and a cold tier needs Tercet's own engine"]


def _row(capacity: AgentCapacity) -> Json:
    dollars, device = CandidateLayout(capacity.role).dollars_per_hour, capacity.role.replica.device
    return {
        "layout": str(capacity.role),
        "accelerator": device.name,
        "devices": capacity.role.devices,
        "tiers": capacity.tiers,
        "agents": capacity.agents,
        "tokens_per_second_while_writing": 1 / capacity.tpot,
        "tokens_per_second_per_agent": capacity.tokens_per_second / capacity.agents,
        "tokens_per_second": capacity.tokens_per_second,
        "turn_seconds": capacity.turn_seconds,
        "dollars_per_hour": dollars,
        "dollars_per_agent_hour": dollars and dollars / capacity.agents,
        "dollars_per_million_tokens": dollars_per_million(dollars, capacity.tokens_per_second),
        "limit": capacity.limit,
        "modelled_from_vendor_figures": device.from_vendor_figures,
        "remark": VENDOR_MARK if device.from_vendor_figures else "",
    }
