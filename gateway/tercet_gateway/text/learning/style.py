"""Finds the shape in which a chat template takes messages: the first in which it shows all that they hold."""

from collections.abc import Callable, Iterable

from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.prompt import probes
from tercet_gateway.text.prompt.effort import EffortSwitches
from tercet_gateway.text.prompt.message_style import MessageStyle
from tercet_gateway.text.prompt.probes import ARGUMENTS, REASONING, TEXT, TOOLS, USER, exchange, reply
from tercet_gateway.text.prompt.template import ChatTemplate

_KIMI_MARKER = "<|tool_call_argument_begin|>"
"""Kimi's templates show a call's id where the model writes `functions.NAME:NUMBER`."""


def with_its_style(template: ChatTemplate) -> ChatTemplate:
    def first(fits: Callable[[ChatTemplate], object], styles: Iterable[MessageStyle]) -> ChatTemplate:
        return next(filter(fits, map(template.styled, styles)), template)

    style = template.style
    others = [
        style._replace(typed_parts=True),
        style._replace(reasoning="required field"),
        style._replace(empty_tools=True),
    ]
    template = first(_shows_text, (style, *others))
    style = template.style._replace(ids="counted" if _KIMI_MARKER in template.source else "given")
    shapes = [
        style._replace(null_content=a, string_arguments=b) for a in (False, True) for b in (False, True)
    ]
    template = first(_shows_calls, shapes)
    if _shows_calls(template) and not _shows_calls(template, "call_" + "0" * 24):
        template = template.styled(template.style._replace(ids="short"))
    style, on = template.style, EffortSwitches.learn(template).variables(True, None)

    def shows_reasoning(it: ChatTemplate) -> bool:
        answered = it.probe([USER, reply(text=TEXT, reasoning=REASONING)], variables=on, prompts=False) or ""
        called = it.probe(exchange(reply(ARGUMENTS, reasoning=REASONING)), TOOLS, on) or ""
        # A template that does not know these parts may print the list that holds them.
        return any(
            REASONING in text and f"{REASONING}'" not in text and f'{REASONING}"' not in text
            for text in (answered, called)
        )

    return first(
        shows_reasoning, (style, style._replace(reasoning="part"), style._replace(reasoning="block"))
    )


def _shows_text(template: ChatTemplate) -> bool:
    text = template.probe(exchange(reply(text=TEXT))) or ""
    return TEXT in text and probes.QUESTION in text


def _shows_calls(template: ChatTemplate, call_id: str = probes.IDS[0]) -> bool:
    (call,) = reply(ARGUMENTS).tool_calls
    messages = exchange(ChatMessage("assistant", tool_calls=(call._replace(id=call_id),)))
    text = template.probe(messages, TOOLS) or ""
    return probes.VALUES[0] in text and str(ARGUMENTS) not in text
