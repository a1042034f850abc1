"""Estimates how many unattended agents a number of devices can hold, and how fast those agents work."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tercet.plan.layout import MAX_BATCH, KvStorage, RoleLayout
from tercet.plan.replica import PlannedReplica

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
    sizes: Sequence[PlannedReplica],
    devices: int,
    agent: AgentProfile,
    storage: Callable[[PlannedReplica], KvStorage],
) -> Iterator[AgentCapacity]:
    """One result for each set of tiers that adds agents, using the replica size with most throughput."""
    roles = [RoleLayout(it, devices // it.count) for it in sizes if it.count <= devices]
    if not roles:
        return
    within = [it for it in roles if not it.replica.device.spans_nodes(it.replica.count)] or roles
    for depth in range(1, len(TIERS) + 1):
        found = max(
            (_capacity(it, depth, agent, storage) for it in within), key=lambda it: it.tokens_per_second
        )
        if depth == 1 or found.agents > _capacity(found.role, depth - 1, agent, storage).agents:
            yield found


def _capacity(
    role: RoleLayout, depth: int, agent: AgentProfile, storage: Callable[[PlannedReplica], KvStorage]
) -> AgentCapacity:
    """Fills the first `depth` tiers with agents. KV from a lower tier is restored while others decode."""
    replica, tiers = role.replica, storage(role.replica).tiers(role.replica)[:depth]
    held = [int(tokens // agent.context) for tokens, _ in tiers]
    agents, most = sum(held), min(held[0], MAX_BATCH)
    restoring = sum(count * seconds for count, (_, seconds) in zip(held, tiers, strict=True))
    restoring *= agent.context / agents

    # For each batch size: the turns per second, and so how many agents are decoding or waiting for tools.
    rows = np.append(np.geomspace(0.001, 1, 60), np.linspace(1, most, 4 * most))
    batch = np.maximum(rows, 1)
    delay = replica.prompt_delay(agent.prompt, agent.context - agent.prompt - agent.output)
    working = agent.output * replica.step(batch, batch * agent.context).seconds + batch * delay
    rates = rows / working
    unrestricted = float(np.interp(agents, rows + rates * (agent.tool_seconds + restoring), rates))
    rate = min(unrestricted, 1 / restoring) if restoring else unrestricted
    limit = (
        "restoring KV"
        if rate < unrestricted
        else "a full batch"
        if rate >= rates[-1]
        else "too few agents fit"
    )
    return AgentCapacity(
        role=role,
        tiers=TIERS[depth - 1],
        agents=agents * role.replicas,
        tpot=float(np.interp(rate, rates, working)) / agent.output,
        turn_seconds=agents / rate,
        tokens_per_second=rate * agent.output * role.replicas,
        limit=limit,
    )
