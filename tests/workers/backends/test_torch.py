"""What is the torch back end's own: cache formats, the buffers that graphs replay, and the lack of a GPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tercet_core.errors import TercetError
from tercet_proto.encodings import decode
from tercet_workers.backends.base import Row
from tercet_workers.backends.torch.backend import _wait_for
from tercet_workers.backends.torch.loading import load_cuda, warm_up
from tercet_workers.backends.torch.plain_operators import PlainOperators
from workers.backends.harness import configure, logprobs_after, open_backend, random_tokens, reference
from workers.backends.schedules import check_schedule


@pytest.mark.parametrize(("kv_format", "tolerance"), [("bf16", 0.15), ("f16", 0.02), ("f32", 0.0005)])
def test_a_wider_cache_comes_closer_to_transformers(checkpoint, kv_format, tolerance):
    folder = checkpoint("qwen2-sharded")
    tokens, lengths = random_tokens(folder, 64), [15, 16, 17, 63, 64]
    expected, kv = reference(folder, tokens, lengths)
    backend = open_backend(folder, "torch", kv_format=kv_format)
    assert backend.kv_format == kv_format
    np.testing.assert_allclose(logprobs_after(backend, tokens, lengths), expected, atol=tolerance)
    np.testing.assert_allclose(
        decode(backend.export_page(0), kv_format), kv[..., 32:, :].ravel(), atol=tolerance
    )


@pytest.mark.parametrize(("seed", "kv_format"), list(enumerate(["bf16", "f16", "f32", "f32"])))
def test_any_schedule_of_steps_and_replays_agrees(checkpoint, seed, kv_format):
    rng = random.Random(seed)
    schedule = [[rng.randint(1, 20) for _ in range(5)]]
    for _ in range(12):
        counts = rng.choice([[0, 1, 1], [0, 1, 2, 15]])
        schedule.append([1, *rng.choices(counts, k=4)])
    replayed = check_schedule(checkpoint("ragged"), PlainOperators, kv_format, schedule, seed)
    assert replayed == sum(max(counts) == 1 for counts in schedule) > 0


def test_pages_move_unchanged_during_steps(checkpoint):
    folder = checkpoint("ragged")
    backend, tokens = open_backend(folder, "torch"), random_tokens(folder, 200)
    expected = logprobs_after(backend, tokens, range(190, 200))
    data = random.Random(0).randbytes(len(backend.export_page(7)))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(logprobs_after, backend, tokens, range(190, 200))
        for _ in range(50):
            backend.import_page(7, memoryview(b"\0" + data)[1:])  # At an odd address.
            assert backend.export_page(7) == data
    np.testing.assert_array_equal(running.result(), expected)


@pytest.mark.parametrize("context", [1, 33])
def test_warming_up_fits_the_smallest_cache_and_leaves_it_blank(checkpoint, context):
    settings = {"pages": 1, "context": context}
    backend = open_backend(checkpoint("llama"), "torch", **settings)
    warm_up(backend, configure(checkpoint("llama"), **settings))
    assert not any(backend.export_page(0))
    assert len(backend.run([Row([5], 0, 1, [0], 1)])[0]) == 1


def test_a_failed_step_waits_for_the_device_and_the_next_one_runs(checkpoint, monkeypatch):
    backend, waits = open_backend(checkpoint("llama"), "torch"), []
    monkeypatch.setattr("tercet_workers.backends.torch.backend._wait_for", waits.append)
    with monkeypatch.context() as patch:
        patch.setattr(PlainOperators, "attend", Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            backend.run([Row([5], 0, 1, [0], 1)])
    assert len(waits) == 1
    assert len(backend.run([Row([5], 0, 1, [0], 1)])[0]) == 1


def test_a_lost_gpu_ends_the_process(monkeypatch):
    stream = Mock(synchronize=Mock(side_effect=RuntimeError("uncorrectable ECC error")))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    with pytest.raises(SystemExit, match=r"GPU has failed.*ECC"):
        _wait_for(torch.device("cuda"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_cuda_is_refused(checkpoint):
    with pytest.raises(TercetError, match="torch-cuda back end needs a GPU"):
        load_cuda(configure(checkpoint("llama")))
