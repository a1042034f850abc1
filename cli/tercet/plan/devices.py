"""Converts an AcceleratorClass's figures to bytes, operations and seconds. Missing ones are not guessed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tercet.common.arguments import UsageError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.quantity import to_bytes

EXAMPLE_PRICES = {"nvidia-h100": 3.0, "nvidia-h200": 4.0, "nvidia-b200": 6.0}
"""Dollars per hour. These are round example figures, not quotes."""


@dataclass(frozen=True)
class DeviceSpecs:
    """One device's memory, compute, links, power and price."""

    name: str
    memory: int
    bandwidth: float
    operations: Mapping[str, float]
    peer_link: float
    network_link: float
    host_link: float
    """Each link is infinite if it is not known."""
    per_node: int | None
    own_warm_memory: int
    """The bytes in a slower tier of memory on the device itself."""
    dataflow: bool
    from_vendor_figures: bool
    """Whether the device is unlike those that the efficiency constants were fitted on."""
    watts: float | None
    price: float | None
    price_is_example: bool

    def operations_in(self, number_format: str) -> float:
        """Operations per second. A format that the device lacks runs at its slowest rate."""
        return self.operations.get(number_format) or min(self.operations.values())

    def nodes(self, count: int) -> int:
        return math.ceil(count / (self.per_node or count))

    @property
    def has_lower_tiers(self) -> bool:
        """Warm and cold tiers can be modelled only if the speed of the link to them is known."""
        return self.host_link < math.inf

    def spans_nodes(self, count: int) -> bool:
        return self.nodes(count) > 1

    def caveats(self, count: int) -> Iterator[str]:
        if self.from_vendor_figures:
            yield f"{self.name} is modelled from vendor figures, and checked against no measurement"
        if count > 1 and self.peer_link == math.inf:
            yield f"{self.name} has no figure for the link between devices, so its speed is no limit"
        elif self.spans_nodes(count) and self.network_link == math.inf:
            yield f"{self.name} has no figure for the link between nodes, so its speed is no limit"


def device_of(accelerator: AcceleratorClass, price: float | None = None) -> DeviceSpecs:
    """Weights and hot KV are in the tier `hbm`, or else in the first with a size and a bandwidth."""
    name, capabilities = accelerator.metadata.name, accelerator.spec.capabilities
    scheduling, tiers = accelerator.spec.scheduling, capabilities.memory
    whole = [tier for tier in tiers if tier.size and tier.gigabytes_per_second]
    main = min(whole, key=lambda tier: tier.name != "hbm", default=None)
    operations = {key: value * 1e12 for key, value in capabilities.teraflops if value}
    if not (main and main.size and main.gigabytes_per_second and operations):
        lacking = "teraflops" if main else "a tier of memory with its size and gigabytesPerSecond"
        raise UsageError(f"the class {name} lacks {lacking}; give its capabilities in a file, with --classes")
    warm = next((tier for tier in tiers[tiers.index(main) + 1 :] if tier.size), None)
    price, dataflow = price or capabilities.dollars_per_hour, bool(capabilities.dataflow)
    return DeviceSpecs(
        name=name,
        memory=to_bytes(main.size),
        bandwidth=main.gigabytes_per_second * 1e9,
        operations=operations,
        peer_link=_bytes_per_second(capabilities.links.peer),
        network_link=_bytes_per_second(capabilities.links.network),
        host_link=_bytes_per_second((warm and warm.gigabytes_per_second) or capabilities.links.host),
        per_node=capabilities.devices_per_node,
        own_warm_memory=to_bytes(warm.size) if warm and warm.size else 0,
        dataflow=dataflow,
        from_vendor_figures=dataflow or scheduling.needs_vendor_image or scheduling.backend == "rdu",
        watts=capabilities.watts,
        price=price or EXAMPLE_PRICES.get(name),
        price_is_example=not price and name in EXAMPLE_PRICES,
    )


def _bytes_per_second(gigabytes: float | None) -> float:
    return gigabytes * 1e9 if gigabytes else math.inf
