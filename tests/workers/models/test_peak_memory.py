"""A worker's real memory, under its largest steps, against the figure that its pod requests."""

import itertools
import json
import sys

import psutil
import pytest

from gateway.harness import http
from support.checkpoints import write_checkpoint
from support.processes import gateway, running, worker
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.sizing import plan_memory
from tercet_core.settings.process import ModelSettings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pods run on Linux")
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 8, "intermediate_size": 4096}


def grow_vocabulary(file, size):
    """Adds tokens of two and three characters, each with its merge."""
    tokenizer = json.loads(file.read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    letters = [token for token in vocabulary if len(token) == 1][:64]
    pairs = list(itertools.product(letters, letters))
    for left, right in [*pairs, *itertools.product(map("".join, pairs), letters)]:
        if len(vocabulary) < size and left + right not in vocabulary:
            vocabulary[left + right] = len(vocabulary)
            merges.append([left, right])
    file.write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"intermediate_size": 32_768}), ("mixtral", _EXPERTS), ("llama", {"vocab_size": 128_000})],
    ids=["a wide MLP", "experts", "a large vocabulary"],
)
def test_a_busy_worker_stays_within_its_planned_peak(tmp_path, family, config):
    write_checkpoint(tmp_path, family, max_position_embeddings=2048, **config)
    shape = read_shape(tmp_path)
    grow_vocabulary(tmp_path / "tokenizer.json", shape.vocabulary_size)
    models = [ModelSettings(name="m", source=str(tmp_path), weights="int8")]
    decode = worker("decode", models)
    with running(decode, front := gateway([], [decode], models, tpot_slo_seconds=60)):
        for prompt, fields in (([5] * 2000, {}), ([[5]] * 64, {"top_p": 0.99, "presence_penalty": 1})):
            body = {"model": "m", "prompt": prompt, "max_tokens": 3, **fields}
            assert http.post(f"{front.url}/v1/completions", json=body, timeout=60).status_code == 200
        used = psutil.Process(decode.popen.pid).memory_info().rss
    plan = plan_memory(decode.settings, [shape])
    assert plan.total_bytes < used <= plan.peak_bytes
