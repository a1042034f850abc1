"""Where the pods of one replica may run, relative to each other."""

from tercet_core.resources.base import LabelKey, Section, ValidationRule

TOPOLOGY_NEEDS_NODES = ValidationRule(
    "topology places the pods of one replica, so it needs nodes above 1",
    "!has(self.topology) || self.nodes > 1",
    lambda role: role.topology is None or role.nodes > 1,
    "to place pods that are replicas by themselves, use podTemplate",
)


class TopologySpec(Section):
    """The node labels by which a replica's pods are placed. `tercet up` ignores them."""

    pack: LabelKey | None = None
    """All pods of a replica run on nodes with the same value of this label, such as one rack."""
    spread: LabelKey | None = None
    """No two pods of a replica run on nodes with the same value of this label, such as one host."""

    rules = (
        ValidationRule(
            "pack and spread need different labels",
            "!has(self.pack) || !has(self.spread) || self.pack != self.spread",
            lambda it: it.pack is None or it.pack != it.spread,
        ),
    )
