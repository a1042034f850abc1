"""Learns the markers around a model's reasoning and its answers."""

from dataclasses import replace

from tercet_gateway.text.call_format import TAG
from tercet_gateway.text.formats import BARE, THINK, ModelFormat, Section
from tercet_gateway.text.learning.turns import (
    Turns,
    UnknownFormatError,
    common_end,
    common_start,
    gap,
    without_empty,
)
from tercet_gateway.text.prompt.effort import LEVELS
from tercet_gateway.text.prompt.probes import ARGUMENTS, NAMES, REASONING, TEXT, USER, reply


def learn_thought(turns: Turns) -> Section | None:
    """The markers around reasoning, or None if the template shows none."""
    answered = turns.latest(reply(text=TEXT, reasoning=REASONING))
    called = turns.earlier(reply(ARGUMENTS, reasoning=REASONING)) if turns.tools else None
    opening = gap(answered, "", REASONING)
    if opening is None and (opening := gap(called, "", REASONING)) is None:
        return None
    to_answer, to_call = gap(answered, REASONING, TEXT), gap(called, REASONING, NAMES[0])
    if to_answer is not None:
        closing = _closing(turns, to_answer.strip(), (to_call or "").strip())
    else:
        closing = tag[0] if (tag := TAG.match((to_call or "").strip())) else ""
    opening = opening.strip() or turns.prompt().strip() or _last_tag(turns, None)
    if not opening or not closing or turns.has_end(closing):
        raise UnknownFormatError("the chat template shows reasoning without a marker before and after it")
    return Section(opening, closing)


def _closing(turns: Turns, to_answer: str, to_call: str) -> str:
    """The text from reasoning to the answer, less the answer's own opening."""
    for thinking in (False, True):
        start = gap(turns.earlier(reply(text=TEXT), thinking=thinking), "", TEXT) or ""
        if (shared := common_end([to_answer, start.strip()])) and shared != to_answer:
            return to_answer.removesuffix(shared).strip()
    return common_start([to_answer, to_call]).strip() or to_answer


def prompted_thoughts(turns: Turns) -> list[Section]:
    """The tags that generation prompts leave open and that the model can close. They may differ by effort."""
    settings = {repr(it): it for it in (turns.switches.variables(True, level) for level in (None, *LEVELS))}
    found = []
    for variables in settings.values():
        opening = _last_tag(turns, variables)
        if "think" in opening.lower() and opening[1] != "/" and "end" not in opening.lower():
            found.append(Section(opening, f"{opening[0]}/{opening[1:]}"))
    return found


def _last_tag(turns: Turns, variables: dict[str, object] | None) -> str:
    variables = turns.switches.variables(True, None) if variables is None else variables
    prompt = (turns.template.probe([USER], turns.tools, variables) or "")[-200:].rstrip()
    return next((tag for tag in TAG.findall(prompt)[-1:] if prompt.endswith(tag)), "")


def with_answer(found: ModelFormat, turns: Turns) -> ModelFormat:
    """Adds the markers and the whitespace that the template puts around an answer."""
    message, thought = reply(text=TEXT), (*found.thoughts, THINK)[0]
    start, shown, end = (turns.written(message, TEXT) or "").partition(TEXT)
    if not shown:
        return found if found.answers else replace(found, answers=(BARE,))
    opening = without_empty(thought, start)
    prompted = without_empty(thought, turns.prompt()).strip()
    if prompted and not opening.strip().startswith(prompted):
        opening = ""  # History names the role otherwise than the prompt does.
    answer = Section(opening.lstrip(), end.strip() if TAG.search(end) else "")
    prompt = turns.template.probe([USER], turns.tools) or ""
    is_known = any(
        it.opening == answer.opening or (it.opening and prompt.endswith(it.opening)) for it in found.answers
    )
    ends_with_blank = end.isspace() and turns.has_end(turns.earlier(message) or "")
    return replace(
        found,
        answers=found.answers if is_known else (*found.answers, answer),
        has_gap=found.has_gap or start[:1].isspace(),
        lone_closing=found.lone_closing or start.lstrip().startswith(thought.closing),
        trims_start=found.trims_start or start.isspace(),
        trims_end=found.trims_end or ends_with_blank,
    )
