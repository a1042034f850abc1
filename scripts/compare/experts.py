"""Decode and prefill of a mixture of experts, through HTTP, beside llama.cpp.

A step's cost depends on how many different experts its tokens choose. Random tokens lead to answers that
repeat themselves and each other, so prompts here are passages of Tercet's manual and source. Each stream has
its own, and every server gets the same ones.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from compare import peer_settings
from compare.load import ServerSet
from compare.measurement import Measurement, Target
from compare.run import BenchRun, RowError
from compare.serving import OUTPUT_TOKENS, PREFILL_TOKENS, PROMPT_TOKENS, decode_rate, raced
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.summary import summarize
from tercet_proto.keys import PAGE_TOKENS

STREAMS = 8
_WARM_UP_TOKENS = 128  # Enough to read nearly every expert once.
_ROOT = Path(__file__).parents[2]
_TEXTS = ("docs/**/*.md", "core/**/*.py")


def passages(tokens: Sequence[int], length: int) -> list[Sequence[int]]:
    """Pieces of a text in a fixed random order. No two begin with the same page, so none is found cached."""
    pieces = (tokens[at : at + length] for at in range(0, len(tokens) - length + 1, length))
    distinct = list({tuple(piece[:PAGE_TOKENS]): piece for piece in pieces}.values())
    random.Random(0).shuffle(distinct)
    return distinct


class TextLoad:
    """Sends each server the same passages in the same order, and gives the rate of each round."""

    def __init__(self, group: ServerSet, tokens: Sequence[int], length: int) -> None:
        self._group = group
        self._left = {name: iter(passages(tokens, length)) for name in group.names}

    def one_stream(self, name: str) -> float:
        return decode_rate(name, lambda: self._send(name, 1, OUTPUT_TOKENS)[0])

    def streams(self, name: str) -> float:
        return summarize(self._send(name, STREAMS, OUTPUT_TOKENS)).tokens_per_second

    def prefill(self, name: str) -> float:
        """Timed to the end of the reply, since its one token may have no text."""
        (record,) = self._send(name, 1, 1)
        assert record.ended is not None
        return record.prompt_tokens / (record.ended - record.sent)

    def _send(self, name: str, count: int, output_tokens: int) -> list[RequestRecord]:
        requests = [BenchRequest(prompt, output_tokens) for prompt in islice(self._left[name], count)]
        if len(requests) < count:
            raise RowError("the text has too few passages for so many rounds")
        return self._group.send(name, requests)


def measure(run: BenchRun) -> Iterator[Measurement]:
    text = "\n\n".join(path.read_text() for pattern in _TEXTS for path in sorted(_ROOT.glob(pattern)))
    tokens = Tokenizer.from_file(str(run.folder / "tokenizer.json")).encode(text).ids
    for weights, gguf, one, many in (("bf16", "bf16", Target(1), Target(1.5)), ("int8", "q8_0", None, None)):
        with ServerSet(run) as group:
            group.add_tercet(weights=weights)
            group.add_llama(peer_settings.LLAMA_ONE, gguf)
            group.warm_up(1, _WARM_UP_TOKENS)
            rate = TextLoad(group, tokens, PROMPT_TOKENS).one_stream
            yield raced(group, f"Decode, 1 stream, {weights}", one, rate, run.rounds(7))
            rate = TextLoad(group, tokens, PREFILL_TOKENS).prefill
            yield raced(group, f"Prefill, {PREFILL_TOKENS} tokens, {weights}", one, rate, run.rounds(5))
        with ServerSet(run) as group:
            group.add_tercet(weights=weights)
            group.add_llama(peer_settings.llama_streams(STREAMS), gguf)
            group.warm_up(STREAMS, _WARM_UP_TOKENS // STREAMS)
            rate = TextLoad(group, tokens, PROMPT_TOKENS).streams
            yield raced(group, f"Decode, {STREAMS} streams, {weights}", many, rate, run.rounds(5))
