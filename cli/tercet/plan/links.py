"""The time that a replica's devices take to exchange activations, within a node and between nodes."""

import math
from typing import NamedTuple

from tercet.plan.devices import DeviceSpecs
from tercet.plan.efficiency import Efficiency


class Exchange(NamedTuple):
    """The cost of one collective operation."""

    latency: float
    byte_seconds: float
    """For each byte that one device starts with."""


def all_reduce(device: DeviceSpecs, count: int, constants: Efficiency) -> Exchange:
    """A ring within each node sends every byte twice. Each device then does so with its part across nodes."""
    nodes = device.nodes(count)
    local = count / nodes
    seconds = 2 * (1 - 1 / local) / device.peer_link + 2 * (1 - 1 / nodes) / local / device.network_link
    return Exchange(_latency(count, nodes, constants), seconds / constants.link)


def all_to_all(device: DeviceSpecs, count: int, constants: Efficiency) -> Exchange:
    """Each device sends an equal part to every other, over both links at once."""
    nodes = device.nodes(count)
    seconds = max((1 / nodes - 1 / count) / device.peer_link, (1 - 1 / nodes) / device.network_link)
    return Exchange(_latency(count, nodes, constants) + constants.dispatch_seconds, seconds / constants.link)


def _latency(count: int, nodes: int, constants: Efficiency) -> float:
    return constants.reduce_seconds * math.log2(count) + constants.network_seconds * math.log2(nodes)
