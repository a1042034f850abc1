"""Turns a normalised conversation's attachments into text, once it is known what the model can read.

An image that it can read becomes `IMAGE_MARK`. Anything else is refused in the current turn, and becomes a
note in earlier ones, because clients resend the history and every later turn would fail too.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tercet_gateway.text.conversation import IMAGE_MARK, Attachment, ChatMessage, ImageSource, Messages
from tercet_gateway.types.errors import RequestError, invalid, quoted, unsupported
from tercet_gateway.types.images import PromptImage

ReadImages = Mapping[ImageSource, PromptImage | str]
"""Each source's image, or why it cannot be used. Empty for a model that takes none."""

_MAX_WARNINGS = 8


class TextConversation(NamedTuple):
    """Messages that are only text, and the image for each of their marks."""

    messages: list[ChatMessage]
    images: list[PromptImage]
    warnings: list[str]


def attachments_of(messages: Messages) -> Iterator[Attachment]:
    return (part for message in messages for part in message.parts if isinstance(part, Attachment))


def as_text(messages: Messages, read: ReadImages, *, takes_images: bool) -> TextConversation:
    """Raises RequestError for an attachment of the current turn that cannot be used."""
    images, warnings = list[PromptImage](), list[str]()
    only = f"this model reads only text{', and images in the content of turns' if takes_images else ''}"

    def text_of(part: Attachment) -> str:
        found = read.get(part.image) if part.image else None
        if isinstance(found, PromptImage):
            images.append(found)
            return IMAGE_MARK
        if not part.earlier:
            raise image_error(part, found) if found else _refusal(part, only)
        if takes_images:
            warnings.append(f"{part.param} is left out: {found or only}")
        else:
            warnings.append("the parts of earlier messages and of results that are not text are left out")
        return f"[{part.noun or 'attachment'} left out: {'it cannot be read' if takes_images else only}]"

    def joined(message: ChatMessage) -> str:
        """As in the template's own rendering of parts, nothing separates an image from its neighbours."""
        texts = [it if isinstance(it, str) else text_of(it) for it in message.parts]
        runs: list[list[str]] = [[]]
        for text in texts:
            if text == IMAGE_MARK:
                runs.append([])
            else:
                runs[-1].append(text)
        return IMAGE_MARK.join(map("\n".join, runs))

    plain = [message.with_text(joined(message)) for message in messages]
    return TextConversation(plain, images, list(dict.fromkeys(warnings))[:_MAX_WARNINGS])


def image_error(part: Attachment, reason: str) -> RequestError:
    return invalid(f"{part.refusal or f'{part.param}:'} {reason}", part.param)


def _refusal(part: Attachment, reason: str) -> RequestError:
    if part.refusal:
        return unsupported(f"{part.refusal} {reason}", part.param)
    return invalid(f"{part.param}: parts of type {quoted(part.kind)} are not supported; {reason}", part.param)
