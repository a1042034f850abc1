"""Puts any client's history into the one shape from which prompts are made.

Each API's parser only translates, and then calls `normalise` once. So the same conversation gives the same
prompt on every API. The result has:

- at most one message of instructions, which comes first;
- never two messages of the user, or two of the assistant, in a row;
- one result for each call, right after the calls and in their order, since most templates show no ids.

Attachments stay until the model is known; see `attachments.py`. Repairs that only some templates need are
in `prompt/renderer.py`.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tercet_gateway.text.conversation import INSTRUCTING_ROLES, ChatMessage, Part, Role, ToolCall
from tercet_gateway.types.errors import quoted

_NO_RESULT = "[this call has no result]"
_MAX_WARNINGS = 8

_CallPlace = tuple[int, int]
"""The index of a message, and of a call within it."""


def normalise(messages: Sequence[ChatMessage], warnings: list[str]) -> list[ChatMessage]:
    """Each guess or loss adds to `warnings`."""
    found: list[str] = []
    turns = _in_turns(_with_speakers_named(list(_with_earlier_marked(messages))))
    # Moving a result to its call can leave two messages of one role side by side.
    turns = _in_turns(_with_results_paired(turns, found))
    warnings += list(dict.fromkeys(found))[:_MAX_WARNINGS]
    return turns


def _with_earlier_marked(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Marks the attachments of earlier turns and of results. A client cannot take those back."""
    current = _start_of_current_turn(messages)
    for index, message in enumerate(messages):
        if all(isinstance(part, str) for part in message.parts):
            yield message.with_text(message.text)
        elif index < current or message.role == "tool":
            parts = (it if isinstance(it, str) else it._replace(earlier=True) for it in message.parts)
            yield replace(message, parts=tuple(parts))
        else:
            yield message


def _start_of_current_turn(messages: Sequence[ChatMessage]) -> int:
    """The index after the assistant's last reply. A message that ends the conversation is not yet a reply."""
    asked = max((at for at, it in enumerate(messages) if it.role in ("user", "tool")), default=0)
    replies = (
        at for at, it in enumerate(messages[:asked]) if it.role == "assistant" and (it.text or it.tool_calls)
    )
    return max(replies, default=-1) + 1


def _with_speakers_named(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """If a role has several speakers, puts their names into the text, since few templates show names."""
    speakers: dict[Role, set[str]] = defaultdict(set)
    for message in messages:
        if message.name and message.role != "tool":
            speakers[message.role].add(message.name)
    for message in messages:
        if message.name and any(message.parts) and len(speakers[message.role]) > 1:
            first, *rest = message.parts
            named = (f"{message.name}: {first}",) if isinstance(first, str) else (f"{message.name}:", first)
            yield replace(message, parts=(*named, *rest), name=None)
        else:
            yield message


def _in_turns(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Instructions at the start become one message. Later ones join the user's turn."""
    turns: list[ChatMessage] = []
    for role, group in groupby(_with_turn_roles(messages), lambda it: it.role):
        run = list(group)
        turns += run if role == "tool" else [_merged(run)]
    return turns


def _with_turn_roles(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    opening: Role | None = None
    begun = False
    for message in messages:
        if message.role not in INSTRUCTING_ROLES:
            begun = True
            yield message
        elif not begun:
            opening = opening or message.role
            # Some templates move instructions behind other messages, which would put images out of order.
            parts = (it if isinstance(it, str) else it._replace(image=None) for it in message.parts)
            yield replace(message, role=opening, parts=tuple(parts))
        elif any(message.parts):
            yield replace(message, role="user", name=None)


def _merged(run: Sequence[ChatMessage]) -> ChatMessage:
    if len(run) == 1:
        return run[0]
    blank_line = () if run[0].role == "assistant" else ("",)
    parts = [part for it in run if any(it.parts) for part in (*blank_line, *it.parts)][len(blank_line) :]
    return ChatMessage(
        run[0].role,
        _joined(parts),
        reasoning="\n".join(it.reasoning for it in run if it.reasoning),
        tool_calls=tuple(call for it in run for call in it.tool_calls),
        name=next((it.name for it in run if it.name), None),
    )


def _joined(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Text alone becomes one part."""
    texts = [part for part in parts if isinstance(part, str)]
    return ("\n".join(texts),) if len(texts) == len(parts) else tuple(parts)


def _with_results_paired(turns: Sequence[ChatMessage], warnings: list[str]) -> Iterator[ChatMessage]:
    """Puts each result right after its call.

    A result that answers no call gets a made-up one, since the model would trust it as the user's text.
    """
    places = _places_of_results(turns)
    results: dict[_CallPlace, list[tuple[Part, ...]]] = defaultdict(list)
    for index, place in places.items():
        results[place].append(turns[index].parts)
    for index, message in enumerate(turns):
        if message.role != "tool":
            yield message
        elif index not in places:
            call = ToolCall(message.call_id or f"call_{index}", message.name or "tool", {})
            if message.call_id:
                warnings.append(f"the result for {quoted(call.id)} answers no call in the history")
            yield ChatMessage("assistant", tool_calls=(call,))
            yield _result(call, [message.parts])
        for number, call in enumerate(message.tool_calls):
            given = results[index, number]
            if len(given) != 1:
                warnings.append(f"the call {quoted(call.id)} has {len(given) or 'no'} results")
            yield _result(call, given or [(_NO_RESULT,)])


def _places_of_results(turns: Sequence[ChatMessage]) -> dict[int, _CallPlace]:
    """The call that each result answers, by the result's index.

    Some clients use an id again, so it names the nearest call before the result, or else the first after.
    Calls of one message that share an id are answered in order, and the last takes any further results.
    """
    calls: list[dict[str, deque[_CallPlace]]] = []
    for index, message in enumerate(turns):
        calls.append(defaultdict(deque))
        for number, call in enumerate(message.tool_calls):
            calls[index][call.id].append((index, number))
    nearest = {call_id: waiting for by_id in reversed(calls) for call_id, waiting in by_id.items()}
    places: dict[int, _CallPlace] = {}
    for index, message in enumerate(turns):
        nearest.update(calls[index])
        if message.call_id is not None and (waiting := nearest.get(message.call_id)):
            places[index] = waiting.popleft() if len(waiting) > 1 else waiting[0]
    return places | dict(_places_without_ids(turns, set(places.values())))


def _places_without_ids(
    turns: Sequence[ChatMessage], answered: set[_CallPlace]
) -> Iterator[tuple[int, _CallPlace]]:
    """A result with no id answers the first open call right before it, of its tool if it names one."""
    open_calls: dict[str | None, deque[_CallPlace]] = {}
    for index, message in enumerate(turns):
        if message.role != "tool":
            open_calls = defaultdict(deque)
            for number, call in enumerate(message.tool_calls):
                for name in (None, call.name):
                    open_calls[name].append((index, number))
        elif message.call_id is None:
            waiting = open_calls.get(message.name, deque())
            while waiting and waiting[0] in answered:
                waiting.popleft()
            if waiting:
                answered.add(waiting[0])
                yield index, waiting[0]


def _result(call: ToolCall, results: Sequence[tuple[Part, ...]]) -> ChatMessage:
    """A result that was sent twice is shown once."""
    distinct = {
        tuple(it if isinstance(it, str) else (it.noun, it.image) for it in one): one for one in results
    }
    return ChatMessage(
        "tool", _joined([part for one in distinct.values() for part in one]), call_id=call.id, name=call.name
    )
