"""The messages of a conversation, independent of the HTTP API that they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import pydantic_core

Role = Literal["system", "developer", "user", "assistant", "tool"]
INSTRUCTING_ROLES = ("system", "developer")
_NOUNS = {"image": "image", "audio": "audio", "video": "video", "file": "document", "document": "document"}


class Attachment(NamedTuple):
    """A part of a message that is not text, such as a picture, a sound or a file."""

    kind: str
    param: str
    """Its path in the request, for messages."""
    refusal: str = ""
    """Replaces the default error message if the attachment is refused."""
    earlier: bool = False
    """It counts as part of an earlier turn, whatever its position in the conversation."""

    @property
    def noun(self) -> str | None:
        """One word for this kind of part, whichever API named it. None for an unknown kind."""
        return next((noun for word, noun in _NOUNS.items() if word in self.kind), None)


class ToolCall(NamedTuple):
    """A call that the assistant made."""

    id: str
    name: str
    arguments: object

    @classmethod
    def from_json(cls, call_id: str, name: str, arguments: str) -> Self:
        """Arguments that are not valid JSON, as when they were cut short, stay a string."""
        try:
            return cls(call_id, name, pydantic_core.from_json(arguments or "{}", allow_inf_nan=False))
        except ValueError:
            return cls(call_id, name, arguments)


Part = str | Attachment


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """One message of a conversation. After `normalise`, all of its parts are text."""

    role: Role
    parts: tuple[Part, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    """In a tool's message, the call that it answers."""
    name: str | None = None
    """The speaker's name, or the tool's."""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    def with_text(self, text: str) -> Self:
        return replace(self, parts=(text,))


Messages = Sequence[ChatMessage]
