"""The torch back end against transformers, on tiny models with each feature that a shape can have."""

import functools
import json
import shutil
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
import transformers

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from tercet_core.models.engine_shape import read_shape
from tercet_core.shape import Feature
from tercet_proto.encodings import decode
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row
from tercet_workers.backends.checkpoint import read_checkpoint
from tercet_workers.backends.torch import loading
from tercet_workers.backends.torch.plain_operators import PlainOperators
from workers.backends.harness import by_token, configure, logprobs_after, open_backend, random_tokens
from workers.backends.schedules import EVERYTHING, check_schedule
from workers.backends.test_accuracy import TINY_TOLERANCE, assert_close

# Around the windows of 21 and 40 and YaRN's original context of 64. The last chunk has several tiles.
LENGTHS = [1, 2, 21, 22, 40, 41, 42, 64, 65, 97, 98, 400]
EXACT = 0.001
each_model = pytest.mark.parametrize("name", ARCHITECTURE_MODELS)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a model's folder and tokens, and transformers' log probabilities and cache for them."""

    @functools.cache
    def make(name):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), **ARCHITECTURE_MODELS[name])
        tokens = random_tokens(folder, LENGTHS[-1])
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        cache = transformers.DynamicCache()  # Given no config, it keeps what has left a window.
        with torch.no_grad():
            logits = model(torch.tensor([list(tokens)]), cache=cache).logits[0]
        return folder, tokens, logits.double().log_softmax(-1).numpy()[np.array(LENGTHS) - 1], cache

    return make


@each_model
def test_a_prompt_in_chunks_agrees(case, name):
    folder, tokens, expected, _ = case(name)
    exact = logprobs_after(open_backend(folder, "torch", kv_format="f32"), tokens, LENGTHS)
    np.testing.assert_allclose(exact, expected, atol=EXACT)
    assert_close(logprobs_after(open_backend(folder, "torch"), tokens, LENGTHS), expected, **TINY_TOLERANCE)


@pytest.mark.parametrize("name", ["granitemoe", "deepseek-v3", "gpt-oss"])
def test_computing_in_bf16_as_on_a_gpu_agrees(case, name):
    folder, tokens, expected, _ = case(name)
    target = loading.TorchTarget("test", torch.device("cpu"), torch.bfloat16, PlainOperators, 1024)
    ours = logprobs_after(loading.assemble(configure(folder), target), tokens, LENGTHS[:-1])
    assert_close(ours, expected[:-1], **TINY_TOLERANCE)


@each_model
def test_pages_hold_what_transformers_caches_and_another_back_end_continues_from_them(case, name):
    folder, tokens, expected, cache = case(name)
    sender, receiver = (open_backend(folder, "torch", kv_format="f32") for _ in range(2))
    sender.run([Row(tokens, 0, 3 * PAGE_TOKENS, [0, 1, 2])])
    for page in range(3):
        data = sender.export_page(page)
        parts = [(it.keys, it.values) for it in cache.layers]
        if read_shape(folder).latent:  # transformers keeps the latent as keys and the rotary part as values.
            parts = [[torch.cat(layer, dim=-1)] for layer in parts]
        theirs = np.array(parts)[..., page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS, :]
        assert len(data) == read_shape(folder).kv_spec.page_bytes("f32")
        np.testing.assert_allclose(decode(data, "f32"), theirs.ravel(), atol=EXACT)
        receiver.import_page(9 - page, data)
    [samples] = receiver.run([Row(tokens, 96, 98, [9, 8, 7, 6], 2, EVERYTHING)])
    np.testing.assert_allclose([*map(by_token, samples)], expected[-3:-1], atol=EXACT)


@each_model
def test_batches_agree_with_each_sequence_alone_and_only_fixed_steps_are_replayed(case, name):
    folder = case(name)[0]
    schedule = [(45, 2, 0, 17), (1, 1, 1, 1), (20, 0, 50, 1), (1, 1, 1, 0)]
    replayed = check_schedule(folder, PlainOperators, "f32", schedule)
    assert replayed == (0 if read_shape(folder).experts else 2)


def changed(value, path, new):
    first, _, rest = path.partition(".")
    return replace(value, **{first: changed(getattr(value, first), rest, new) if rest else new})


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("linear-rope", "rope_scaling", None),
        ("yarn", "rope_scaling.factor", 1),
        ("yarn", "rope_scaling.attention_factor", 1),
        ("smollm3", "layers_without_rope", frozenset()),
        ("granite", "attention_multiplier", None),
        ("granite", "embedding_multiplier", 1),
        ("granite", "residual_multiplier", 1),
        ("granite", "logits_divisor", 1),
        ("granitemoe", "experts.chosen", 2),
        ("mixtral", "experts.normalised", False),
        ("qwen3-moe-mixed", "experts.normalised", True),
        ("mistral-window", "sliding_window", 41),
        ("qwen2-window", "sliding_window", 20),
        ("qwen2-window", "layers_without_window", frozenset()),
        ("deepseek-v3", "attention_multiplier", None),
        ("deepseek-v3", "rope_scaling.attention_factor", 1),
        ("deepseek-v3", "latent.interleaved", False),
        ("deepseek-v3", "experts.shared_size", 0),
        ("deepseek-v3", "experts.grouped_routing", None),
        ("deepseek-v3", "experts.grouped_routing.chosen_groups", 4),
        ("deepseek-v3", "experts.grouped_routing.scale", 1),
        ("gpt-oss", "attention_sinks", False),
        ("gpt-oss", "sliding_window", None),
        ("gpt-oss", "experts.activation.limit", 100),
        ("gpt-oss", "experts.activation.alpha", 1),
    ],
)
def test_the_tiny_models_would_show_a_feature_that_was_left_out(case, monkeypatch, name, path, value):
    folder, tokens, expected, _ = case(name)
    config = configure(folder, kv_format="f32")
    monkeypatch.setattr(loading, "read_checkpoint", lambda files, _: read_checkpoint(files, config.shape))
    backend = loading.load(replace(config, shape=changed(config.shape, path, value)))
    with pytest.raises(AssertionError):
        assert_close(logprobs_after(backend, tokens, LENGTHS[:-1]), expected[:-1], **TINY_TOLERANCE)


def test_the_tiny_models_have_every_feature(case):
    shapes = [read_shape(case(name)[0]) for name in ARCHITECTURE_MODELS]
    missing = set(get_args(Feature)).difference(*(shape.features for shape in shapes))
    assert missing == {"quantised checkpoints"}  # test_checkpoint_layouts.py has those.


def test_kimi_k2_is_deepseek_v3_by_another_name(case, tmp_path):
    folder, tokens, expected, _ = case("deepseek-v3")
    config = shutil.copytree(folder, tmp_path / "kimi") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "kimi_k2"}))
    ours = logprobs_after(open_backend(config.parent, "torch", kv_format="f32"), tokens, LENGTHS[:3])
    np.testing.assert_allclose(ours, expected[:3], atol=EXACT)
