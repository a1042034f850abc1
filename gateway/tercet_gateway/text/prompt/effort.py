"""Passes a request's reasoning effort to whichever switches a chat template has for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tercet_gateway.text.prompt.probes import SYSTEM, USER
from tercet_gateway.text.prompt.template import ChatTemplate

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_ON_OFF: Mapping[str, tuple[object, object]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "reasoning": (True, False),
    "disable_reasoning": (False, True),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
}
_BY_LEVEL: Mapping[str, Mapping[str, object]] = {
    "thinking_budget": {"minimal": 512, "low": 1024, "medium": 4096, "high": 16384},
    "low_effort": dict.fromkeys(LEVELS[:2], True),
    "medium_effort": dict.fromkeys(LEVELS[:3], True),
}
_NAMED_LEVELS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_OFF_LEVELS = ("none", "no_think")
_NO_LEVEL = "zqlevel"
_OFF_COMMAND = "/no_think"


@dataclass(frozen=True)
class EffortSwitches:
    """The variables with which one template turns reasoning on or off, and sets how long it is."""

    on: Mapping[str, object]
    off: Mapping[str, object]
    levels: Mapping[str, Mapping[str, object]]
    off_instruction: str = ""
    """Turns reasoning off from the system message, if no variable does."""

    @classmethod
    def learn(cls, template: ChatTemplate) -> Self:
        on, off, levels = dict[str, object](), dict[str, object](), {it: dict[str, object]() for it in LEVELS}
        for name in sorted(template.variables & _ON_OFF.keys()):
            first, second = (template.probe([USER], variables={name: it}) for it in _ON_OFF[name])
            # This one is so common that it may matter only to a longer conversation.
            if name == "enable_thinking" or (first != second and None not in (first, second)):
                on[name], off[name] = _ON_OFF[name]
        for name in sorted(template.variables & _BY_LEVEL.keys()):
            for level, value in _BY_LEVEL[name].items():
                levels[level][name] = value
        for name in sorted(template.variables.intersection(_NAMED_LEVELS)):
            for level, value in _named_levels(template, name, on).items():
                levels.get(level, off)[name] = value
        told = not off and _OFF_COMMAND in template.source and _obeys_command(template)
        return cls(on, off, levels, _OFF_COMMAND if told else "")

    @property
    def can_switch(self) -> bool:
        return bool(self.off or self.off_instruction)

    @property
    def has_levels(self) -> bool:
        return any(self.levels.values())

    def variables(self, thinking: bool | None, effort: str | None) -> dict[str, object]:
        """A model that cannot stop reasoning gets its lowest level instead."""
        if thinking is False:
            level = effort or (None if self.can_switch else LEVELS[0])
            return {**self.levels.get(level or "", {}), **self.off}
        if thinking and not effort and not self.on and self.off:
            effort = "high"  # Only a level turns it on.
        return {**(self.on if thinking else {}), **self.levels.get(effort or "", {})}


def _named_levels(template: ChatTemplate, name: str, on: Mapping[str, object]) -> dict[str, str]:
    """The nearest value that the template knows for each level, and under `off` the one that stops it."""

    def render(value: str) -> str | None:
        return template.probe([USER], variables={**on, name: value})

    known = {it: text for it in (*LEVELS, *_OFF_LEVELS) if it in template.strings and (text := render(it))}
    off = next(({"off": it} for it in _OFF_LEVELS if it in known), {})
    named, unknown = [it for it in LEVELS if it in known], render(_NO_LEVEL)
    if unknown and _NO_LEVEL in unknown.lower():  # It prints any word, but models know only these.
        named = [it for it in LEVELS if it in known or it in ("low", "medium", "high")]
    elif not named or (unknown and unknown not in (known[it] for it in named)):
        return {it: it for it in LEVELS} | off  # Its default is a level that has no name.

    def nearest(level: str) -> str:
        return min(reversed(named), key=lambda it: abs(LEVELS.index(it) - LEVELS.index(level)))

    return {it: nearest(it) for it in LEVELS} | off


def _obeys_command(template: ChatTemplate) -> bool:
    told = SYSTEM.with_text(f"{SYSTEM.text}\n\n{_OFF_COMMAND}")
    first, second = (template.probe([it, USER]) or "" for it in (SYSTEM, told))
    return first.rpartition(USER.text)[2] != second.rpartition(USER.text)[2]
