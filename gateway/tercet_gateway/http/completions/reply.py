"""Writes a completion as one object or as a stream of chunks."""

import time
from collections.abc import Sequence
from dataclasses import replace
from json.encoder import encode_basestring_ascii
from typing import ClassVar

from tercet_core.runtime.tracing import reply_id
from tercet_gateway.http.common.body import Json, dumps
from tercet_gateway.http.common.errors import openai_error
from tercet_gateway.http.common.logprobs import chat_logprobs, completion_logprobs
from tercet_gateway.http.completions.request import ChatBody, CompletionBody
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.request_output import CompletionDelta, RequestOutput
from tercet_gateway.text.output.parser import ToolCallDelta
from tercet_gateway.text.output.processor import ScoredToken
from tercet_gateway.text.tools import new_call_id


class CompletionReply:
    """The reply of `/v1/completions`."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    _OPENING: ClassVar[Json | None] = None

    def __init__(self, body: ChatBody | CompletionBody, inference: InferenceRequest) -> None:
        service_tier = "flex" if inference.flex else None if body.service_tier == "auto" else "default"
        self._logprobs = inference.sampling.top_logprobs is not None
        self._include_usage = body.stream_options.include_usage
        self._head = {
            "id": reply_id(f"{self._ID_PREFIX}-"),
            "object": self._CHUNK_OBJECT,
            "created": int(time.time()),
            "model": body.model,
            **({"service_tier": service_tier} if service_tier else {}),
        }
        self._chunk_affixes: dict[int, tuple[str, str]] = {}
        """For each choice that has begun, what comes before and after the text in a chunk."""

    def to_json(self, deltas: Sequence[CompletionDelta], output: RequestOutput) -> Json:
        if output.echoes:
            deltas = [replace(it, parts=[output.echoes[it.choice].text, *it.parts]) for it in deltas]
        choices = [self._choice(delta, self._content(delta, streamed=False)) for delta in deltas]
        return {**self._head, "object": self._OBJECT, "choices": choices, **_totals(output)}

    def events(self, deltas: Sequence[CompletionDelta], output: RequestOutput) -> str:
        """Returns the events for these deltas, and the stream's last events if the output has ended."""
        complete = output.ended and not output.error
        events: list[str] = []
        for delta in deltas:
            # Choices begin in order, since the official client lists them as it meets them.
            for choice in range(len(self._chunk_affixes), delta.choice + 1):
                events += (self._begin(choice), self._echo(choice, output))
            if delta.scored or delta.reasoning or delta.calls:
                events.append(self._chunk(replace(delta, finish=None)))
            elif text := delta.text:
                events.append(self.text_event(delta.choice, text))
            if delta.finish:
                last = complete and delta is deltas[-1] and not self._include_usage
                extra = {"timings": output.timings()._asdict()} if last else {}
                events.append(self._chunk(CompletionDelta(delta.choice, finish=delta.finish), **extra))
        if complete:
            if self._include_usage:
                events.append(_event({**self._head, "choices": [], **_totals(output)}))
            events.append("data: [DONE]\n\n")
        elif output.error:  # Without [DONE], a client that ignores this still sees an unfinished stream.
            events.append(_event(openai_error(output.error)))
        return "".join(events)

    def text_event(self, choice: int, text: str) -> str:
        """This runs for every token, so it joins strings that `_begin` made in advance."""
        before, after = self._chunk_affixes[choice]
        return f"{before}{encode_basestring_ascii(text)}{after}"

    def _begin(self, choice: int) -> str:
        before, _, after = self._chunk(CompletionDelta(choice, ["\0"])).rpartition(dumps("\0"))
        self._chunk_affixes[choice] = before, after
        return self._wrap(self._choice(CompletionDelta(choice), self._OPENING)) if self._OPENING else ""

    def _echo(self, choice: int, output: RequestOutput) -> str:
        return self.text_event(choice, output.echoes[choice].text) if output.echoes else ""

    def _chunk(self, delta: CompletionDelta, **extra: object) -> str:
        return self._wrap(self._choice(delta, self._content(delta, streamed=True)), **extra)

    def _wrap(self, choice: Json, **extra: object) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return _event({**self._head, "choices": [choice], **usage, **extra})

    def _choice(self, delta: CompletionDelta, text: Json) -> Json:
        wanted = delta.scored or (self._logprobs and not self._chunk_affixes)
        logprobs = self._logprobs_json(delta.scored) if wanted else None
        return {"index": delta.choice, **text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _content(self, delta: CompletionDelta, *, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs_json(self, tokens: Sequence[ScoredToken]) -> Json:
        return completion_logprobs(tokens)


class ChatReply(CompletionReply):
    """The reply of `/v1/chat/completions`, whose choices hold a message in place of plain text."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _OPENING: ClassVar = {"delta": {"role": "assistant", "content": ""}}

    def _content(self, delta: CompletionDelta, *, streamed: bool) -> Json:
        optional = {"reasoning_content": delta.reasoning, "tool_calls": _calls(delta.calls)}
        present: Json = {name: value for name, value in optional.items() if value}
        if streamed:
            return {"delta": ({"content": delta.text} if delta.text else {}) | present}
        for call in present.get("tool_calls", ()):
            del call["index"]
        content = (delta.text or None) if delta.calls else delta.text
        return {"message": {"role": "assistant", "content": content, "refusal": None, **present}}

    def _logprobs_json(self, tokens: Sequence[ScoredToken]) -> Json:
        return {"content": chat_logprobs(tokens), "refusal": None}


def _calls(parts: Sequence[ToolCallDelta]) -> list[Json]:
    """One entry for each call, which has an id and a name if it begins here."""
    calls: dict[int, Json] = {}
    for part in parts:
        call = calls.setdefault(part.number, {"index": part.number, "function": {"arguments": ""}})
        call["function"]["arguments"] += part.arguments
        if part.name:
            call |= {"id": new_call_id(), "type": "function"}
            call["function"]["name"] = part.name
    return list(calls.values())


def _totals(output: RequestOutput) -> Json:
    prompt, cached, completion, reasoning = output.usage()
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        **({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {}),
    }
    return {"usage": usage, "timings": output.timings()._asdict()}


def _event(value: Json) -> str:
    return f"data: {dumps(value)}\n\n"
