"""The fused back end against transformers, on tiny models with each feature that it declares.

Where a router's best experts are nearly tied, any rounding may choose another, and a tiny random model then
answers quite differently. So transformers is given the same experts, or every expert is chosen, or routing is
only in the last layer, where one token's choice affects no other token. The weights are ones that 8 bits hold
exactly, so int8 must agree as closely as bf16.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from tercet_core.errors import UnsupportedModelError
from tercet_core.models.backend_features import BUILT_IN_FEATURES
from tercet_core.models.engine_shape import read_shape
from tercet_proto.encodings import decode
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampling
from tercet_workers.backends.checkpoint import read_checkpoint
from tercet_workers.backends.fused import _native, loading
from workers.backends.conftest import SPECIAL_MODELS
from workers.backends.harness import (
    configure,
    logprobs_after,
    logprobs_throughout,
    open_backend,
    random_tokens,
    reference,
)
from workers.backends.routing import CLEAR_MARGIN, GivenExperts, hook_routers, logprobs_and_experts
from workers.backends.test_accuracy import TINY_TOLERANCE, assert_close
from workers.backends.test_int8 import on_a_grid, rewritten

# Around the windows, YaRN's original context, and where a window leaves a segment of attention.
LENGTHS = [1, 2, 21, 22, 40, 41, 65, 256, 257, 276, 277, 296, 400]

DENSE = ("linear-rope", "yarn", "smollm3", "granite", "mistral-window", "qwen2-window")
SPARSE = ("granitemoe", "mixtral", "qwen3-moe", "qwen3-moe-mixed")
EVERY_EXPERT = {name: ARCHITECTURE_MODELS[name] | {"num_experts_per_tok": 6} for name in SPARSE}
CONTINUOUS = {name: ARCHITECTURE_MODELS[name] for name in DENSE} | EVERY_EXPERT
ROUTED_LAST = {
    "granitemoe-routed": ARCHITECTURE_MODELS["granitemoe"] | {"num_hidden_layers": 1},
    "mixtral-routed": ARCHITECTURE_MODELS["mixtral"] | {"num_hidden_layers": 1, "num_experts_per_tok": 1},
    "qwen3-moe-routed": SPECIAL_MODELS["ragged-experts"] | {"mlp_only_layers": [0, 1]},
}
ROUTED = {f"{name}-throughout": ARCHITECTURE_MODELS[name] for name in SPARSE}
each_format = pytest.mark.parametrize("weights", ["bf16", "int8"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        drawn = write_checkpoint(tmp_path_factory.mktemp(name), **(CONTINUOUS | ROUTED_LAST | ROUTED)[name])
        return rewritten(drawn, tmp_path_factory.mktemp(name) / "model", on_a_grid)

    return write


@functools.cache
def expected_of(folder):
    tokens = random_tokens(folder, LENGTHS[-1])
    routed = []
    return tokens, transformers_logprobs(folder, tokens, lambda it: routed.append(it[0].numpy())), routed


def transformers_logprobs(folder, tokens, on_routing):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    hook_routers(model, on_routing)
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].double().log_softmax(-1).numpy()


@each_format
@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_prompt_in_chunks_agrees(folder_of, name, isa, weights):
    tokens, expected, _ = expected_of(folder := folder_of(name))
    ours = logprobs_after(open_backend(folder, isa, weights=weights), tokens, LENGTHS)
    assert_close(ours, expected[np.array(LENGTHS) - 1], **TINY_TOLERANCE)


@each_format
@pytest.mark.parametrize("name", ROUTED_LAST)
def test_every_token_with_a_clear_choice_of_experts_agrees(folder_of, name, isa, weights):
    tokens, expected, [logits] = expected_of(folder := folder_of(name))
    ranked, chosen = -np.sort(-logits), read_shape(folder).experts.chosen
    clear = (ranked[:, chosen - 1] - ranked[:, chosen] > CLEAR_MARGIN)[:128]
    ours = logprobs_throughout(open_backend(folder, isa, threads=2, weights=weights), tokens[:128])
    assert clear.sum() >= 20
    assert_close(ours[clear], expected[:128][clear], **TINY_TOLERANCE)


@each_format
@pytest.mark.parametrize("name", ROUTED)
def test_every_token_agrees_if_transformers_is_given_the_same_experts(folder_of, name, isa, weights):
    tokens, shape = random_tokens(folder := folder_of(name), 128), read_shape(folder)
    ours, experts = logprobs_and_experts(open_backend(folder, isa, weights=weights), tokens, shape)
    given = GivenExperts(experts, shape)
    assert_close(ours, transformers_logprobs(folder, tokens, given), **TINY_TOLERANCE)
    assert np.max(given.gaps) < CLEAR_MARGIN


def test_chosen_experts_exist_only_for_the_tokens_of_a_step(folder_of):
    dense, sparse = (open_backend(folder_of(it))._open() for it in ("granite", "mixtral"))
    assert _native.chosen_experts(dense, 0) == []
    for token in (-1, _native.MAX_STEP_TOKENS):
        with pytest.raises(ValueError, match="a step has no token"):
            _native.chosen_experts(sparse, token)


def test_the_tiny_models_have_every_feature_that_fused_declares(folder_of):
    features = {feature for name in CONTINUOUS for feature in read_shape(folder_of(name)).features}
    assert features == BUILT_IN_FEATURES["fused"] - {"quantised checkpoints"}


@pytest.mark.parametrize("name", ["yarn", "smollm3", "granitemoe"])
def test_pages_hold_the_keys_and_values_of_transformers(folder_of, name, isa):
    """No multiplier may be moved into the keys or values, since other back ends read them."""
    tokens = random_tokens(folder := folder_of(name), PAGE_TOKENS)
    backend = open_backend(folder, isa)
    backend.run([Row(tokens, 0, PAGE_TOKENS, [0])])
    _, kv = reference(folder, tokens, [PAGE_TOKENS])
    np.testing.assert_allclose(decode(backend.export_page(0), "bf16"), kv.ravel(), atol=0.25)


def test_of_tied_experts_the_lowest_are_chosen(folder_of, isa, tmp_path):
    """A router of zeros ties them all, so the others' weights may be anything."""

    def tied(name, matrix):
        return matrix.zero_() if name.endswith("gate.weight") else matrix

    def spoiled(name, matrix):
        return matrix.fill_(np.nan) if ".experts." in name and ".experts.0." not in name else matrix

    first = rewritten(folder_of("mixtral-routed"), tmp_path / "tied", tied)
    folders = first, rewritten(first, tmp_path / "spoiled", spoiled)
    plain, ours = (logprobs_throughout(open_backend(it, isa), random_tokens(it, 9)) for it in folders)
    assert np.isfinite(plain).all()
    assert ours.tobytes() == plain.tobytes()


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_token_that_is_no_number_spoils_no_other_row_of_its_experts(
    checkpoint, isa, weights, bad, tmp_path
):
    def spoil(name, matrix):
        return matrix.index_fill(0, torch.tensor([0]), bad) if "embed" in name else matrix

    folder = rewritten(checkpoint("ragged-experts"), tmp_path / "model", spoil)
    backend = open_backend(folder, isa, threads=2, weights=weights)
    good = Row(range(1, 31), 0, 30, [0], 30, Sampling(top_logprobs=2))
    assert backend.run([Row([0] * 9, 0, 9, [1], 9), good])[1:] == backend.run([good])


@pytest.mark.parametrize("changes", [{"chosen": 0}, {"chosen": 7}, {"count": 4097}, {"size": 2**24}])
def test_experts_beyond_the_limits_are_refused(folder_of, monkeypatch, changes):
    config = configure(folder_of("mixtral"))
    monkeypatch.setattr(loading, "read_checkpoint", lambda files, _: read_checkpoint(files, config.shape))
    shape = replace(config.shape, experts=replace(config.shape.experts, **changes))
    with pytest.raises(UnsupportedModelError, match="at most 4096 experts"):
        loading.load(replace(config, shape=shape))
