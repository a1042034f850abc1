"""Checks and parses the arguments that the planner's commands share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter, ValidationError

from tercet.common.arguments import Arguments, UsageError, parse_number
from tercet.common.manifests import load_classes
from tercet.plan.devices import DeviceSpecs, device_of
from tercet.plan.efficiency import ENGINES, find_engine
from tercet.plan.formats import FORMATS
from tercet.plan.models import PlannedModel, load_model
from tercet.plan.replica import Replica
from tercet_core.resources.accelerator import AcceleratorClass, builtin_accelerators
from tercet_core.resources.quantity import Size, to_bytes

EXAMPLE_LINK, EXAMPLE_DISK = "400Gbit/s", "5GB/s"
LINK_NOTE = f"the link from prefill to decode is an example, {EXAMPLE_LINK}; give yours with --link"
_SPEED = re.compile(r"([0-9]*\.?[0-9]+) ?([MGT])(B/s|bit/s|b/s|bit|bps)")
_PREFIXES = {"M": 1e6, "G": 1e9, "T": 1e12}


@dataclass(frozen=True)
class PlanInputs:
    """The model, the accelerator classes, and the formats and engine to plan for."""

    model: PlannedModel
    classes: Mapping[str, AcceleratorClass]
    weights: str
    kv: str
    engine: str

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        classes = load_classes(file) if (file := arguments["classes"]) else builtin_accelerators()
        model = load_model(arguments["model"])
        weights = model.stored_as if arguments["weights"] == "auto" else arguments["weights"]
        if weights not in FORMATS:
            raise UsageError(f"{model.name} is quantised with {weights}; say with --weights what to plan for")
        return cls(model, classes, weights, arguments["kv"], arguments["engine"])

    def replica(self, device: DeviceSpecs, count: int = 1) -> Replica:
        return Replica.of(self.model.config, device, count, self.weights, self.kv, self.engine)

    def device(self, name: str, price: float | None = None, flag: str = "--accelerator") -> DeviceSpecs:
        return device_of(self._class(flag, name), price)

    def devices(self, names: Sequence[str] | None, prices: Sequence[str] | None) -> list[DeviceSpecs]:
        dollars = {}
        for given in prices or ():
            name, equals, amount = given.partition("=")
            if not equals:
                raise UsageError(f"--price: write {given!r} like nvidia-h100=2.5")
            dollars[self._class("--price", name).metadata.name] = number("--price", amount)
        if names:
            chosen = dict.fromkeys(name.strip() for given in names for name in given.split(","))
            return [self.device(name, dollars.get(name)) for name in chosen]
        found = []
        for name in self.classes:
            with suppress(UsageError):
                found.append(self.device(name, dollars.get(name)))
        return found

    def require_context(self, tokens: int) -> None:
        if tokens > (context := self.model.context):
            raise UsageError(f"{tokens:,} tokens are more than the context of {self.model.name}, {context:,}")

    def notes(self, replicas: Sequence[Replica]) -> list[str]:
        return list(dict.fromkeys(self._notes(replicas)))

    def _notes(self, replicas: Sequence[Replica]) -> Iterator[str]:
        if self.engine and find_engine(self.engine) not in ENGINES.values():
            yield f"the engine {self.engine!r} has no constants of its own, so the default ones are used"
        if any(layer.picked for layer in self.model.config.attention):
            yield f"{self.model.name} has sparse attention, and GLM-5 ran a quarter slower than predicted"
        for it in replicas:
            yield from it.device.caveats(it.count)
            if not it.splits_evenly:
                yield f"engines cannot split {it.model.heads} heads among {it.tensor} devices"

    def _class(self, flag: str, name: str) -> AcceleratorClass:
        if name not in self.classes:
            known = ", ".join(sorted(self.classes))
            raise UsageError(f"{flag}: there is no class {name!r}; use {known}, or define it with --classes")
        return self.classes[name]


def price_notes(devices: Sequence[DeviceSpecs]) -> Iterator[str]:
    if examples := [f"{it.name}={it.price:g}" for it in devices if it.price_is_example]:
        yield f"example prices, in dollars an hour: {', '.join(examples)}; give yours with --price"
    if unpriced := [it.name for it in devices if not it.price]:
        yield f"with no price, and so ranked last, by devices and power: {', '.join(unpriced)}"


def tier_notes(devices: Sequence[DeviceSpecs]) -> list[str]:
    lacking = (it.name for it in devices if not it.has_lower_tiers)
    return [f"{name} has no figure for a link to lower tiers, so it gets none" for name in lacking]


def number(flag: str, text: str) -> float:
    return parse_number(flag, text.removeprefix("$"), most=10**9)


def speed(flag: str, text: str) -> float:
    """Parses a speed to bytes per second."""
    if not (match := _SPEED.fullmatch(text)) or not 0 < float(match[1]) < 1e9:
        raise UsageError(f"{flag}: {text!r} is not a speed above 0, like 400Gbit/s or 50GB/s")
    return float(match[1]) * _PREFIXES[match[2]] / (1 if match[3] == "B/s" else 8)


def size(flag: str, text: str) -> int:
    try:
        return 0 if text == "0" else to_bytes(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        raise UsageError(f"{flag}: {text!r} is not a size, like 256Gi or 2Ti") from None
