"""8-bit weights: what they lose, and that they lose nothing else. The manual states the tolerances."""

import shutil

import numpy as np
import pytest

from tercet_core.errors import TercetError
from tercet_proto.encodings import decode
from tercet_workers.backends.base import Row
from workers.backends.harness import logprobs_after, open_backend, random_tokens

SPAN = 64
LENGTHS = [1, 2, 9, 45]


def rewritten(source, target, change):
    """A copy of a checkpoint, with `change(name, matrix)` in place of each matrix."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, target)
    for path in target.glob("*.safetensors"):
        tensors = load_file(path)
        for name, it in tensors.items():
            if it.ndim > 1:  # Experts may be stacked in one tensor.
                tensors[name] = change(name, it.flatten(0, -2).clone()).reshape(it.shape)
        save_file(tensors, target / "new")
        (target / "new").replace(path)
    return target


def on_a_grid(name, matrix):
    """Each span becomes steps of a power of two that reach 127, which both formats hold exactly."""
    matrix = matrix.float()
    for span in matrix.split(SPAN, dim=1):
        step = (span.abs().amax(dim=1, keepdim=True) / 127).log2().ceil().exp2()
        steps = (span / step).round()
        rows, peaks = range(len(span)), steps.abs().argmax(dim=1)
        steps[rows, peaks] = 127 * steps[rows, peaks].sign()
        span.copy_(steps * step)
    return matrix


def with_zeros(name, matrix):
    matrix = on_a_grid(name, matrix)
    matrix[::5] = 0  # Some tokens' embeddings too, so that whole rows of inputs are zero.
    matrix[1::5, :SPAN] = 0
    matrix[2::5] *= 2.0**-120
    return matrix


def both_formats(folder, isa):
    tokens = random_tokens(folder, LENGTHS[-1])
    tokens[0] = 0
    return [logprobs_after(open_backend(folder, isa, weights=it), tokens, LENGTHS) for it in ("int8", "bf16")]


@pytest.mark.parametrize("change", [on_a_grid, with_zeros])
def test_weights_that_8_bits_can_hold_give_the_answers_of_bf16(any_model, isa, change, tmp_path):
    """What is left is the rounding of inputs, and the last bits of bf16 numbers that it flips."""
    ours, exact = both_formats(rewritten(any_model, tmp_path / "model", change), isa)
    np.testing.assert_allclose(ours, exact, atol=0.15 if isa == "avx512" else 0.04, equal_nan=False)


def test_the_largest_products_do_not_overflow(checkpoint, isa, tmp_path):
    def level(name, matrix):
        return matrix.fill_(127 / 4096) if "lm_head" not in name else on_a_grid(name, matrix)

    ours, exact = both_formats(rewritten(checkpoint("llama"), tmp_path / "model", level), isa)
    np.testing.assert_allclose(ours, exact, atol=0.02, equal_nan=False)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_no_number_spoils_the_keys_as_it_does_in_bf16(checkpoint, isa, bad, tmp_path):
    def spoil(name, matrix):
        if "layers.0.mlp.up_proj" in name:
            matrix[3, 3] = bad
        return matrix

    folder = rewritten(checkpoint("llama"), tmp_path / "model", spoil)
    for weights in ("bf16", "int8"):
        backend = open_backend(folder, isa, weights=weights)
        backend.run([Row(random_tokens(folder, 32), 0, 32, [0])])
        first, second = decode(backend.export_page(0), "bf16").reshape(2, -1)
        assert np.isfinite(first).all()
        assert not np.isfinite(second).any()


@pytest.mark.parametrize(("name", "weights"), [("torch", "int8"), ("portable", "fp8")])
def test_a_format_that_a_back_end_lacks_is_refused_by_name(checkpoint, name, weights):
    with pytest.raises(TercetError, match=f"weights is {weights}, but the (torch|fused) back end holds"):
        open_backend(checkpoint("llama"), name, weights=weights)
