"""Renders probe conversations, and cuts out of each the part that the model itself would write."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from tercet_gateway.text.call_format import TAG
from tercet_gateway.text.conversation import ChatMessage, Messages
from tercet_gateway.text.formats import Section
from tercet_gateway.text.prompt import probes
from tercet_gateway.text.prompt.effort import EffortSwitches
from tercet_gateway.text.prompt.probes import ARGUMENTS, NAMES, REASONING, TEXT, USER, exchange, reply
from tercet_gateway.text.prompt.template import ChatTemplate

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_LONGEST_OPENING = 200
"""A generation prompt that differs from a turn's start by more than this holds a further message."""


class UnknownFormatError(Exception):
    """What the template renders fits no description. The message says how, for the user."""


class Vocabulary(NamedTuple):
    """What learning needs of a tokenizer."""

    ends: Collection[str]
    """The tokens at which the model's configs stop it."""
    controls: Collection[str]
    """Its special tokens."""
    added: Collection[str]
    """All of its added tokens, special or not."""


def common_start(texts: Iterable[str]) -> str:
    """It never ends within a tag or a word."""
    return "".join(_shared([_ATOM.findall(it) for it in texts]))


def common_end(texts: Iterable[str]) -> str:
    return "".join(_shared([_ATOM.findall(it)[::-1] for it in texts])[::-1])


def _shared(lists: Sequence[list[str]]) -> list[str]:
    return [it[0] for it in takewhile(lambda it: len(set(it)) == 1, zip(*lists, strict=False))]


def gap(text: str | None, first: str, second: str) -> str | None:
    """What lies between two words, or None unless they come in that order. An empty `first` is the start."""
    start = (text or "").find(first)
    end = (text or "").find(second, start + len(first))
    return text[start + len(first) : end] if text and start >= 0 and end >= 0 else None


def without_empty(thought: Section, text: str) -> str:
    """Templates write a pair of markers, or only one, where a turn has no reasoning."""
    for marker in (thought.opening, thought.closing):
        if text.lstrip().startswith(marker):
            text = text.lstrip()[len(marker) :]
    return text


class Turns:
    """One template's renderings of the assistant's turn, with or without tools on offer."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, tools: Sequence[object]) -> None:
        self.template, self.vocabulary, self.tools = template, vocabulary, tools
        self.switches = EffortSwitches.learn(template)
        self.new_ends: list[str] = []
        """Control tokens that end a turn, though no config says so."""
        self._on, self._off = (self.switches.variables(it, None) for it in (True, False))
        self._rendered: dict[str, str | None] = {}

    def prompt(self, variables: Mapping[str, object] | None = None) -> str:
        """What the generation prompt has after the header."""
        return self._after_header(self._render([USER], variables)) or ""

    def earlier(self, message: ChatMessage, *, thinking: bool = True) -> str | None:
        """The turn as history has it, and what follows up to the next message's text."""
        return self._after_header(self._earlier(message, thinking))

    def latest(self, message: ChatMessage) -> str | None:
        """The turn as the conversation's last message, where templates keep reasoning."""
        return self._after_header(self._render([USER, message], prompts=False))

    def written(self, message: ChatMessage, last_word: str) -> str | None:
        """The turn up to the token at which the model stops. `last_word` is the last one of the message."""
        earlier, latest = self.earlier(message), self.latest(message) or ""
        if earlier is None or (at := earlier.find(last_word)) < 0:
            return None
        turn, rest = earlier[:at], earlier[at:]
        if (end := self._end(rest)) is not None:
            return turn + rest[:end]
        last = latest[latest.find(last_word) :] if last_word in latest else last_word
        own = common_start([rest, last])
        if last[len(own) :].strip():  # The template adds a message of its own, and both have its start.
            own = own[: next((it.start() for it in TAG.finditer(own) if it[0] in self._header), len(own))]
        for tag in TAG.finditer(rest):
            is_next = not rest[len(own) : tag.start()].strip()
            if is_next and tag[0] in self.vocabulary.controls and tag[0] not in self._within_turns:
                self.new_ends.append(tag[0])
                return turn + rest[: tag.start()]
        return turn + own

    def has_end(self, text: str) -> bool:
        return self._end(text) is not None

    def _end(self, text: str) -> int | None:
        return min(
            (at for it in (*self.vocabulary.ends, *self.new_ends) if (at := text.find(it)) >= 0), default=None
        )

    @cached_property
    def _within_turns(self) -> str:
        """Text that comes in the middle of turns, so that no token in it can end one."""
        calls = (ARGUMENTS, {probes.KEYS[0]: probes.RESULT.upper()})
        turns = [
            gap(self.latest(reply(text=TEXT, reasoning=REASONING)), "", TEXT),
            *(gap(self.earlier(reply(*calls, text=it)), "", probes.RESULT.upper()) for it in ("", TEXT)),
            gap(self.earlier(reply(ARGUMENTS, reasoning=REASONING)), "", probes.VALUES[1]),
        ]
        return "".join(filter(None, turns))

    @cached_property
    def _header(self) -> str:
        """From the question to where the model begins: what all prompts and turns have in common."""
        starts = [
            gap(self._earlier(reply(text=TEXT), True), "", TEXT),
            gap(self._earlier(reply(text=TEXT), False), "", TEXT),
            gap(self._render([USER, reply(text=TEXT, reasoning=REASONING)], prompts=False), "", REASONING),
            gap(self._earlier(reply(ARGUMENTS), True), "", NAMES[0]) if self.tools else None,
        ]
        prompts = [
            it for it in (self._render([USER], each) for each in (self._on, self._off, {})) if it is not None
        ]
        first = starts[0] or ""
        if prompts and len(prompts[0]) - len(common_start([first, prompts[0]])) < _LONGEST_OPENING:
            starts += prompts
        # One that differs at once has a switch in the user's message.
        return common_start([first, *(it for it in starts if it is not None and it[:1] in ("", first[:1]))])

    def _after_header(self, text: str | None) -> str | None:
        _, found, rest = (text or "").partition(self._header) if self._header else ("", "?", text)
        return rest if found else None

    def _earlier(self, message: ChatMessage, thinking: bool) -> str | None:
        text = self._render(exchange(message), None if thinking else self._off)
        return text and re.split(f"{probes.RESULT}|{probes.NEXT_QUESTION}", text)[0]

    def _render(
        self, messages: Messages, variables: Mapping[str, object] | None = None, *, prompts: bool = True
    ) -> str | None:
        """The text after the question."""
        variables = self._on if variables is None else variables
        if (key := repr((messages, variables, prompts))) not in self._rendered:
            text = self.template.probe(messages, self.tools, variables, prompts=prompts) or ""
            self._rendered[key] = text.rpartition(probes.QUESTION)[2] if probes.QUESTION in text else None
        return self._rendered[key]
