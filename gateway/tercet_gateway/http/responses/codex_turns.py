"""Tells which messages of a Codex session belong to earlier turns.

Codex keeps a message that was refused for its picture, and sends it again with each later one. No reply
stands between them, so without this the session could never go on.
"""

import re
from collections.abc import Sequence
from typing import Any

_UUID7 = re.compile(r"(?:msg_)?([0-9a-f]{8}-[0-9a-f]{4})-7[-0-9a-f]{21}")
"""Its first 48 bits are the time at which it was made."""


def earlier_messages(items: Sequence[Any], turn_id: object) -> set[int]:
    """The indices of the user's messages from before this turn. Only Codex names a turn.

    Where the ids hold no time, all but the last message count as earlier.
    """
    if not isinstance(turn_id, str):
        return set()
    ids = {
        at: it.get("id") for at, it in enumerate(items) if isinstance(it, dict) and it.get("role") == "user"
    }
    began, last = _time_of(turn_id), max(ids, default=0)
    return {at for at, it in ids.items() if (made < began if began and (made := _time_of(it)) else at < last)}


def _time_of(item_id: object) -> str | None:
    found = _UUID7.fullmatch(item_id) if isinstance(item_id, str) else None
    return found[1] if found else None
