"""An agent's history in the shape that chat templates take.

Agents send several messages of one role in a row, and instructions in mid-conversation. Many templates
refuse both.
"""

from collections.abc import Iterable
from itertools import groupby

from tercet_gateway.text.template import Message

_INSTRUCTING = ("system", "developer")


def in_turns(messages: Iterable[Message]) -> list[Message]:
    """Instructions at the start become one message. Later ones join the user's turn."""
    turns: list[Message] = []
    for spoken, group in groupby(messages, lambda it: it["role"] in ("user", *_INSTRUCTING)):
        run = list(group)
        if not spoken:
            turns += run
            continue
        first = 0 if turns else next((at for at, it in enumerate(run) if it["role"] == "user"), len(run))
        for role, part in ((run[0]["role"], run[:first]), ("user", run[first:])):
            if part:
                turns.append({"role": role, "content": "\n\n".join(it["content"] for it in part)})
    return turns


def placeholder(kind: str) -> str:
    """For a picture in a tool's result. A refusal would end the session, since every turn sends it again."""
    return f"[{kind[:40]} left out: this model reads only text]"
