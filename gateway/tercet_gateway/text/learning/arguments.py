"""Learns the text around arguments that a template writes one at a time, with a value of each type."""

import json
from collections.abc import Callable, Sequence

from tercet_gateway.text.call_format import ITEM, KEY, Notation, TaggedArguments, ToolCallFormat, ValueForm
from tercet_gateway.text.learning.turns import Turns, UnknownFormatError, common_end, common_start, gap
from tercet_gateway.text.prompt.probes import KEYS, NAMES, VALUES, reply

_NUMBER = 73519
_SAMPLES: dict[str, object] = {"boolean": True, "null": None, "array": [_NUMBER], "object": {}}
_AWKWARD = f'{VALUES[0]}<"&\n{VALUES[0]}'
_INNER_KEY = "zqinner"
_NESTED = [{_INNER_KEY: VALUES[0]}, _NUMBER]
_QUOTES = ("'", '"')

_Around = tuple[str, str]


def learn_tags(
    turns: Turns, calls: Sequence[str], with_slots: Callable[[str], str]
) -> tuple[ToolCallFormat, list[str]]:
    """`calls` are renderings from after the name on. Also returns what each has after its last argument."""
    call = calls[0]
    start, after_key, to_key = (
        gap(call, "", KEYS[0]),
        gap(call, KEYS[0], VALUES[0]),
        gap(call, VALUES[0], KEYS[1]),
    )
    if start is None or not after_key or not to_key:
        raise UnknownFormatError("the chat template shows a call's arguments neither as JSON nor one by one")
    to_key = to_key.replace(KEYS[0], KEY)
    rests = [it.partition(VALUES[1])[2].replace(KEYS[1], KEY) for it in calls]
    nothing = with_slots((turns.written(reply({}), NAMES[0]) or "").partition(NAMES[0])[2])
    # What a call without arguments has too belongs to the call, unless it completes a tag.
    shared, least = common_start([to_key, *rests]), len(rests[0]) - len(common_end([rests[0], nothing]))
    tag_end = shared.find(">", max(least - 1, 0)) + 1
    after_value = shared[: tag_end if tag_end and ("<" in shared[:least] or not least) else least]
    between, ends = to_key[len(after_value) :], [it[len(after_value) :] for it in rests]
    if not after_value:
        raise UnknownFormatError("the chat template does not mark the end of a string argument")

    def rendered(value: object) -> str:
        turn = turns.earlier(reply({KEYS[0]: value, KEYS[1]: VALUES[1]}))
        return (gap(turn, KEYS[0], KEYS[1]) or "").replace(KEYS[0], KEY).removesuffix(between)

    text = (after_key, after_value)
    notation = _notation(rendered(_NESTED), text)
    forms = _forms(rendered, text)
    if not all(form.after_key for form in forms):
        raise UnknownFormatError("the chat template does not mark the end of an argument's key")
    empty = nothing.removesuffix(ends[0])
    if not nothing.endswith(ends[0]):
        raise UnknownFormatError("the chat template ends a call differently if it has no arguments")
    head = common_start([start, empty])
    tags = TaggedArguments(start[len(head) :], between, empty[len(head) :], forms)
    tags = tags._replace(followers=_followers(forms[0], [between, *ends]))
    label = "xml" if forms[-1].after_value else "bare-keys" if notation == "bare" else "python"
    return ToolCallFormat(label, (), (head,), (), (), tags, notation), ends


def _followers(form: ValueForm, texts: Sequence[str]) -> tuple[str, ...]:
    """Enough of each text after an argument to tell it from more of a string."""
    if form.is_quoted:
        return tuple(dict.fromkeys(it[:1] for it in texts))
    starts = ("".join(it.partition(">")[:2]) for it in texts if form.inline_end)
    return tuple(dict.fromkeys(filter(None, starts)))


def _notation(rendered: str, text: _Around) -> Notation:
    quote = text[1]
    spellings: dict[Notation, str] = {
        "json": json.dumps(_NESTED),
        "compact": json.dumps(_NESTED, separators=(",", ":")),
        "python": str(_NESTED),
        "bare": f"[{{{_INNER_KEY}:{quote}{VALUES[0]}{quote}}},{_NUMBER}]",
        "tags": f"{ITEM}{text[0]}{_NUMBER}{text[1].replace(KEY, ITEM)}",
    }
    for notation, spelling in spellings.items():
        if spelling in rendered:
            return notation
    raise UnknownFormatError("the chat template writes nested arguments in a notation that is not known")


def _forms(rendered: Callable[[object], str], text: _Around) -> tuple[ValueForm, ...]:
    """Those of strings come first."""
    usual = _around(rendered(_NUMBER), [str(_NUMBER)])
    if not usual:
        raise UnknownFormatError("the chat template does not show an argument that is a number")
    types = {usual: {"integer", "number"}}
    for name, value in _SAMPLES.items():
        types.setdefault(_around(rendered(value), [json.dumps(value), str(value)]) or usual, set()).add(name)
    awkward, raw = rendered(_AWKWARD), []
    if around := _around(awkward, [_AWKWARD]):
        raw = list(dict.fromkeys([text, around]))  # The second may be a CDATA section.
    elif not _around(awkward, [json.dumps(_AWKWARD), repr(_AWKWARD)]):
        raise UnknownFormatError("the chat template escapes string arguments in a way that is not known")
    if not raw or text[1] in _QUOTES:  # The other quote has escapes, so any string can be written.
        types[usual].add("string")
    forms = [ValueForm(frozenset({"string"}), *it) for it in raw]
    return *forms, *(ValueForm(frozenset(names), *it) for it, names in types.items())


def _around(rendered: str, spellings: Sequence[str]) -> _Around | None:
    """The text around a value. Its last spelling counts, since a tag before it may name its type."""
    for spelling in spellings:
        before, found, after = rendered.rpartition(spelling)
        if found:
            return before, after
    return None
