"""Finds the fewest devices with which each arrangement of hardware meets the SLO.

Each role is first sized alone, for each class. Pairs of roles start from those sizes, and grow until they
meet the SLO together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap
from typing import Literal, NamedTuple

import numpy as np

from tercet.common.arguments import LatencySlo
from tercet.plan.layout import MAX_BATCH, CandidateLayout, KvStorage, RoleLayout
from tercet.plan.replica import Replica
from tercet.plan.simulate import Latencies, decode_alone, prefill_alone, simulate, unloaded
from tercet.plan.traffic import Traffic

SLO_SHARE = 0.9
"""The share of requests that must meet both parts of the SLO."""
_MANY_DEVICES = 32
"""Above this many dataflow devices, rounding up to a power of two would waste too many."""
_RoleWork = Literal["prefill", "decode", "both"]
_Classes = Sequence[Sequence[Replica]]
_SIZES_KEPT = 2
_MAX_GROWTH_STEPS = 12


class LayoutResult(NamedTuple):
    """A layout that meets the SLO, with its simulated latencies."""

    layout: CandidateLayout
    outcome: Latencies


def share_met(outcome: Latencies, slo: LatencySlo) -> float:
    return float(np.mean((outcome.ttft <= slo.ttft) & (outcome.tpot <= slo.tpot)))


def replica_sizes(replica: Replica, tokens: int, most: int) -> list[Replica]:
    """The replica sizes to try: mostly powers of two, from the least that holds `tokens` to over a node."""
    needed = replica.devices_needed(tokens) or most + 1
    highest = min(max(2 * (replica.device.per_node or 8), 4 * needed), most)
    counts = {2**power for power in range(highest.bit_length())}
    if replica.device.dataflow and needed > _MANY_DEVICES:
        counts |= {needed * eighths // 8 for eighths in (8, 9, 10, 12, 14)}
    sizes = (replace(replica, count=count) for count in sorted(counts) if needed <= count <= highest)
    grouped = (replace(it, data=data) for it in sizes for data in _group_counts(it))
    return [it for it in grouped if it.splits_evenly and it.longest_sequence >= tokens]


def _group_counts(replica: Replica) -> list[int]:
    """One group. With experts, also groups that fill a node, and the largest groups that copy no KV."""
    if replica.device.dataflow or not replica.model.experts.layers:
        return [1]
    in_node = math.gcd(replica.count, replica.device.per_node or replica.count)
    uncopied = math.gcd(in_node, *(layer.kv.heads for layer in replica.model.attention))
    return sorted({1, replica.count // in_node, replica.count // uncopied})


@dataclass(frozen=True)
class LayoutSearch:
    """A search for the cheapest layouts under one traffic and SLO."""

    traffic: Traffic
    slo: LatencySlo
    storage: KvStorage
    max_devices: int
    allowed: Callable[[CandidateLayout], bool] = lambda _: True
    """Whether the engine can run replicas of those sizes, alone or as a pair."""

    def run(self, classes: _Classes, begin: Callable[[str], None]) -> list[LayoutResult]:
        """`classes` has each class's sizes of replica. `begin` is called twice for each, as work goes on."""
        found, prefill_options, decode_options = [], [], []
        for sizes in classes:
            begin(f"sizing {sizes[0].device.name}")
            for role in self._smallest(sizes, "both")[:1]:
                found.append(LayoutResult(CandidateLayout(role), self._simulate_role(role, "both")))
            prefill_options.append(self._smallest(sizes, "prefill"))
            decode_options.append(self._smallest(sizes, "decode"))
        for sizes, decodes in zip(classes, decode_options, strict=True):
            begin(f"splits that decode on {sizes[0].device.name}")
            found += filter(None, (self._best_pair(prefills, decodes) for prefills in prefill_options))
        return _ranked(found)

    def with_single_devices(self, found: list[LayoutResult], classes: _Classes) -> list[LayoutResult]:
        """Adds costlier layouts of one device per replica, for an engine without tensor parallelism."""
        more = self.run([sizes[:1] for sizes in classes if sizes[0].count == 1], lambda _: None)
        return _ranked([*found, *(it for it in more if all(it.layout != old.layout for old in found))])

    def _simulate_role(self, role: RoleLayout, work: _RoleWork) -> Latencies:
        if work == "both":
            return simulate(CandidateLayout(role), self.traffic, self.storage)
        if work == "prefill":
            return prefill_alone(role, self.traffic, self.storage)
        return decode_alone(role, self.traffic)

    def _meets(self, outcome: Latencies) -> bool:
        return share_met(outcome, self.slo) >= SLO_SHARE

    def _smallest(self, sizes: Sequence[Replica], work: _RoleWork) -> list[RoleLayout]:
        """The few smallest layouts of one role. A group spans nodes only if no smaller size would do."""
        best: list[RoleLayout] = []
        for replica in sizes:
            if best and replica.device.spans_nodes(replica.tensor):
                continue
            idle = unloaded(replica, self.traffic, reads=work != "decode", decodes=work != "prefill")
            if not (self._meets(idle) and self.allowed(CandidateLayout(RoleLayout(replica, 1)))):
                continue
            most = (best[-1].devices if len(best) == _SIZES_KEPT else self.max_devices) // replica.count
            own = None
            for batch in [MAX_BATCH] if work == "prefill" else self._batches(replica):
                largest = RoleLayout(replica, own.replicas - 1 if own else most, batch)
                own = self._fewest_replicas(largest, work) or own
            best = sorted(filter(None, [*best, own]), key=lambda it: it.devices)[:_SIZES_KEPT]
        return best

    def _batches(self, replica: Replica) -> Iterator[int]:
        """The batch limits to try: the full one, and the largest that meets the TPOT at the mean context."""
        yield MAX_BATCH
        prompts, outputs = self.traffic.prompts, self.traffic.outputs
        context, rows = np.average(prompts + outputs / 2, weights=outputs), np.arange(1, MAX_BATCH + 1)
        quick = int(np.sum(replica.step(rows * replica.data, context).seconds <= self.slo.tpot))
        if 0 < quick < min(MAX_BATCH, replica.sequences(context) / replica.data):
            yield quick

    def _fewest_replicas(self, largest: RoleLayout, work: _RoleWork) -> RoleLayout | None:
        if not largest.replicas or not self._meets(self._simulate_role(largest, work)):
            return None
        failing, meeting = 0, largest.replicas
        while meeting - failing > 1:
            tried = min((failing + meeting) // 2, 3 * failing + 2)
            meets = self._meets(self._simulate_role(replace(largest, replicas=tried), work))
            failing, meeting = (failing, tried) if meets else (tried, meeting)
        return replace(largest, replicas=meeting)

    def _best_pair(self, prefills: list[RoleLayout], decodes: list[RoleLayout]) -> LayoutResult | None:
        best = None
        pairs = filter(self.allowed, starmap(CandidateLayout.split, product(prefills, decodes)))
        for layout in sorted(pairs, key=lambda it: it.rank):
            for _ in range(_MAX_GROWTH_STEPS):
                if layout.devices > self.max_devices or (best and layout.rank >= best.layout.rank):
                    break
                if self._meets(outcome := simulate(layout, self.traffic, self.storage)):
                    best = LayoutResult(layout, outcome)
                else:
                    layout = self._grown(layout, outcome)
        return best

    def _grown(self, layout: CandidateLayout, outcome: Latencies) -> CandidateLayout:
        """Grows the role that brings more requests within the SLO for each added device."""
        options = [
            replace(layout, **{name: replace(role, replicas=role.replicas + 1 + role.replicas // 25)})
            for name, role in layout.roles.items()
        ]

        def gain(option: CandidateLayout) -> float:
            met = share_met(simulate(option, self.traffic, self.storage), self.slo)
            return (min(met, SLO_SHARE) - share_met(outcome, self.slo)) / (option.devices - layout.devices)

        return max(options, key=gain)


def _ranked(found: list[LayoutResult]) -> list[LayoutResult]:
    return sorted(found, key=lambda it: (it.layout.rank, bool(it.layout.prefill)))
