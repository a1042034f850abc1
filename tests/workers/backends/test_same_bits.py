"""A sequence's results do not depend on the path: batch, chunks, threads, pages, layers or worker."""

import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tercet_core.models.engine_shape import read_shape
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampling
from workers.backends.harness import open_backend, pages_for, random_tokens

PAGES = 160
SAMPLING = Sampling(temperature=0.9, top_p=0.9, frequency_penalty=0.1, repetition_penalty=1.1, top_logprobs=3)


@dataclass
class Sequence:
    tokens: array
    sampling: Sampling
    pages: list
    done: int = 0

    def row(self, count, samples):
        end = self.done + count
        return Row(self.tokens, self.done, end, self.pages, samples, self.sampling, prompt_length=20)


def alone(backend, sequence):
    """The plainest path, one token a step: the sample after each position, and the full pages."""
    own = replace(sequence, pages=range(pages_for(len(sequence.tokens))))
    samples = [backend.run([replace(own, done=at).row(1, 1)])[0][0] for at in range(len(own.tokens))]
    return samples, [backend.export_page(page) for page in range(len(own.tokens) // PAGE_TOKENS)]


def dirty_backend(folder, isa, threads, weights):
    """Its pages start as NaNs, so that reading a position not yet written would show."""
    backend = open_backend(folder, isa, threads=threads, pages=PAGES, weights=weights)
    for page in range(PAGES):
        backend.import_page(page, b"\xff" * len(backend.export_page(page)))
    return backend


def run_in_parts(backend, rows, layers, rng):
    cut = rng.randrange(layers)
    if cut:
        assert backend.run(rows, range(cut)) == [[] for _ in rows]
    return backend.run(rows, range(cut, layers))


def migrate(old, new, sequences):
    """Only full pages travel, so the rest is computed again."""
    for sequence in sequences:
        sequence.done -= sequence.done % PAGE_TOKENS
        for page in sequence.pages[: sequence.done // PAGE_TOKENS]:
            new.import_page(page, old.export_page(page))
    return new


SEEDS = [*(("bf16", n) for n in range(4)), ("int8", 4), ("int8", 5)]


@pytest.mark.parametrize(
    ("name", "weights", "seed"),
    [
        *((name, *seed) for name in ("qwen2-sharded", "ragged") for seed in SEEDS),
        ("ragged-experts", "bf16", 6),
        ("ragged-experts", "int8", 7),
        ("ragged-window", "bf16", 8),
    ],
)
def test_any_schedule_gives_the_same_bits(checkpoint, name, isa, weights, seed):
    rng, folder = random.Random(seed), checkpoint(name)
    free = rng.sample(range(PAGES), PAGES)
    sequences = []
    for index, length in enumerate([rng.randint(520, 800), *(rng.randint(1, 300) for _ in range(8))]):
        pages = [free.pop() for _ in range(pages_for(length))]
        tokens = random_tokens(folder, length, rng.random())
        sequences.append(Sequence(tokens, replace(SAMPLING, seed=seed, choice=index), pages))
    plain = open_backend(folder, isa, weights=weights)
    expected = {id(sequence): alone(plain, sequence) for sequence in sequences}

    backend = dirty_backend(folder, isa, rng.randint(1, 5), weights)
    while waiting := [sequence for sequence in sequences if sequence.done < len(sequence.tokens)]:
        batch, rows = rng.sample(waiting, rng.randint(1, len(waiting))), []
        for sequence in batch:
            most = rng.choice([1, 1, 9, 40, backend.max_step_tokens // len(sequences)])
            count = rng.randint(1, min(most, len(sequence.tokens) - sequence.done))
            rows.append(sequence.row(count, rng.randint(0, min(count, 28))))
        if rng.random() < 0.2:
            drafts = [replace(row, tokens=row.tokens[: row.start] + row.tokens[::-1]) for row in rows]
            backend.run(drafts)  # All rejected.
        results = run_in_parts(backend, rows, read_shape(folder).layers, rng)
        for sequence, row, samples in zip(batch, rows, results, strict=True):
            assert samples == expected[id(sequence)][0][row.end - row.samples : row.end]
            sequence.done = row.end
        if rng.random() < 0.05:
            backend = migrate(backend, dirty_backend(folder, isa, rng.randint(1, 5), weights), waiting)
            sequences = waiting

    for sequence in sequences:
        pages = expected[id(sequence)][1]
        assert [backend.export_page(page) for page in sequence.pages[: len(pages)]] == pages


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_every_shape_of_tile_gives_the_same_bits(checkpoint, isa, weights):
    folder = checkpoint("ragged")
    backend = open_backend(folder, isa, threads=2, weights=weights)
    sequence = Sequence(random_tokens(folder, 110), SAMPLING, range(pages_for(110)))
    expected, _ = alone(backend, sequence)
    for count in range(1, 111):
        assert backend.run([sequence.row(count, count)]) == [expected[:count]]


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_the_largest_step_gives_the_same_bits(checkpoint, isa, weights):
    folder = checkpoint("ragged")
    backend = open_backend(folder, isa, threads=3, weights=weights)
    count, samples = backend.max_step_tokens, backend.max_step_samples
    sequence = Sequence(random_tokens(folder, count), SAMPLING, range(pages_for(count)))
    [together] = backend.run([sequence.row(count, samples)])
    assert together == alone(open_backend(folder, isa, weights=weights), sequence)[0][-samples:]


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_experts_with_several_blocks_of_tokens_give_the_same_bits(checkpoint, isa, weights):
    """Copies of one row choose the same experts, so each of those gets many tokens."""
    folder = checkpoint("ragged-experts")
    sequence = Sequence(random_tokens(folder, 4), SAMPLING, [0])
    expected, _ = alone(open_backend(folder, isa, weights=weights), sequence)
    for threads, copies in ((1, 97), (7, 256)):
        backend = open_backend(folder, isa, threads=threads, pages=copies, weights=weights)
        rows = [replace(sequence, pages=[page]).row(4, 1) for page in range(copies)]
        assert backend.run(rows) == [expected[-1:]] * copies


@pytest.mark.parametrize("name", ["ragged-experts", "ragged-window"])
def test_folded_pages_give_the_same_bits(checkpoint, name, isa):
    """As in KV overflow: before each layer runs, a few pages are loaded with that layer of all the others."""
    folder, full = checkpoint(name), 18
    layers, backend = read_shape(folder).layers, open_backend(folder, isa, threads=2)
    tokens = random_tokens(folder, full * PAGE_TOKENS + 5)
    expected = backend.run([Row(tokens, 0, len(tokens), range(full + 1), 5, SAMPLING)])
    stored = np.array([np.frombuffer(backend.export_page(page), np.uint8) for page in range(full)])
    table = [*(32 + number // layers for number in range(full)), 63]
    row = Row(tokens, full * PAGE_TOKENS, len(tokens), table, 5, SAMPLING, folded=full)
    for layer, parts in enumerate(np.split(stored, layers, axis=1)):
        for first in range(0, full, layers):
            backend.import_page(table[first], parts[first : first + layers].tobytes())
        results = backend.run([row], range(layer, layer + 1))
    assert results == expected


def test_imported_pages_are_what_attention_reads(checkpoint, isa):
    folder = checkpoint("llama")
    ours, theirs = random_tokens(folder, 33, seed=1), random_tokens(folder, 32, seed=2)
    backend = open_backend(folder, isa)
    sampling = Sampling(top_logprobs=5)
    own = backend.run([Row(ours, 0, 33, [0, 1], 1, sampling)])
    foreign = backend.run([Row(theirs + ours[32:], 0, 33, [2, 3], 1, sampling)])
    backend.import_page(0, memoryview(b"\0" + backend.export_page(2))[1:])  # At an odd address.
    assert backend.run([Row(ours, 32, 33, [0, 1], 1, sampling)]) == foreign != own


def test_other_pages_can_move_during_steps(checkpoint, isa):
    folder = checkpoint("ragged")
    backend = open_backend(folder, isa, threads=2)
    sequence = Sequence(random_tokens(folder, 200), SAMPLING, [])
    expected = alone(backend, sequence)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(alone, backend, sequence)
        while not running.done():
            data = random.Random(0).randbytes(len(expected[1][0]))
            backend.import_page(7, data)
            assert backend.export_page(7) == data
    assert running.result() == expected
