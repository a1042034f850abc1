"""Writes a completion that has `echo` and `logprobs`.

Such a reply can be tens of megabytes. It is written in slices, between which other streams get their turn.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from aiohttp import web

from tercet_gateway.http.common.body import dumps
from tercet_gateway.http.common.logprobs import completion_logprobs
from tercet_gateway.http.common.sse import SseWriter
from tercet_gateway.http.completions.reply import CompletionReply
from tercet_gateway.serving.request_output import CompletionDelta, RequestOutput
from tercet_gateway.text.output.processor import ScoredToken

_NO_LOGPROBS = f'"logprobs":{dumps(completion_logprobs(()))}'
"""No string in a reply can hold this, since its quotes would be escaped there."""


class ScoredEchoReply(CompletionReply):
    """The reply of `/v1/completions` in which each choice begins with its prompt's log probabilities."""

    async def to_text(self, deltas: Sequence[CompletionDelta], output: RequestOutput) -> str:
        """The whole reply as JSON."""
        outline = self.to_json([replace(delta, scored=[]) for delta in deltas], output)
        first, *others = dumps(outline).split(_NO_LOGPROBS)
        parts = [first]
        for delta, following in zip(deltas, others, strict=True):
            lists: dict[str, list[str]] = {}
            for scored in _all_scored(delta, output):
                for name, values in completion_logprobs(scored).items():
                    lists.setdefault(name, []).append(dumps(values)[1:-1])
                await asyncio.sleep(0)
            fields = ",".join(f'"{name}":[{",".join(items)}]' for name, items in lists.items())
            parts += ('"logprobs":{', fields, "}", following)
        return "".join(parts)

    async def stream(self, output: RequestOutput, stream: SseWriter) -> web.StreamResponse:
        """A choice's prompt is sent when its first token has come, and only as fast as the client reads."""
        echoed = set[int]()
        while True:
            deltas = await output.next_deltas()
            if output.error and not stream.started:
                raise output.error
            begun, ended = len(self._chunk_affixes), output.ended
            events = self.events([_after_prompt(delta, output) for delta in deltas], output)
            for choice in range(begun, len(self._chunk_affixes)):  # Choices must begin in order.
                stream.send(self.text_event(choice, ""))
            for choice in sorted({delta.choice for delta in deltas} - echoed):
                echoed.add(choice)
                for text, scored in _prompt_slices(choice, output):
                    stream.send(self._chunk(CompletionDelta(choice, [text], scored)))
                    await stream.flush()
                    await asyncio.sleep(0)
            stream.send(events)
            if ended:
                return await stream.close()
            await stream.flush()

    def _echo(self, choice: int, output: RequestOutput) -> str:
        return ""


def _prompt_slices(choice: int, output: RequestOutput) -> Iterator[tuple[str, list[ScoredToken]]]:
    logprobs = output.choices[choice].prompt_logprobs
    assert logprobs is not None
    return output.echoes[choice].slices(logprobs)


def _all_scored(delta: CompletionDelta, output: RequestOutput) -> Iterator[list[ScoredToken]]:
    for _, scored in _prompt_slices(delta.choice, output):
        yield scored
    if delta.scored:
        yield _after_prompt(delta, output).scored


def _after_prompt(delta: CompletionDelta, output: RequestOutput) -> CompletionDelta:
    """Offsets count from the start of the prompt."""
    start = len(output.echoes[delta.choice].text)
    return replace(delta, scored=[token._replace(offset=start + token.offset) for token in delta.scored])
