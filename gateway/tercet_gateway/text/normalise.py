"""Puts any client's history into the one shape from which prompts are made.

Each API's parser only translates, and then calls `normalise` once. So the same conversation gives the same
prompt on every API. The result has:

- text only;
- at most one message of instructions, which comes first;
- never two messages of the user, or two of the assistant, in a row;
- one result for each call, right after the calls and in their order, since most templates show no ids.

Repairs that only some templates need are in `prompt/renderer.py`.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tercet_gateway.text.conversation import INSTRUCTING_ROLES, Attachment, ChatMessage, Role, ToolCall
from tercet_gateway.types.errors import invalid, quoted, unsupported

_NO_RESULT = "[this call has no result]"
_MAX_WARNINGS = 8

_CallPlace = tuple[int, int]
"""The index of a message, and of a call within it."""


def normalise(messages: Sequence[ChatMessage], warnings: list[str]) -> list[ChatMessage]:
    """Raises RequestError for an attachment in the current turn. Each guess or loss adds to `warnings`."""
    found: list[str] = []
    turns = _in_turns(_with_speakers_named(list(_as_text(messages, found))))
    # Moving a result to its call can leave two messages of one role side by side.
    turns = _in_turns(_with_results_paired(turns, found))
    warnings += list(dict.fromkeys(found))[:_MAX_WARNINGS]
    return turns


def _as_text(messages: Sequence[ChatMessage], warnings: list[str]) -> Iterator[ChatMessage]:
    """Replaces earlier attachments with a note. Refusing them would fail every later turn too."""
    current = _start_of_current_turn(messages)
    for index, message in enumerate(messages):
        texts = []
        for part in message.parts:
            if not isinstance(part, Attachment):
                texts.append(part)
            elif index >= current and message.role != "tool" and not part.earlier:
                if part.refusal:
                    raise unsupported(part.refusal, part.param)
                reason = f"parts of type {quoted(part.kind)} are not supported; this model reads only text"
                raise invalid(f"{part.param}: {reason}", part.param)
            else:
                texts.append(f"[{part.noun or 'attachment'} left out: this model reads only text]")
                warnings.append("the parts of earlier messages and of results that are not text are left out")
        yield message.with_text("\n".join(texts))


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
        if message.name and message.text and len(speakers[message.role]) > 1:
            yield replace(message, parts=(f"{message.name}: {message.text}",), name=None)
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
            yield replace(message, role=opening)
        elif message.text:
            yield replace(message, role="user", name=None)


def _merged(run: Sequence[ChatMessage]) -> ChatMessage:
    if len(run) == 1:
        return run[0]
    separator = "\n" if run[0].role == "assistant" else "\n\n"
    return ChatMessage(
        run[0].role,
        (separator.join(filter(None, (it.text for it in run))),),
        reasoning="\n".join(it.reasoning for it in run if it.reasoning),
        tool_calls=tuple(call for it in run for call in it.tool_calls),
        name=next((it.name for it in run if it.name), None),
    )


def _with_results_paired(turns: Sequence[ChatMessage], warnings: list[str]) -> Iterator[ChatMessage]:
    """Puts each result right after its call.

    A result that answers no call gets a made-up one, since the model would trust it as the user's text.
    """
    places = _places_of_results(turns)
    results: dict[_CallPlace, list[str]] = defaultdict(list)
    for index, place in places.items():
        results[place].append(turns[index].text)
    for index, message in enumerate(turns):
        if message.role != "tool":
            yield message
        elif index not in places:
            call = ToolCall(message.call_id or f"call_{index}", message.name or "tool", {})
            if message.call_id:
                warnings.append(f"the result for {quoted(call.id)} answers no call in the history")
            yield ChatMessage("assistant", tool_calls=(call,))
            yield _result(call, message.text)
        for number, call in enumerate(message.tool_calls):
            texts = results[index, number]
            if len(texts) != 1:
                warnings.append(f"the call {quoted(call.id)} has {len(texts) or 'no'} results")
            yield _result(call, "\n".join(dict.fromkeys(texts)) if texts else _NO_RESULT)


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


def _result(call: ToolCall, text: str) -> ChatMessage:
    return ChatMessage("tool", (text,), call_id=call.id, name=call.name)
