"""Writes a message as one object or as a stream of events."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tercet_core.runtime.tracing import reply_id
from tercet_gateway.agent.loop import LoopEnding
from tercet_gateway.agent.turn import GeneratedCall, LoopTotals
from tercet_gateway.http.common.body import Json, dumps
from tercet_gateway.http.messages.history import sign
from tercet_gateway.http.messages.request import MessageBody
from tercet_gateway.serving.request_output import TokenUsage
from tercet_gateway.text.output.processor import ScoredToken


@dataclass(slots=True)
class _OutputBlock:
    """A content block of the reply, with its text so far."""

    fields: Json
    parts: list[str] = field(default_factory=list)
    call: GeneratedCall | None = None

    def to_json(self) -> str:
        """A call's arguments stay as the model wrote them. Python cannot write back a number like 1e999."""
        return _with_raw(self.fields, "input", self.call.arguments) if self.call else dumps(self.fields)


class MessageReply:
    """The reply of `/v1/messages`, built from what the model's turn reports."""

    def __init__(self, body: MessageBody, send: Callable[[Json], None]) -> None:
        """Sends the first event. No worker has read the prompt yet, so it counts no tokens."""
        self._head = Json(id=reply_id("msg_"), type="message", role="assistant", model=body.model)
        self._max_tokens = body.max_tokens
        self._shows_thinking = body.thinking.display != "omitted"
        self._blocks: list[_OutputBlock] = []
        self._send = send
        empty: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None}
        send({"type": "message_start", "message": empty | {"usage": _usage(TokenUsage(0, 0, 0))}})

    def on_reasoning(self, text: str) -> None:
        self._text_block("thinking", signature="").parts.append(text)
        if self._shows_thinking:
            self._delta("thinking_delta", thinking=text)

    def on_text(self, text: str, scored: Sequence[ScoredToken]) -> None:
        self._text_block("text").parts.append(text)
        self._delta("text_delta", text=text)

    def on_call_start(self, call: GeneratedCall) -> None:
        fields = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": call.name}
        self._open(_OutputBlock(fields, call=call), input={})

    def on_call_delta(self, call: GeneratedCall, text: str) -> None:
        self._delta("input_json_delta", partial_json=text)

    def end(self, ending: LoopEnding, stop_string: str | None, totals: LoopTotals) -> None:
        self._close()
        reason = "tool_use" if ending == "tool_calls" else "stop_sequence" if stop_string else "end_turn"
        if ending == "length":
            limited = totals.usage.output_tokens >= self._max_tokens
            reason = "max_tokens" if limited else "model_context_window_exceeded"
        stop = {"stop_reason": reason, "stop_sequence": stop_string}
        counts = {"usage": _usage(totals.usage), "timings": totals.timings._asdict()}
        self._head |= stop | counts
        self._send({"type": "message_delta", "delta": stop, **counts})
        self._send({"type": "message_stop"})

    def to_json(self) -> str:
        """A call that was cut short is left out, so that no client runs it."""
        blocks = (block.to_json() for block in self._blocks if not block.call or block.call.complete)
        return _with_raw(self._head, "content", f"[{','.join(blocks)}]")

    def _text_block(self, kind: str, **more: str) -> _OutputBlock:
        if not self._blocks or self._blocks[-1].fields["type"] != kind:
            self._open(_OutputBlock({"type": kind, kind: "", **more}))
        return self._blocks[-1]

    def _open(self, block: _OutputBlock, **more: object) -> None:
        self._close()
        self._blocks.append(block)
        self._emit("content_block_start", content_block=block.fields | more)

    def _close(self) -> None:
        if not self._blocks:
            return
        fields, text = self._blocks[-1].fields, "".join(self._blocks[-1].parts)
        if fields["type"] == "text":
            fields["text"] = text
        elif fields["type"] == "thinking":
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            fields |= {"thinking": shown, "signature": sign(hidden)}
            self._delta("signature_delta", signature=fields["signature"])
        self._emit("content_block_stop")

    def _delta(self, kind: str, **fields: str) -> None:
        self._emit("content_block_delta", delta={"type": kind, **fields})

    def _emit(self, kind: str, **fields: object) -> None:
        self._send({"type": kind, "index": len(self._blocks) - 1, **fields})


def _with_raw(fields: Json, name: str, value: str) -> str:
    return f'{dumps(fields)[:-1]},"{name}":{value}}}'


def _usage(usage: TokenUsage) -> Json:
    """In this API the three input counts add up to the prompt. Cache writes count as plain input."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
