"""As much of the CUDA path as a CPU can test: the kernels, interpreted and compiled, and the GPU script."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from tercet_core.errors import TercetError
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_shape import derive_shape
from tercet_workers.backends.base import Row
from tercet_workers.backends.torch.batch import pack
from tercet_workers.backends.torch.cache import TorchKvCache
from tercet_workers.backends.torch.tiles import fit_tile

triton = pytest.importorskip("triton", reason="Triton is not installed; it exists only for Linux")

ROOT = Path(__file__).parents[3]
LLAMA_8B_LAYER = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""What one block may have, by compute capability."""
TENSOR_MEMORY_COLUMNS = 512


def python(*arguments, **variables):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_interpreted_kernels_agree_with_plain_pytorch(checkpoint):
    """The interpreter cannot multiply bf16."""
    cases = checkpoint("ragged"), "f32", checkpoint("qwen2-sharded"), "f16"
    python("-m", "workers.backends.schedules", *cases, TRITON_INTERPRET="1")


def test_the_interpreted_kernels_agree_on_windows_sinks_and_multipliers(tmp_path):
    """The schedule passes the windows, and only a model without experts has a step replayed."""
    models = {
        "gpt-oss": {"sliding_window": 5, "num_local_experts": 3, "num_experts_per_tok": 1},
        "granite": {"num_hidden_layers": 1},
        "mistral-window": {"sliding_window": 19, "num_hidden_layers": 1, "head_dim": 256},
    }
    folders = [write_checkpoint(tmp_path / it, **ARCHITECTURE_MODELS[it] | models[it]) for it in models]
    cases = [argument for folder in folders for argument in (folder, "f32")]
    python("-m", "workers.backends.schedules", *cases, TRITON_INTERPRET="1")


def test_the_gpu_script_runs_in_its_tiny_mode():
    lines = python(ROOT / "scripts/gpu_check.py", "--tiny", HF_HUB_OFFLINE="1").splitlines()
    assert sum(line.startswith("pass") for line in lines) == 3
    assert sum(", target " in line for line in lines) == 3


@pytest.fixture
def compiled(monkeypatch, tmp_path, capability):
    """Launching a kernel compiles it for that GPU instead, which needs none, and adds it to this list."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    def build(kernel, *arguments, grid, warmup, num_warps=4, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        types = {
            name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names
        }
        aligned = {
            (at,): [["tt.divisibility", 16]] for at, value in enumerate(arguments) if value is not None
        }
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        kernels.append(triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps}))

    kernels = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", build)
    return kernels


@pytest.mark.parametrize("capability", [90])
@pytest.mark.parametrize("kv_format", os.environ.get("TERCET_TEST_KV_FORMATS", "bf16").split())
def test_the_kernels_compile_for_an_h100(compiled, kv_format):
    from tercet_workers.backends.torch.triton_operators import TritonOperators

    shape, cpu = derive_shape(ModelConfig(LLAMA_8B_LAYER)), torch.device("cpu")
    kv = TorchKvCache(shape, 2, kv_format, cpu).layers[0]
    operators = TritonOperators(shape, kv.dtype, SHARED_KIB[90] << 10)
    batch = pack([Row([0, 0], 0, 2, [0]), Row([0], 0, 1, [1])], operators.tile_tokens).to(cpu)
    exact, rounded = torch.zeros(3, 4096), torch.zeros(3, 4096, dtype=torch.bfloat16)
    operators.add_and_norm(exact, rounded, exact[0])
    operators.rotate_and_store(rounded, exact[0], exact, batch.slots, kv)
    operators.attend(rounded, kv, batch, None, None)
    operators.attend(rounded, kv, batch, 128, exact[0])
    operators.activate(rounded)
    assert len(compiled) == 9
    assert all(kernel.asm["cubin"] for kernel in compiled)
    assert all("mma" in kernel.asm["ptx"] for kernel in compiled if kernel.name == "attend")


# Each GPU where it is short of memory. TERCET_TEST_ALL_TILES=1 tries all, for many minutes.
TILE_CASES = [(80, 256, 4, "f32"), (86, 256, 4, "bf16"), (89, 32, 4, "f32"), (90, 256, 4, "f32")]
TILE_CASES += [(100, 256, 4, "bf16"), (120, 128, 4, "f32")]
if os.environ.get("TERCET_TEST_ALL_TILES"):
    TILE_CASES = list(itertools.product(SHARED_KIB, (32, 64, 128, 256), (4, 32), ("bf16", "f16", "f32")))


@pytest.mark.parametrize(("capability", "head_size", "group", "kv_format"), TILE_CASES)
def test_attention_fits_each_gpus_shared_memory(compiled, capability, head_size, group, kv_format):
    from tercet_workers.backends.torch.triton_operators import TritonOperators

    heads = {"head_dim": head_size, "num_attention_heads": 64, "num_key_value_heads": 64 // group}
    shape, cpu = derive_shape(ModelConfig(LLAMA_8B_LAYER | heads)), torch.device("cpu")
    kv, limit = TorchKvCache(shape, 2, kv_format, cpu).layers[0], SHARED_KIB[capability] << 10
    operators = TritonOperators(shape, kv.dtype, limit)
    batch = pack([Row([0, 0], 0, 2, [0]), Row([0], 0, 1, [1])], operators.tile_tokens).to(cpu)
    operators.attend(torch.zeros(3, 1, dtype=torch.bfloat16), kv, batch, 128, torch.zeros(64))
    sizes = head_size, kv.element_size()
    bound = fit_tile(max(group, 16), *sizes, limit).shared_bytes(*sizes)
    assert max(kernel.metadata.shared for kernel in compiled) <= bound <= limit
    assert max(kernel.metadata.tmem_size or 0 for kernel in compiled) <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize("kib", sorted(set(SHARED_KIB.values())))
def test_common_heads_keep_the_largest_tile_and_those_that_cannot_fit_are_refused(kib):
    assert [fit_tile(16, width, 2, kib << 10) for width in (64, 128)] == [(128, 128), (128, 64)]
    with pytest.raises(TercetError, match=f"the GPU has {kib} KiB; set kvCache.format to bf16"):
        fit_tile(16, 1024, 4, kib << 10)
