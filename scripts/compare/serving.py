"""Decode and prefill through HTTP, with one Tercet worker that has both cores."""

from collections.abc import Callable, Iterator
from functools import partial

from compare import peer_settings
from compare.load import ServerSet
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.rounds import interleave, race
from compare.run import BenchRun, RowError
from tercet.bench.prompts import random_tokens
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.summary import summarize

PROMPT_TOKENS = 8
OUTPUT_TOKENS = 48
DEPTH = 2048
PREFILL_TOKENS = 512
_ENDING_TOKENS = 4
_ATTEMPTS = 4


def decode(run: BenchRun) -> Iterator[Measurement]:
    yield _one_stream(run, "Decode, 1 stream, bf16", Target(1.15), "bf16", "bf16")


def int8(run: BenchRun) -> Iterator[Measurement]:
    yield _one_stream(run, "Decode, 1 stream, int8", Target(1.5), "int8", "q8_0")


def _one_stream(run: BenchRun, work: str, target: Target, weights: str, gguf: str) -> Measurement:
    with ServerSet(run) as group:
        group.add_tercet(weights=weights)
        group.add_llama(peer_settings.LLAMA_ONE, gguf)
        group.warm_up()

        def rate(name: str) -> float:
            return decode_rate(name, lambda: group.uniform(name, 1, PROMPT_TOKENS, OUTPUT_TOKENS)[0])

        return raced(group, work, target, rate, run.rounds(7))


def depth(run: BenchRun) -> Iterator[Measurement]:
    """Each server reads the prompt once, and keeps it: only the tokens after the first are timed."""
    start = random_tokens("depth", DEPTH - _ENDING_TOKENS)
    with ServerSet(run) as group:
        group.add_tercet()
        group.add_llama(peer_settings.LLAMA_DEEP)
        for name in group.names:
            group.send(name, [BenchRequest(start, 2)])

        def rate(name: str) -> float:
            def once() -> RequestRecord:
                prompt = start + random_tokens(group.seed(name), _ENDING_TOKENS)
                return group.send(name, [BenchRequest(prompt, OUTPUT_TOKENS)], cached=True)[0]

            return decode_rate(name, once)

        yield raced(group, f"Decode, 1 stream, at depth {DEPTH:,}", Target(1.4), rate, run.rounds(5))


def streams(run: BenchRun) -> Iterator[Measurement]:
    for count, target in ((8, Target(1.7)), (32, Target(2))):
        with ServerSet(run) as group:
            group.add_tercet()
            group.add_llama(peer_settings.llama_streams(count))
            group.add_vllm()
            group.warm_up(count, 2)
            rate = partial(_total_rate, group, count)
            yield raced(group, f"Decode, {count} streams", target, rate, run.rounds(3))


def prefill(run: BenchRun) -> Iterator[Measurement]:
    """The prompt's tokens over the time to the first token. Each peer has a target of its own."""
    with ServerSet(run) as group:
        group.add_tercet()
        group.add_llama(peer_settings.LLAMA_ONE)
        llamas = group.names
        group.add_vllm()
        group.warm_up()

        def rate(name: str) -> float:
            (record,) = group.uniform(name, 1, PREFILL_TOKENS, 1)
            return PREFILL_TOKENS / (record.chunks[0] - record.sent)

        rounds = interleave({name: partial(rate, name) for name in group.names}, run.rounds(5), warm_up=False)
        work, details = f"Prefill, {PREFILL_TOKENS} tokens", group.details()
        yield against_best(work, "tokens/s", {it: rounds[it] for it in llamas}, Target(1.5), details=details)
        if vllm := {name: figures for name, figures in rounds.items() if name not in llamas}:
            yield against_best(work, "tokens/s", {TERCET: rounds[TERCET], **vllm}, Target(1), details=details)


def raced(
    group: ServerSet, work: str, target: Target | None, rate: Callable[[str], float], rounds: int
) -> Measurement:
    stayed, dropped = race({name: partial(rate, name) for name in group.names}, rounds, TERCET)
    return against_best(work, "tokens/s", stayed, target, details={"dropped": dropped, **group.details()})


def _total_rate(group: ServerSet, count: int, name: str) -> float:
    return summarize(group.uniform(name, count, PROMPT_TOKENS, OUTPUT_TOKENS)).tokens_per_second


def decode_rate(name: str, answer: Callable[[], RequestRecord]) -> float:
    """Leaves out the first token. An answer with tokens that have no text could hide when that came."""
    for _ in range(_ATTEMPTS):
        record = answer()
        if record.tpot and len(record.chunks) >= record.output_tokens - 1:
            return 1 / record.tpot
    raise RowError(f"{name} sent {len(record.chunks)} chunks for {record.output_tokens} tokens")
