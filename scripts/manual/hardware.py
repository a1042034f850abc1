"""The built-in AcceleratorClasses: how each is scheduled, and its figures with their sources."""

import re
from collections.abc import Iterator

from manual.markdown import code, table
from tercet_core.resources.accelerator import builtin_accelerators


def tables() -> dict[str, str]:
    return {
        "classes": table(("Class", "Resource", "Node label", "Back end", "Image for vLLM"), _classes()),
        "figures": table(("Class", "Figures", "Basis", "Source"), _figures()),
    }


def _classes() -> Iterator[list[str]]:
    for name, accelerator in sorted(builtin_accelerators().items()):
        it = accelerator.spec.scheduling
        labels = ",".join(f"{key}={value}" for key, value in it.node_selector.items())
        yield [code(cell) for cell in (name, it.resource_name, labels, it.backend, it.images.vllm)]


def _figures() -> Iterator[list[str]]:
    for name, accelerator in sorted(builtin_accelerators().items()):
        can = accelerator.spec.capabilities
        heading = f"`{name}` ({can.product})"
        for source in can.sources:
            given = [_describe(*figure) for figure in can.figures() if can.source_of(figure[0]) is source]
            cited = ". ".join(filter(None, (source.reference, source.note)))
            yield [heading, "; ".join(given), source.basis, cited]
            heading = ""


def _describe(figure: str, value: float | str) -> str:
    amount = re.sub("([kMGT]i?)$", r" \1B", value) if isinstance(value, str) else f"{value:,g}"
    match figure.split("."):
        case ["memory", tier, "size"]:
            return f"{tier.upper()} {amount}"
        case ["memory", tier, _]:
            return f"{tier.upper()} {amount} GB/s"
        case ["teraflops", number_format]:
            return f"{number_format.upper()} {amount} TFLOPS"
        case ["links", link]:
            return f"{link} link {amount} GB/s"
        case ["dataflow"]:
            return "dataflow"
    units = {"cores": "cores", "devicesPerNode": "to a node", "watts": "W", "dollarsPerHour": "$/h"}
    return f"{amount} {units[figure]}"
