"""Puts the text that came before calls back there, for templates that show it after the calls' results.

Gemma 4's keeps calls and results within one turn. Text in that message or in one before it ends the turn, and
nothing opens the next, so the model would go on outside any turn.
"""

import re
import secrets
from dataclasses import replace

from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.prompt.probes import NAMES, RESULT, TEXT

_START, _END = secrets.token_hex(16), secrets.token_hex(16)


class TextMover:
    """The text passes through the template within the first call's name."""

    def __init__(self, opening: str) -> None:
        """`opening` comes right before that name."""
        self._marked = re.compile(f"({re.escape(opening)})?{_START}([0-9a-f]*?){_END}")

    @staticmethod
    def is_needed(opening: str, rendering: str) -> bool:
        """`rendering` is that of a probe with text, a call and its result."""
        before, _, after = rendering.partition(RESULT)
        return bool(opening) and opening + NAMES[0] in before and TEXT in after

    def marked(self, message: ChatMessage) -> ChatMessage:
        first, *others = message.tool_calls
        name = f"{_START}{message.text.encode().hex()}{_END}{first.name}"
        return replace(message, parts=(), tool_calls=(first._replace(name=name), *others))

    def placed(self, prompt: str) -> str:
        """Where a result repeats the name, the text is dropped."""
        return self._marked.sub(lambda it: bytes.fromhex(it[2]).decode() + it[1] if it[1] else "", prompt)
