"""A device's published figures and their sources. An unknown figure is left out, never guessed."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from tercet_core.resources.base import UNIQUE_NAMES, Section, StringFormat
from tercet_core.resources.quantity import Size

Figure = Annotated[float, Field(ge=0.001, le=10**9)]
Count = Annotated[int, Field(ge=1, le=10**6)]
Line = Annotated[str, StringFormat(r"[^\x00-\x1f]+", 512, "write it on one line")]
FigureName = Annotated[
    str, StringFormat("[a-z][-A-Za-z0-9.]*", 128, "write it like watts or memory.hbm.size")
]


class MemoryTier(Section):
    """One kind of memory on a device."""

    name: Annotated[str, StringFormat("[a-z][-a-z0-9]*", 63, "write it like hbm")]
    """Such as `sram`, `hbm` or `ddr`."""
    size: Size | None = None
    """Bytes per device."""
    gigabytes_per_second: Figure | None = None
    """Peak bandwidth per device."""


class Teraflops(Section):
    """A device's dense peak compute for each number format."""

    bf16: Figure | None = None
    """With 16-bit floats."""
    fp8: Figure | None = None
    """With 8-bit floats."""
    int8: Figure | None = None
    """With 8-bit integers."""
    fp4: Figure | None = None
    """With 4-bit floats."""


class LinkBandwidths(Section):
    """A device's links, in gigabytes per second in one direction."""

    peer: Figure | None = None
    """To the node's other devices."""
    host: Figure | None = None
    """To the host's memory."""
    network: Figure | None = None
    """To other nodes."""


class FigureSource(Section):
    """A publication that some of a device's figures come from."""

    reference: Line
    """Where the figures are published."""
    basis: Literal["maker", "secondary", "derived"] = "maker"
    """Whether the figures are the maker's, a third party's, or derived from published ones."""
    figures: Annotated[list[FigureName], Field(min_length=1, max_length=64)]
    """The fields that it gives, such as `watts`, `teraflops` or `memory.hbm.size`."""
    note: Line | None = None
    """The derivation, or a caveat."""


class DeviceCapabilities(Section):
    """What one device can do. The planner reads it."""

    product: Line | None = None
    """The device that the figures are for."""
    memory: Annotated[list[MemoryTier], Field(max_length=8), *UNIQUE_NAMES] = Field(default_factory=list)
    """The device's tiers of memory, fastest first."""
    teraflops: Teraflops = Teraflops()
    """Dense peak compute for each number format."""
    links: LinkBandwidths = LinkBandwidths()
    """Gigabytes per second per device, in one direction."""
    devices_per_node: Count | None = None
    """How many devices `links.peer` connects."""
    dataflow: bool | None = None
    """Whether a step runs as one fused program, with no kernels to launch."""
    watts: Figure | None = None
    """The rated power of one device."""
    dollars_per_hour: Figure | None = None
    """What one device costs you."""
    sources: Annotated[list[FigureSource], Field(max_length=32)] = Field(default_factory=list)
    """Where the figures come from."""

    def figures(self) -> Iterator[tuple[str, float | str]]:
        """Each known figure, under the name that `sources` has for it."""
        fields = self.model_dump(by_alias=True, exclude_none=True, exclude={"product", "sources"})
        groups = {f"memory.{tier.pop('name')}": tier for tier in fields.pop("memory")} | fields
        for group, value in groups.items():
            if isinstance(value, dict):
                yield from ((f"{group}.{name}", figure) for name, figure in value.items())
            else:
                yield group, value

    def source_of(self, figure: str) -> FigureSource | None:
        """The source that names the figure, or else the closest section above it."""
        named = {name: source for source in self.sources for name in source.figures}
        while figure and figure not in named:
            figure = figure.rpartition(".")[0]
        return named.get(figure)
