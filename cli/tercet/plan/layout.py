"""Candidate layouts of a pool: its roles' replicas, its KV storage and its cost."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tercet.plan.replica import Replica

MAX_BATCH = 1024


class KvStorage(NamedTuple):
    """The KV link and lower tiers. Sizes are bytes per replica, and speeds bytes per second."""

    link: float
    """From one prefill replica to decode."""
    disk: float
    warm: int | None = None
    """None: only the slower memory that the device has itself."""
    cold: int = 0

    def tiers(self, replica: Replica) -> list[tuple[float, float]]:
        """For hot, warm and cold: the tokens that the tier holds, and the seconds to restore one token."""
        device, size = replica.device, replica.cached_token_bytes
        if not device.has_lower_tiers:
            return [(replica.kv_tokens, 0), (0, 0), (0, 0)]
        warm = replica.count * device.own_warm_memory if self.warm is None else self.warm
        to_device = size / (replica.count * device.host_link)
        from_disk = max(size / self.disk, to_device)
        return [(replica.kv_tokens, 0), (warm / size, to_device), (self.cold / size, from_disk)]


@dataclass(frozen=True)
class RoleLayout:
    """The replicas of one role."""

    replica: Replica
    replicas: int
    batch: int = MAX_BATCH
    """The batch limit of each attention group. Less than `MAX_BATCH` means the profile `speed`."""

    @property
    def devices(self) -> int:
        return self.replicas * self.replica.count

    @property
    def rows(self) -> int:
        """The batch limit of a replica."""
        return self.batch * self.replica.data

    def to_dict(self) -> dict[str, Any]:
        """The role in the JSON. A manifest has the same fields, but its `devices` are those of one node."""
        replica = self.replica
        fields = {"accelerator": replica.device.name, "devices": replica.count, "replicas": self.replicas}
        if replica.nodes > 1:
            fields["nodes"] = replica.nodes
        if replica.spreads_experts:
            fields["parallelism"] = {"tensor": replica.tensor, "data": replica.data, "expert": True}
        return fields

    def __str__(self) -> str:
        replica = self.replica
        groups = f" in {replica.data} groups" if replica.data > 1 else ""
        return f"{self.replicas} x {replica.count} {replica.device.name}{groups}"


@dataclass(frozen=True)
class CandidateLayout:
    """One way to lay out a pool. Without `prefill`, the decode replicas read their own prompts."""

    decode: RoleLayout
    prefill: RoleLayout | None = None

    @classmethod
    def split(cls, prefill: RoleLayout, decode: RoleLayout) -> Self:
        """Prefill gets the KV format of decode, since both must hold the same."""
        return cls(decode, replace(prefill, replica=replace(prefill.replica, kv=decode.replica.kv)))

    @property
    def roles(self) -> dict[str, RoleLayout]:
        return {"prefill": self.prefill, "decode": self.decode} if self.prefill else {"decode": self.decode}

    @property
    def kind(self) -> str:
        if not self.prefill:
            return "one pool"
        return "split" if self.prefill.replica.device == self.decode.replica.device else "split across kinds"

    @property
    def profile(self) -> str:
        return "speed" if self.decode.batch < MAX_BATCH else "throughput"

    @property
    def devices(self) -> int:
        return sum(role.devices for role in self.roles.values())

    @property
    def longest_request(self) -> int:
        return min(role.replica.longest_sequence for role in self.roles.values())

    @property
    def dollars_per_hour(self) -> float | None:
        return self._total("price")

    @property
    def watts(self) -> float | None:
        return self._total("watts")

    @property
    def from_vendor_figures(self) -> bool:
        return any(role.replica.device.from_vendor_figures for role in self.roles.values())

    @property
    def rank(self) -> tuple[float, int, float]:
        """The sort key: price, then devices, then power. Unknown values sort last."""
        return self.dollars_per_hour or math.inf, self.devices, self.watts or math.inf

    def _total(self, figure: str) -> float | None:
        each = [(role.devices, getattr(role.replica.device, figure)) for role in self.roles.values()]
        return sum(devices * value for devices, value in each) if all(value for _, value in each) else None

    def __str__(self) -> str:
        return f"{self.prefill} > {self.decode}" if self.prefill else str(self.decode)
