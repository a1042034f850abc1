"""Each way of storing a model gives the same weights, or is refused with the cause."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from tercet_core.errors import UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_workers.backends.checkpoint import read_checkpoint
from workers.backends.harness import logprobs_after, open_backend

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 48]}  # Most matrices end within a block.
MXFP4 = {"quant_method": "mxfp4"}
LATENT = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def write(name, **changes):
        return write_checkpoint(tmp_path_factory.mktemp(name), **ARCHITECTURE_MODELS[name] | changes)

    return write


def edited(folder, target, tensors, **config):
    """A copy of a model with other tensors and keys. A tensor of None is removed."""
    shutil.copytree(folder, target)
    file, settings = target / "model.safetensors", target / "config.json"
    save_file({name: it for name, it in (load_file(file) | tensors).items() if it is not None}, file)
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    return target


def weights(folder):
    return [
        (it.module, it.layer, it.expert, read(it.tensor).tobytes())
        for it in read_checkpoint([folder / "model.safetensors"], read_shape(folder))
    ]


def read(tensor):
    if len(tensor.shape) == 1:
        return tensor.floats()
    return np.concatenate([rows for _, rows in tensor.bf16_rows()])


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3-moe", "deepseek-v3"])
def test_experts_read_the_same_from_the_hubs_tensors_and_from_those_of_transformers_5(model, name):
    hub, held = model(name), model(name, hub_names=False)
    assert load_file(hub / "model.safetensors").keys() != load_file(held / "model.safetensors").keys()
    assert weights(hub) == weights(held)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3-moe-mixed", "deepseek-v3", "gpt-oss"])
def test_the_shape_counts_the_parameters_of_the_checkpoint(model, name):
    tensors = load_file(model(name) / "model.safetensors")
    matrices = [it for key, it in tensors.items() if it.dim() > 1 and not key.endswith("bias")]
    assert read_shape(model(name)).parameters == sum(it.numel() for it in matrices)


def test_only_the_stated_layers_for_multi_token_prediction_are_ignored(model, tmp_path):
    folder, extra = model("deepseek-v3"), {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    assert weights(edited(folder, tmp_path / "stated", extra, num_nextn_predict_layers=1)) == weights(folder)
    with pytest.raises(UnsupportedModelError, match=r"has the tensor model\.layers\.2\.eh_proj"):
        weights(edited(folder, tmp_path / "not stated", extra, num_nextn_predict_layers=0))


def as_fp8(folder):
    """Random FP8 matrices in place of the model's, and what PyTorch widens them to."""
    generator, stored, widened = torch.Generator().manual_seed(0), {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "_proj" in name:
            codes = torch.randint(256, tensor.shape, dtype=torch.uint8, generator=generator)
            codes = codes.where(codes & 0x7F != 0x7F, 0).view(torch.float8_e4m3fn)
            (rows, columns), block = tensor.shape, FP8["weight_block_size"]
            scales = torch.rand((-(-rows // block[0]), -(-columns // block[1])), generator=generator) / 300
            stored |= {name: codes, f"{name}_scale_inv": scales}
            widened[name] = (codes.float() * scales.kron(torch.ones(block))[:rows, :columns]).bfloat16()
    return stored, widened


def as_mxfp4(folder):
    """Random MXFP4 experts in place of the model's, and what transformers widens them to."""
    generator, stored, widened = torch.Generator().manual_seed(0), {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.dim() == 3:
            experts, inputs, outputs = tensor.shape
            blocks = experts, outputs, inputs // 32
            codes = torch.randint(256, (*blocks, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(119, 124, blocks, dtype=torch.uint8, generator=generator)
            stored |= {name: None, f"{name}_blocks": codes, f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(codes, scales)
    return stored, widened


@pytest.fixture
def quantised(model):
    """Gives a model, its quantised tensors, their widened values and the config's settings."""

    def make(method):
        if method == "fp8":
            return model("deepseek-v3"), *as_fp8(model("deepseek-v3")), FP8
        folder = model("gpt-oss", intermediate_size=96)
        return folder, *as_mxfp4(folder), MXFP4

    return make


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_quantised_checkpoint_is_the_model_that_it_widens_to(quantised, tmp_path, method):
    folder, stored, widened, settings = quantised(method)
    small = edited(folder, tmp_path / "small", stored, quantization_config=settings)
    wide = edited(folder, tmp_path / "wide", widened)
    assert weights(small) == weights(wide)
    assert read_shape(small).features - read_shape(wide).features == {"quantised checkpoints"}
    ours, theirs = (logprobs_after(open_backend(it, "torch"), [1, 2, 3], [3]) for it in (small, wide))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("fp8", {f"{LATENT}_scale_inv": None}, "lacks the tensor .*_scale_inv, which scales"),
        ("fp8", {f"{LATENT}_scale_inv": torch.ones(1)}, r"has shape \[1\], but config.json implies \[3, 2\]"),
        ("fp8", {LATENT: torch.ones(40, 64)}, "has the tensor .*_scale_inv"),
        ("fp8", {LATENT: torch.ones(1, 40, 64).to(torch.float8_e4m3fn)}, "is not one matrix"),
        ("fp8", {LATENT: torch.ones(40, 64).to(torch.float8_e5m2)}, "has dtype F8_E5M2"),
        ("mxfp4", {f"{DOWN}_scales": None}, "lacks the tensor .*_scales, which scales"),
        ("mxfp4", {f"{DOWN}_scales": torch.ones(6, 64, 3)}, "has dtype F32; use U8"),
        ("mxfp4", {f"{DOWN}_blocks": torch.ones(6, dtype=torch.uint8)}, r"_blocks .* has shape \[6\]"),
        ("mxfp4", {DOWN: torch.ones(6, 96, 64)}, "has the tensor .*down_proj_"),
    ],
)
def test_a_broken_quantised_checkpoint_is_refused(quantised, tmp_path, method, changes, message):
    folder, stored, _, settings = quantised(method)
    with pytest.raises(UnsupportedModelError, match=message):
        weights(edited(folder, tmp_path / "model", stored | changes, quantization_config=settings))


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_quantised_tensors_that_the_config_does_not_state_are_refused(quantised, tmp_path, method):
    folder, stored, _, _ = quantised(method)
    with pytest.raises(UnsupportedModelError, match=r"has dtype F8_E4M3|lacks the tensor .*experts"):
        weights(edited(folder, tmp_path / "model", stored))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "gpt-oss"])
@pytest.mark.parametrize("experts", [5, 7, 2**31 - 1])
def test_the_number_of_experts_must_be_the_checkpoints(model, tmp_path, name, experts):
    with pytest.raises(UnsupportedModelError, match=r"config\.json implies"):
        weights(edited(model(name), tmp_path / "model", {}, num_local_experts=experts))
