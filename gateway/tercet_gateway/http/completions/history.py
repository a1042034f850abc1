"""Reads a chat completion's `messages` as a conversation."""

from typing import Annotated, Literal

from pydantic import FailFast, Field

from tercet_gateway.http.common.body import LenientModel
from tercet_gateway.http.common.history import RequestMessage, read_parts
from tercet_gateway.text.conversation import Attachment, ChatMessage, Part, Role, ToolCall
from tercet_gateway.types.errors import invalid, quoted

_TEXT_FIELDS = {**dict.fromkeys(("text", "input_text", "output_text"), "text"), "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_REASONING_TEXT_FIELDS = ("text", "thinking", "reasoning", "content", "summary")


class _CalledFunction(LenientModel):
    """The function in an earlier call."""

    name: str
    arguments: str = "{}"


class _EarlierCall(LenientModel):
    """An entry of a message's `tool_calls`."""

    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction


class CompletionMessage(RequestMessage):
    """An entry of `messages`, in OpenAI's form or with what other servers and their clients add to it."""

    role: Role
    content: object = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[_EarlierCall], FailFast()] = Field(default_factory=list)
    tool_call_id: str | None = None
    # Earlier reasoning, as DeepSeek, vLLM, Ollama, LiteLLM and OpenRouter spell it.
    reasoning_content: object = None
    reasoning: object = None
    thinking: object = None
    thinking_blocks: object = None
    reasoning_details: object = None

    def read(self, param: str, warnings: list[str]) -> ChatMessage:
        attachments = self.read_added_fields(param, warnings)
        if self.role != "assistant":
            if self.content is None:
                raise invalid(f"a {self.role} message needs content", f"{param}.content")
            if self.tool_calls:
                raise invalid("only the assistant's messages can have tool_calls", f"{param}.tool_calls")
        content, reasoning_parts = self.content, []
        if self.role == "assistant" and isinstance(content, list):
            reasoning_parts = list(filter(_is_reasoning, content))
            content = [part for part in content if not _is_reasoning(part)]
        # Clients that send several spellings repeat the same text in each.
        spellings = self.reasoning_content, self.reasoning, self.thinking, reasoning_parts
        texts = map(_reasoning_text, (*spellings, self.thinking_blocks, self.reasoning_details))
        return ChatMessage(
            self.role,
            (*self._parts(content, param), *attachments),
            reasoning=next(filter(None, texts), "") if self.role == "assistant" else "",
            tool_calls=tuple(
                ToolCall.from_json(it.id, it.function.name, it.function.arguments) for it in self.tool_calls
            ),
            call_id=self.tool_call_id if self.role == "tool" else None,
            name=self.name,
        )

    def _parts(self, content: object, param: str) -> tuple[Part, ...]:
        where = f"{param}.content"
        parts = list(read_parts(content, _TEXT_FIELDS, where)) if content not in (None, "") else []
        for part in parts:
            if isinstance(part, Attachment) and part.noun is None:
                raise invalid(f"{where}: parts of type {quoted(part.kind)} are not supported", where)
        if self.refusal:
            parts.append(self.refusal)
        return tuple(parts)


def _is_reasoning(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _reasoning_text(value: object) -> str:
    """The text in a string, a block or a list of blocks. An encrypted block has none."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_reasoning_text, value)))
    if isinstance(value, dict):
        return next(filter(None, (_reasoning_text(value.get(key)) for key in _REASONING_TEXT_FIELDS)), "")
    return value if isinstance(value, str) else ""
