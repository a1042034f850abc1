"""A call that breaks a limit raises an error that names it, and changes nothing."""

import math
import random
from dataclasses import replace

import pytest

from tercet_core.errors import NotEnoughMemoryError, TercetError
from tercet_workers.backends.base import Row, Sampling
from workers.backends.harness import open_backend

TOKENS = [7] * 1200
GOOD = Row(TOKENS, 0, 40, range(40), 1)


@pytest.fixture(params=["", "torch"], ids=["fused", "torch"])
def kind(request):
    return request.param


@pytest.fixture
def backend(checkpoint, kind):
    return open_backend(checkpoint("llama"), kind, threads=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": -1}, "from position -1"),
        ({"start": 40}, "from position 40 to 40"),
        ({"start": 1100, "end": 1101}, "past the context of 1100"),
        ({"end": 1024}, "over 1024 tokens"),
        ({"end": 2**40}, "out of range"),
        ({"tokens": [7] * 39}, "too few tokens"),
        ({"tokens": [320] * 40}, "token 320"),
        ({"tokens": [-1] * 40}, "token -1"),
        ({"tokens": [2**31] * 40}, "out of range"),
        ({"tokens": [999, *TOKENS], "start": 1, "sampling": Sampling(presence_penalty=1)}, "token 999"),
        ({"pages": [0]}, "too few pages"),
        ({"pages": [0, 64]}, "page 64"),
        ({"pages": [-1, 0]}, "page -1"),
        ({"samples": 41}, "41 samples"),
        ({"samples": -1}, "-1 samples"),
        ({"end": 300, "samples": 256}, "over 256 samples"),
        ({"masks": [None, None]}, "2 masks"),
        ({"masks": [b"\xff" * 39]}, "needs 40"),
        ({"masks": [bytes(40) + b"\xff"]}, "allows no token"),
        ({"sampling": Sampling(temperature=-1)}, "temperature"),
        ({"sampling": Sampling(temperature=math.nan)}, "temperature"),
        ({"sampling": Sampling(top_p=1.5)}, "top_p"),
        ({"sampling": Sampling(min_p=math.nan)}, "min_p"),
        ({"sampling": Sampling(top_k=-1)}, "top_k"),
        ({"sampling": Sampling(presence_penalty=math.inf)}, "presence_penalty"),
        ({"sampling": Sampling(frequency_penalty=math.nan)}, "frequency_penalty"),
        ({"sampling": Sampling(repetition_penalty=0)}, "repetition_penalty"),
        ({"sampling": Sampling(logit_bias={320: 1})}, "logit_bias token 320"),
        ({"sampling": Sampling(top_logprobs=-1)}, "top_logprobs"),
    ],
)
def test_a_bad_row_stops_the_step_before_it_writes(backend, change, message):
    with pytest.raises(ValueError, match=message):
        backend.run([replace(GOOD, pages=[50, 51]), replace(GOOD, **change)])
    assert not any(backend.export_page(50))
    assert len(backend.run([GOOD])[0]) == 1


def test_random_rows_run_or_are_refused(backend, kind):
    rng, outcomes = random.Random(0), set()

    def number(usual):
        return (
            usual
            if rng.random() < 0.9
            else rng.choice([-(2**31), -1, 0, 32, 64, 320, 1100, 2**31 - 1, 2**63])
        )

    for _ in range(300 if kind == "torch" else 1500):
        start = rng.randrange(1100)
        sampling = Sampling(1, top_k=number(3), seed=number(0), presence_penalty=1, top_logprobs=number(1))
        pages = [number(1), *range(number(40) % 64)]
        row = Row(
            [number(1), *TOKENS], number(start), number(start + 2), pages, number(1), sampling, number(9)
        )
        try:
            [samples] = backend.run([row])
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("ran")
            assert len(samples) == row.samples
            assert all(0 <= sampled.token < 320 for sampled in samples)
    assert outcomes == {"ran", "refused"}


def test_a_step_may_be_empty(backend):
    assert backend.run([]) == []


@pytest.mark.parametrize("layers", [range(0), range(3), range(-1, 2), range(0, 2, 2), range(1, 2)])
def test_layers_run_in_order_from_the_first(backend, layers):
    with pytest.raises(ValueError, match="layers"):
        backend.run([GOOD], layers)


@pytest.mark.parametrize("kind", [""], ids=["fused"])
def test_later_layers_need_the_same_rows(backend):
    backend.run([GOOD], range(1))
    with pytest.raises(ValueError, match="layers before 1"):
        backend.run([replace(GOOD, end=41)], range(1, 2))


@pytest.mark.parametrize("page", [-1, 64, 2**32, 2**70])
def test_a_page_must_exist(backend, page):
    with pytest.raises(ValueError, match="page"):
        backend.export_page(page)
    with pytest.raises(ValueError, match="page"):
        backend.import_page(page, backend.export_page(0))


@pytest.mark.parametrize("size", [0, 8191, 8193])
def test_a_page_must_be_whole(backend, size):
    with pytest.raises(ValueError, match=f"8192 bytes, not {size}"):
        backend.import_page(0, bytes(size))


def test_a_closed_back_end_says_so(backend):
    backend.close()
    backend.close()
    with pytest.raises(RuntimeError, match="closed"):
        backend.run([GOOD])


def test_an_unknown_instruction_set_lists_the_known(checkpoint):
    with pytest.raises(TercetError, match=r"TERCET_ISA is 'sse9'.*portable"):
        open_backend(checkpoint("llama"), "sse9")


def test_a_cache_too_large_to_allocate_names_the_setting(checkpoint, kind):
    with pytest.raises(NotEnoughMemoryError, match=r"kvCache\.hot\.size"):
        open_backend(checkpoint("llama"), kind, pages=2**40)


@pytest.mark.parametrize(("kind", "kv_format"), [("", "f16"), ("", "f32"), ("torch", "int4")])
def test_a_format_that_the_back_end_cannot_hold_is_named(checkpoint, kind, kv_format):
    with pytest.raises(TercetError, match=rf"kvCache\.format is {kv_format}, but .* bf16"):
        open_backend(checkpoint("llama"), kind, kv_format=kv_format)
