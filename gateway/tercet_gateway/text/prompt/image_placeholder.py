"""Learns from a chat template how it writes an image, by rendering conversations with and without one."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tercet_gateway.text.conversation import IMAGE_MARK, ChatMessage, Role, ToolCall
from tercet_gateway.text.prompt.renderer import ChatRenderer
from tercet_gateway.text.prompt.template import DEFAULT_OPTIONS
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_gateway.types.errors import RequestError, unsupported
from tercet_gateway.types.images import PromptImage, with_padding

_USER = ChatMessage("user", ("Hello",))
_CALL = ToolCall("a" * 9, "look", {})
_OTHER_ROLES: tuple[Role, ...] = ("assistant", "tool")


@dataclass(frozen=True)
class ImagePlaceholder:
    """What a template writes for an image, such as `<|vision_start|><|image_pad|><|vision_end|>`."""

    text: str
    token: int
    """A token that it has exactly once, by which images are found in a prompt."""
    roles: frozenset[Role]
    """The roles in whose messages the template itself shows images."""
    _markers: re.Pattern[str]
    _tokenizer: ModelTokenizer

    @classmethod
    def learn(cls, renderer: ChatRenderer, tokenizer: ModelTokenizer) -> Self | None:
        """None unless the template adds tokens for an image that no ordinary text encodes to."""
        plain, shown = (_render(renderer, "user", image) for image in ("", IMAGE_MARK))
        if not plain:
            return None
        ordinary = set(_markers(tokenizer, plain))
        added = Counter(it for it in _markers(tokenizer, shown) if it not in ordinary)
        token = next((it for it, count in added.items() if count == 1), None)
        if token is None:
            return None
        marker = re.compile("|".join(re.escape(tokenizer.piece(it).decode()) for it in added))
        found = list(marker.finditer(shown))

        def shows(role: Role) -> bool:
            return _markers(tokenizer, _render(renderer, role, IMAGE_MARK)).count(token) == 1

        roles = frozenset[Role](("user", *filter(shows, _OTHER_ROLES)))
        return cls(shown[found[0].start() : found[-1].end()], token, roles, marker, tokenizer)

    def protect(self, text: str) -> str:
        """Keeps a client's text from becoming these tokens, which some tokenizers do not call special."""
        return self._markers.sub(lambda match: self._tokenizer.protect(match[0], untrusted=True), text)

    def place(self, role: Role, text: str) -> str:
        """Writes the placeholder into a protected message, if the template would not."""
        return text if role in self.roles else text.replace(IMAGE_MARK, self.text)

    def pad(self, tokens: Sequence[int], images: Sequence[PromptImage]) -> list[int]:
        if tokens.count(self.token) != len(images):
            raise unsupported("the model's chat template would leave out or repeat an image", "messages")
        return with_padding(tokens, self.token, images)


def _markers(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return [part for part in tokenizer.split_at_markers(text) if isinstance(part, int)]


def _render(renderer: ChatRenderer, role: Role, image: str) -> str:
    """A conversation in which that role's message has `image` between two words. Empty if it is refused."""
    message = ChatMessage(role, (f"before{image}after",), call_id=_CALL.id if role == "tool" else None)
    conversations = {
        "user": [message],
        "assistant": [_USER, message, _USER],
        "tool": [_USER, ChatMessage("assistant", tool_calls=(_CALL,)), message],
    }
    try:
        return renderer.render(conversations[role], (), DEFAULT_OPTIONS)
    except RequestError:
        return ""
