"""A checkpoint loads as it was meant, or is refused with the cause."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_workers.backends.checkpoint import read_checkpoint
from workers.backends.harness import logprobs_after, open_backend

EMBEDDING, OUTPUT, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("mistral-f32"), tmp_path / "modèle 1")


@pytest.fixture
def file(folder):
    return folder / "model.safetensors"


def edit_tensors(file, changes):
    tensors = load_file(file) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def answer(folder):
    return logprobs_after(open_backend(folder), [1, 2, 3], [3]).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({OUTPUT: None}, f"lacks the tensor {OUTPUT}"),
        ({NORM: np.ones(65, "f4")}, r"shape \[65\], but config.json implies \[64\]"),
        ({NORM: np.ones(64, "i1")}, "dtype I8"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(64, "f4")}, r"q_proj\.bias, which a mistral model"),
    ],
)
def test_tensors_must_be_those_of_the_config(folder, file, changes, message):
    edit_tensors(file, changes)
    with pytest.raises(UnsupportedModelError, match=message):
        open_backend(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 2**31 - 1}, "num_hidden_layers in config.json must be 4096 or less"),
        ({"vocab_size": 2**31 - 1}, "config.json implies"),
        ({"tie_word_embeddings": True}, f"{OUTPUT} differs"),
    ],
)
def test_the_config_must_be_that_of_the_tensors(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UnsupportedModelError, match=message):
        open_backend(folder)


@pytest.mark.parametrize("dropped", [EMBEDDING, OUTPUT, None])
def test_tied_embeddings_may_be_saved_under_either_name_or_both(folder, file, dropped):
    edit_tensors(file, {OUTPUT: load_file(file)[EMBEDDING]})
    expected = answer(folder)
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(file, {dropped: None})
    assert answer(folder) == expected


def test_saved_rope_frequencies_are_ignored(folder, file):
    expected = answer(folder)
    edit_tensors(file, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")})
    assert answer(folder) == expected


def test_a_tensor_in_two_files_is_refused(folder, file):
    shutil.copy(file, folder / "copy.safetensors")
    with pytest.raises(UnsupportedModelError, match="is in both"):
        open_backend(folder)


def test_a_missing_shard_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2-sharded"), tmp_path / "model")
    shards = sorted(folder.glob("*.safetensors"))
    shards[2].unlink()
    with pytest.raises(UnsupportedModelError, match="lacks the tensor"):
        open_backend(folder)
    with pytest.raises(UnsupportedModelError, match=f"cannot read .*{shards[2].name}"):
        read_checkpoint(shards, read_shape(folder))


@pytest.mark.parametrize("size", [0, 7, 8, 100, 5000, -1])
def test_a_truncated_file_is_named(folder, file, size):
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(UnsupportedModelError, match=r"model\.safetensors is damaged or truncated"):
        open_backend(folder)


def test_a_file_that_shrinks_while_loading_is_named(folder, file):
    weights = read_checkpoint([file], read_shape(folder))
    file.write_bytes(b"")
    with pytest.raises(UnsupportedModelError, match=r"model\.safetensors is truncated"):
        list(weights[0].tensor.bf16_rows())


def test_a_damaged_header_is_refused_or_harmless(folder, file):
    rng, sound, expected = random.Random(0), file.read_bytes(), answer(folder)
    refused = 0
    for _ in range(200):
        at = rng.randrange(8 + int.from_bytes(sound[:8], "little"))
        file.write_bytes(sound[:at] + bytes([rng.choice(b'019-e."[}\0\xff')]) + sound[at + 1 :])
        try:
            assert answer(folder) == expected
        except UnsupportedModelError:
            refused += 1
    assert refused > 150


def test_wider_numbers_round_to_the_nearest_bf16_and_ties_to_even(folder, file):
    embedding = load_file(file)[EMBEDDING]
    embedding[0, :6] = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -0.0, np.inf, np.nan]
    edit_tensors(file, {EMBEDDING: embedding})
    [(_, rows)] = read_checkpoint([file], read_shape(folder))[0].tensor.bf16_rows()
    assert rows[0, :6].tolist() == [0x3F80, 0x3F82, 0x3F81, 0x8000, 0x7F80, 0x7FC0]
