"""The messages of a conversation, independent of the HTTP API that they came from."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import pydantic_core

Role = Literal["system", "developer", "user", "assistant", "tool"]
INSTRUCTING_ROLES = ("system", "developer")
_NOUNS = {"image": "image", "audio": "audio", "video": "video", "file": "document", "document": "document"}
IMAGE_MARK = secrets.token_hex(16)
"""Stands for an image in a message's text. Clients cannot guess it, and it never reaches a model."""


class ImageSource(NamedTuple):
    """An image as the client gave it, not yet checked."""

    url: str
    """A data URL, if the client sent the image itself."""
    detail: str = "auto"


class Attachment(NamedTuple):
    """A part of a message that is not text, such as a picture, a sound or a file."""

    kind: str
    param: str
    """Its path in the request, for messages."""
    refusal: str = ""
    """Replaces the words before the reason, if the attachment is refused."""
    earlier: bool = False
    """It counts as part of an earlier turn, whatever its position in the conversation."""
    image: ImageSource | None = None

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
    """One message of a conversation. After `attachments.as_text`, all of its parts are text."""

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

    @property
    def content(self) -> str | list[dict[str, str]]:
        """What a chat template gets: the text or, if that has images, transformers' typed parts."""
        first, *others = self.text.split(IMAGE_MARK)
        if not others:
            return first
        parts = [{"type": "text", "text": first}]
        for text in others:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        return [part for part in parts if part.get("text") != ""]

    def with_text(self, text: str) -> Self:
        return replace(self, parts=(text,))


Messages = Sequence[ChatMessage]
