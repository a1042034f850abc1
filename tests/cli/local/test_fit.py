"""What `tercet up` decides from a model's config.json, before it downloads the weights."""

import json

import pytest

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import TINY_CONFIG
from tercet.common.manifests import load_manifest
from tercet.local.models import fit_contexts
from tercet_core.errors import UnsupportedModelError
from tercet_core.resources.accelerator import builtin_accelerators

GIB = 1 << 30
# 32 KiB of KV for a token, so two workers with two contexts each need 16 GiB.
LONG = TINY_CONFIG | {"head_dim": 2048, "max_position_embeddings": 131_072, "model_type": "llama"}


@pytest.fixture
def fit(manifest, tmp_path):
    def contexts(memory, *models, configs=(LONG,), **spec):
        folders = [tmp_path / f"m{index}" for index in range(len(configs))]
        for folder, config in zip(folders, configs, strict=True):
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))
        specs = [{"name": it.name, "source": str(it), **own} for it, own in zip(folders, models, strict=True)]
        (pool,) = load_manifest(manifest(models=specs, **spec), local=True).pools
        return [
            it.max_context for it in fit_contexts(pool, builtin_accelerators(), folders, memory).spec.models
        ]

    return contexts


@pytest.mark.parametrize(("memory", "context"), [(18, None), (16, 65_536), (4, 16_384), (0.5, None)])
def test_an_unset_context_is_shortened_only_if_that_is_needed_and_helps(fit, capsys, memory, context):
    assert fit(memory * GIB, {}) == [context]
    assert (
        f"context of m0 does not fit in memory, so it is {context or 0:,}" in capsys.readouterr().err
    ) == (context is not None)


def test_a_stated_context_and_a_short_one_stay(fit):
    configs = LONG, LONG, LONG | {"max_position_embeddings": 2048}
    assert fit(18 * GIB, {"maxContext": 70_000}, {}, {}, configs=configs) == [70_000, 32_768, None]


def test_a_feature_that_the_back_end_lacks_is_refused_before_any_download(fit):
    config = TINY_CONFIG | ARCHITECTURE_MODELS["deepseek-v3"] | {"model_type": "deepseek_v3"}
    with pytest.raises(UnsupportedModelError, match=r"model m0: .*latent attention.*fused.*cpu-torch"):
        fit(GIB, {}, configs=[config])


@pytest.mark.parametrize(("quantised", "context"), [(True, 65_536), (False, None)])
def test_vllm_is_not_taken_to_widen_quantised_weights(fit, quantised, context):
    """At 16 bits, these weights would fit with no context."""
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config = LONG | {"vocab_size": 2**26} | (fp8 if quantised else {})
    assert fit(18 * GIB, {}, configs=[config], engine="vllm") == [context]
