"""Parses a streamed answer into its record. No I/O: the client passes in bytes and their arrival time."""

from typing import Any

from pydantic_core import from_json

from tercet.bench.request import RequestRecord

MAX_EVENT_BYTES = 4 << 20


class StreamError(Exception):
    """A request failed. The message is the cause."""


def error_message(body: Any) -> str:
    """The message in an error object, wherever this server puts it."""
    while isinstance(body, dict):
        inner = body.get("error") or body.get("message") or body.get("detail")
        if not inner:
            break
        body = inner
    return str(body)


class CompletionStreamParser:
    """An incremental parser of one answer's server-sent events."""

    def __init__(self, record: RequestRecord) -> None:
        self.done = False
        self._record = record
        self._rest = b""
        self._after_cr = False
        self._data = b""
        self._kind = b""
        self._texts: list[str] = []
        self._finished: float | None = None

    def feed(self, data: bytes, now: float) -> None:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        if self._after_cr or b"\r" in data:
            self._after_cr = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif not line:
                self._dispatch(now)
            elif line.startswith(b"error:"):  # Older releases of llama-server.
                self._data, self._kind = line[6:], b"error"
            elif line.startswith(b"event:"):
                self._kind = line[6:].strip()
        if len(self._rest) + len(self._data) > MAX_EVENT_BYTES:
            raise StreamError(f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")

    def close(self, now: float) -> None:
        """Completes the record at the end of the body. Raises StreamError if the answer is incomplete."""
        record = self._record
        if self._rest.split() == [b"data:", b"[DONE]"]:
            self.done = True
        elif not self._rest:
            self._dispatch(now)
        if self._finished is None and not self.done:
            raise StreamError("the stream was cut off")
        if not record.has_usage:
            record.output_tokens = len(record.chunks)
        if not record.output_tokens:
            raise StreamError("the answer has no tokens")
        # Control tokens have no text, so the last tokens, or all of them, may show only as the finish.
        if not record.chunks:
            record.chunks.append(self._finished or now)
        record.last_token = max(record.chunks[-1], self._finished or 0.0)
        record.text = "".join(self._texts)

    def _dispatch(self, now: float) -> None:
        data, self._data = self._data, b""
        kind, self._kind = self._kind, b""
        if kind == b"ping" or (not data and kind != b"error"):
            return
        try:
            event = from_json(data)
        except ValueError:
            event = data.decode(errors="replace").strip()
        if kind == b"error":
            raise StreamError(f"error event: {error_message(event)}")
        if event == "[DONE]":
            self.done = True
        elif event:
            try:
                self._read(event, now)
            except (AttributeError, TypeError, ValueError, OverflowError):
                raise StreamError(f"not a completion chunk: {event}") from None

    def _read(self, event: Any, now: float) -> None:
        if event.get("error") or event.get("object") == "error":
            raise StreamError(f"error event: {error_message(event)}")
        record = self._record
        for choice in event.get("choices") or ():
            text = choice.get("text")
            delta = choice.get("delta") or {}
            if text := text or delta.get("content"):
                self._texts.append(str(text))
            if text or delta.get("reasoning_content") or delta.get("reasoning") or delta.get("tool_calls"):
                record.chunks.append(now)
            if reason := choice.get("finish_reason"):
                if reason in ("abort", "error"):
                    raise StreamError(f"the answer finished with '{reason}'")
                self._finished = now
        # A count of 0 is a placeholder from a server that does not count, or an answer that fails anyway.
        if (usage := event.get("usage")) and usage.get("completion_tokens"):
            record.has_usage = True
            record.output_tokens = int(usage["completion_tokens"])
            record.prompt_tokens = int(usage.get("prompt_tokens") or 0)
            record.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
