"""Reads a request's `system` and `messages` as a conversation."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, FailFast, Field

from tercet_gateway.http.common.body import Json, LenientModel, StrictModel, parse, parse_field, warn_once
from tercet_gateway.http.common.history import RequestMessage
from tercet_gateway.http.messages.tools import AnthropicToolSet
from tercet_gateway.text.conversation import Attachment, ChatMessage, ImageSource, Part, ToolCall
from tercet_gateway.types.errors import quoted, unsupported

_SIGNATURE_PREFIX = "tercet:"
_BILLING = "x-anthropic-billing-header:"
"""Starts Claude Code's first block, which is dropped: it would keep sessions from sharing cached pages."""


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list[Json], FailFast(), BeforeValidator(_as_blocks)]


class TurnConfig(StrictModel):
    """The part of `output_config` that a system message can change."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class AnthropicMessage(RequestMessage):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()


class _TextBlock(LenientModel):
    """A `text` block."""

    text: str


class _DocumentSource(LenientModel):
    """The `source` of a `document` block."""

    type: str
    data: str = ""
    content: Blocks = Field(default_factory=list)


class _ImageSource(LenientModel):
    """The `source` of an `image` block."""

    type: str = ""
    data: str = ""


class _ImageTransformations(StrictModel):
    """What may be done to an image before the model sees it."""

    oversized_image: Literal["downsize", "error"] = "downsize"


class _ImageBlock(LenientModel):
    """An `image` block."""

    source: _ImageSource = _ImageSource()
    transformations: _ImageTransformations = _ImageTransformations()

    def read(self, param: str) -> ImageSource:
        if self.transformations.oversized_image == "error":
            field = f"{param}.transformations.oversized_image"
            raise unsupported(
                f"{field}: the model's processor scales images as it needs; send downsize", field
            )
        return ImageSource(f"data:;base64,{self.source.data}" if self.source.type == "base64" else "")


class _CitationsConfig(LenientModel):
    """Whether the output should cite a block."""

    enabled: bool = False


class _DocumentBlock(LenientModel):
    """A `document` block."""

    source: _DocumentSource
    title: str = ""
    context: str = ""


class _SearchResultBlock(LenientModel):
    """A `search_result` block."""

    source: str
    title: str
    content: list[_TextBlock] = Field(fail_fast=True)


class _ThinkingBlock(LenientModel):
    """A `thinking` or `redacted_thinking` block."""

    thinking: str = ""
    signature: str = ""


class _ToolUseBlock(LenientModel):
    """A `tool_use` block: an earlier call."""

    id: str
    name: str
    input: Json


class _ToolResultBlock(LenientModel):
    """A `tool_result` block."""

    tool_use_id: str
    content: Blocks = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _ChangedTool(LenientModel):
    """The tool in a `tool_addition` or `tool_removal` block."""

    type: Literal["tool_reference", "tool_definition"] = "tool_reference"
    name: str = ""
    definition: Json | None = None


class AnthropicHistory:
    """Turns content blocks into chat messages, and applies their tool changes to the tool set."""

    def __init__(self, tool_set: AnthropicToolSet, warnings: list[str]) -> None:
        self._tool_set = tool_set
        self._warnings = warnings
        self._messages: list[ChatMessage] = []
        self._from_claude_code = False

    def read(self, system: Sequence[Json], messages: Sequence[AnthropicMessage]) -> list[ChatMessage]:
        parts = self._all_parts(system, "system")
        instructions = [it for it in parts if not (isinstance(it, str) and it.startswith(_BILLING))]
        self._from_claude_code = instructions != parts
        self._add_system(instructions)
        last_user = max((index for index, it in enumerate(messages) if it.role == "user"), default=-1)
        for index, message in enumerate(messages):
            blocks = list(_typed_blocks(message.content, f"messages[{index}].content"))
            if attachments := message.read_added_fields(f"messages[{index}]", self._warnings):
                self._messages.append(ChatMessage(message.role, tuple(attachments)))
            if message.role == "user":
                self._add_user(blocks)
            elif message.role == "assistant":
                self._add_assistant(blocks)
            else:
                parts = list(self._system_parts(blocks))
                if message.clear_at == "never" or index > last_user:
                    self._add_system(parts)
        return self._messages

    def _add_system(self, parts: Sequence[Part]) -> None:
        if any(parts):
            self._messages.append(ChatMessage("system", tuple(parts)))

    def _system_parts(self, blocks: Sequence[tuple[str, Json, str]]) -> Iterator[Part]:
        for kind, block, param in blocks:
            if kind not in ("tool_addition", "tool_removal"):
                yield from self._parts(kind, block, param)
                continue
            tool = parse_field("tool", _ChangedTool, block, param)
            if kind == "tool_removal":
                self._tool_set.remove(tool.name)
            elif tool.definition is not None:
                self._tool_set.define(tool.definition, f"{param}.tool.definition")
            else:
                self._tool_set.add(tool.name)

    def _add_user(self, blocks: Sequence[tuple[str, Json, str]]) -> None:
        results = [self._tool_result(block, param) for kind, block, param in blocks if kind == "tool_result"]
        parts = [part for it in blocks if it[0] != "tool_result" for part in self._parts(*it)]
        if results and self._from_claude_code:  # It puts a PDF that a tool has read beside the result.
            parts = [
                it._replace(earlier=True) if isinstance(it, Attachment) and it.kind == "document" else it
                for it in parts
            ]
        self._messages += results
        if parts or not results:
            self._messages.append(ChatMessage("user", tuple(parts)))

    def _tool_result(self, block: Json, param: str) -> ChatMessage:
        result = parse(_ToolResultBlock, block, param)
        parts = self._all_parts(result.content, f"{param}.content", from_tool=True)
        if result.is_error or result.status == "failed":
            text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {text}")
        return ChatMessage("tool", tuple(parts), call_id=result.tool_use_id)

    def _add_assistant(self, blocks: Sequence[tuple[str, Json, str]]) -> None:
        parts, reasoning_texts, calls = list[Part](), [], []
        for kind, block, param in blocks:
            if kind == "tool_use":
                use = parse(_ToolUseBlock, block, param)
                calls.append(ToolCall(use.id, use.name, use.input))
            elif kind in ("thinking", "redacted_thinking"):
                thinking = parse(_ThinkingBlock, block, param)
                reasoning_texts.append(thinking.thinking or _reasoning_in(thinking.signature))
            elif kind.endswith(("_tool_use", "_tool_result")):
                warn_once(self._warnings, "the history's calls of hosted tools are left out")
            else:
                parts += self._parts(kind, block, param)
        reasoning = "\n".join(filter(None, reasoning_texts))
        self._messages.append(ChatMessage("assistant", tuple(parts), reasoning, tuple(calls)))

    def _all_parts(self, blocks: Sequence[Json], within: str, *, from_tool: bool = False) -> list[Part]:
        typed = _typed_blocks(blocks, within)
        return [part for it in typed for part in self._parts(*it, from_tool=from_tool)]

    def _parts(self, kind: str, block: Json, param: str, *, from_tool: bool = False) -> list[Part]:
        if kind == "text":
            return [parse(_TextBlock, block, param).text]
        citable = kind in ("document", "search_result")
        if citable and parse_field("citations", _CitationsConfig, block, param, _CitationsConfig()).enabled:
            message = f"{param}.citations: the model cannot cite its sources; leave citations out"
            raise unsupported(message, f"{param}.citations")
        if kind == "search_result":
            found = parse(_SearchResultBlock, block, param)
            return [found.title, found.source, *(it.text for it in found.content)]
        if kind == "document":
            document, body = parse(_DocumentBlock, block, param), [_attachment(kind, param)]
            if (source := document.source).type in ("text", "content"):
                inner = self._all_parts(source.content, f"{param}.source.content", from_tool=from_tool)
                body = [source.data, *inner]
            return list(filter(None, (document.title, document.context, *body)))
        if kind == "tool_reference" and from_tool:
            name = parse_field("tool_name", str, block, param)
            return [f"The tool {name} {'can now be called' if self._tool_set.load(name) else 'was removed'}."]
        if kind == "image":
            return [_attachment(kind, param, parse(_ImageBlock, block, param).read(param))]
        if kind != "container_upload" and not from_tool:
            message = f"{param}: a block of type {quoted(kind)} is not supported here; send text"
            raise unsupported(message, param)
        return [_attachment(kind, param)]


def _attachment(kind: str, param: str, image: ImageSource | None = None) -> Part:
    """Claude Code drops a file from its history and goes on, if the error names the block in this way."""
    path = param.replace("[", ".").replace("]", "")
    return Attachment(kind, param, f"{path}.{kind}:", image=image)


def with_recent_reasoning(messages: Sequence[ChatMessage], turns: int) -> list[ChatMessage]:
    """Drops the reasoning of all but the assistant's last `turns` turns. A turn spans its tool calls."""
    kept, ended = [], True
    for message in reversed(messages):
        if message.role == "assistant":
            turns -= ended
        if message.role != "tool":
            ended = message.role != "assistant"
        kept.append(message if turns >= 0 else replace(message, reasoning=""))
    return kept[::-1]


def _typed_blocks(blocks: Sequence[Json], within: str) -> Iterator[tuple[str, Json, str]]:
    """Yields each block's type, the block, and its path in the request."""
    for index, block in enumerate(blocks):
        param = f"{within}[{index}]"
        yield parse_field("type", str, block, param), block, param


def sign(reasoning: str) -> str:
    """Returns a thinking block's signature. It proves nothing, and only carries undisplayed reasoning."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def _reasoning_in(signature: str) -> str:
    """Another server's signature holds nothing that can be read here."""
    if signature.startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    return ""
