"""The formats that no rendering reveals. Each is chosen by evidence in the template or the vocabulary."""

from collections.abc import Collection
from dataclasses import replace

from tercet_gateway.text.call_format import (
    BUILT_IN,
    NAME,
    TaggedArguments,
    ToolCallFormat,
    ValueForm,
    trigger,
)
from tercet_gateway.text.formats import ModelFormat, Section
from tercet_gateway.text.grammar.dialects import TYPES

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

_STATED_CALLS = {
    # Granite 3.1 spells its marker without the bars, and sorts a call's keys.
    "<|tool_call|>": ToolCallFormat(
        "json",
        ('<|tool_call|>[{"', '<tool_call>[{"'),
        (_ARGUMENTS,),
        ('}, {"',),
        ("}]",),
        before_name='name": "',
        name_last=('arguments": ', f', "name": "{NAME}"'),
    ),
    "<|tool_call_start|>": ToolCallFormat(
        "python",
        ("<|tool_call_start|>[",),
        ("(",),
        ("), ",),
        (")]<|tool_call_end|>",),
        TaggedArguments("", ", ", "", (ValueForm(TYPES, "=", ""),)),
        "python",
        text_after=True,
    ),
    "<tool_call>": ToolCallFormat(
        "json",
        (f"<tool_call>\n{_NAME}",),
        (_ARGUMENTS,),
        (f"}}\n</tool_call>\n<tool_call>\n{_NAME}",),
        ("}\n</tool_call>",),
    ),
}
"""For templates that list tools and leave calls in the assistant's text: Granite 3, LFM2 and SmolLM3."""

_NEXT = "<|end|><|start|>assistant"
_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_TYPES = (" json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " code", "")
_RECIPIENTS = ("<|channel|>commentary to=functions.", "to=functions.", "<|channel|>analysis to=functions.")
_FINAL_TYPES = ("", " <|constrain|>json", " <|constrain|>JSON", " json")
_HARMONY = ModelFormat(
    thoughts=(Section("<|channel|>analysis<|message|>", _NEXT),),
    has_reasoning=True,
    answers=tuple(Section(f"<|channel|>final{it}<|message|>", _NEXT) for it in _FINAL_TYPES),
    preambles=(Section("<|channel|>commentary<|message|>", _NEXT),),
    header_end="<|message|>",
    has_gap=True,
)
_HEADS = tuple(f"{channel}{kind}<|message|>" for channel in ("", *_CHANNELS) for kind in _TYPES)


def harmony(added: Collection[str], *, parallel: bool) -> ModelFormat:
    """The model names a call's recipient after the channel, while its template names it before."""
    separators = tuple(_NEXT + " " * it.startswith("to=") + it for it in _RECIPIENTS if parallel)
    calls = ToolCallFormat("harmony", _RECIPIENTS, _HEADS, separators, ("",), notation="flexible")
    return replace(
        _HARMONY, tool_calls=calls, ends=tuple(it for it in ("<|call|>", "<|return|>") if it in added)
    )


def is_harmony(source: str) -> bool:
    return all(it in source for it in ("<|channel|>", "<|message|>", "<|call|>", "functions."))


def stated_calls(prompt: str, added: Collection[str]) -> ToolCallFormat | None:
    """The format that a prompt with tools asks for. LFM2's asks for none, but has tokens of its own."""
    for marker, call_format in _STATED_CALLS.items():
        if marker in prompt and (marker != "<tool_call>" or '"arguments"' in prompt):
            return call_format
    if "<|tool_call_start|>" in added or "<|tool_list_start|>" in prompt:
        return _STATED_CALLS["<|tool_call_start|>"]
    return None


def with_stated_sections(found: ModelFormat, source: str) -> ModelFormat:
    """Adds the markers that a template asks for in its system prompt, and that history does not show."""
    if "<response></response>" in source:
        found = replace(found, answers=(*found.answers, Section("<response>", "</response>")))
    if "[END FINAL RESPONSE]" in source and not found.has_reasoning:
        thought = Section("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
        answers = tuple(it._replace(closing=it.closing or "[END FINAL RESPONSE]") for it in found.answers)
        found = replace(found, thoughts=(thought,), has_reasoning=True, answers=answers)
    return found


def with_unwrapped_calls(found: ModelFormat) -> ModelFormat:
    """Qwen3-Coder often leaves out the tag around its first call, above all after text."""
    calls, inner = found.tool_calls, "<function="
    if not calls or calls.openings != (f"<tool_call>\n{inner}",):
        return found
    answers = (it if it.opening else it._replace(to_calls=(*it.to_calls, inner)) for it in found.answers)
    calls = replace(calls, openings=(*calls.openings, inner))
    return replace(found, answers=tuple(answers), tool_calls=calls)


def with_calls_ending_thoughts(found: ModelFormat, added: Collection[str]) -> ModelFormat:
    """Qwen, GLM, Kimi and others sometimes begin a call without closing their reasoning.

    Only an opening with a token of its own counts. One in plain text may be a draft, and stays reasoning.
    """
    tokens = [it for it in added if len(it.strip()) > 1]

    def is_marked(start: str) -> bool:
        return any(it in start for it in tokens) and not any(start in it for it in found.text_markers)

    openings = found.tool_calls.openings if found.tool_calls else ()
    leads = tuple(it for it in openings if is_marked(trigger(it, ())))
    return replace(found, thoughts=tuple(it._replace(to_calls=it.to_calls or leads) for it in found.thoughts))


def with_calls_in_text(found: ModelFormat, calls: ToolCallFormat = BUILT_IN) -> ModelFormat:
    """The calls are part of the answer's text, so they come within its markers if it must have those."""
    wrapper = Section("") if found.bare else found.answers[0]
    answers = tuple(it._replace(to_calls=calls.openings) for it in found.answers)
    closings = (*calls.closings, *(it + wrapper.closing for it in calls.closings if wrapper.closing))
    openings = tuple(wrapper.opening + it for it in calls.openings)
    return replace(found, answers=answers, tool_calls=replace(calls, openings=openings, closings=closings))
