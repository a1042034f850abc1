import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_proto.encodings import (
    WIRE_FORMATS,
    choose_format,
    convert_page,
    decode,
    decode_page,
    encode_page,
    preferences,
    split_page,
)
from tercet_proto.kv_spec import KvSpec, LayerKv

SHAPE = KvSpec.dense(layers=2, kv_heads=3, head_size=16)
DIMENSIONS = (2, 2, 3, 32, 16)
MIXED = KvSpec((LayerKv(2, 6, 4, window=40), LayerKv.latent(8, 2), LayerKv(1, 4, 4)))
SIZES = st.integers(1, 40)
LAYERS = st.builds(LayerKv, st.integers(1, 3), SIZES, SIZES, st.none() | SIZES, st.just(0)) | st.builds(
    LayerKv.latent, SIZES, SIZES
)
SPECS = st.lists(LAYERS, min_size=1, max_size=4).map(tuple).map(KvSpec)


def noise(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(size=32 * shape.values_per_token).astype(np.float32)


def through_int8(page, shape=SHAPE):
    return decode_page(encode_page(page, "int8", shape), "int8", shape).reshape(page.shape)


def test_int8_is_laid_out_as_specified():
    data = encode_page(noise(), "int8", SHAPE)
    numbers = np.frombuffer(data[: 2 * 2 * 3 * 32 * 16], np.int8).reshape(2, 2, 3, 32, 16)
    scales = decode(data[numbers.size :], "bf16")
    keys, values = scales[: 2 * 3 * 16].reshape(2, 3, 16), scales[2 * 3 * 16 :].reshape(2, 3, 32)
    page = decode_page(data, "int8", SHAPE).reshape(DIMENSIONS)
    for layer, head, token, dimension in np.ndindex(2, 3, 32, 16):
        scale = [keys[layer, head, dimension], values[layer, head, token]]
        assert (
            page[layer, :, head, token, dimension] == numbers[layer, :, head, token, dimension] * scale
        ).all()


def test_int8_of_mixed_layers_is_laid_out_as_specified():
    data = encode_page(noise(MIXED), "int8", MIXED)
    count = 32 * (2 * 10 + 10 + 8)
    numbers, scales = iter(np.frombuffer(data[:count], np.int8)), decode(data[count:], "bf16")
    keys_0, keys_1, keys_2, values_0, values_2 = np.split(scales, np.cumsum([2 * 6, 10, 4, 2 * 32]))
    factors = [
        np.broadcast_to(keys_0.reshape(2, 1, 6), (2, 32, 6)),
        np.broadcast_to(values_0.reshape(2, 32, 1), (2, 32, 4)),
        np.broadcast_to(keys_1, (32, 10)),
        np.broadcast_to(keys_2, (32, 4)),
        np.broadcast_to(values_2.reshape(32, 1), (32, 4)),
    ]
    expected = [next(numbers) * factor for factor in np.concatenate(factors, axis=None)]
    assert decode_page(data, "int8", MIXED).tolist() == expected


@settings(derandomize=True, deadline=None, max_examples=50)
@given(SPECS, st.integers(-30, 30))
def test_int8_errs_by_half_a_step_of_its_group_at_most(shape, exponent):
    page = noise(shape) * np.float32(10.0**exponent)
    assert len(encode_page(page, "int8", shape)) == shape.page_bytes("int8")
    errors = split_page(np.abs(through_int8(page, shape) - page), shape)
    for error, size in zip(errors, split_page(np.abs(page), shape), strict=True):
        assert (error.keys <= size.keys.max(-2, keepdims=True) / 251).all()
        assert (error.values <= size.values.max(-1, keepdims=True, initial=0) / 251).all()


def test_an_outlier_dimension_of_keys_or_token_of_values_costs_the_others_nothing():
    page, others = noise().reshape(DIMENSIONS), np.ones(DIMENSIONS, bool)
    others[:, 0, :, :, 5] = others[:, 1, :, 7] = False
    assert (through_int8(np.where(others, page, 1000 * page)) == through_int8(page))[others].all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_does_not_become_so(bad):
    page = np.zeros(DIMENSIONS, np.float32)
    page[0, 0, 0, 3, 4] = bad
    result = through_int8(page)
    assert np.isnan(result[0, 0, 0, :, 4]).all()
    assert np.count_nonzero(result) == 32


@pytest.mark.parametrize(("source", "target"), list(itertools.product(WIRE_FORMATS, repeat=2)))
@pytest.mark.parametrize("shape", [SHAPE, MIXED], ids=["dense", "mixed"])
def test_every_format_converts_to_every_other(shape, source, target):
    data = convert_page(encode_page(noise(shape), source, shape), source, target, shape)
    assert len(data) == shape.page_bytes(target)
    assert np.abs(decode_page(data, target, shape) - noise(shape)).max() < 0.04


@pytest.mark.parametrize(("sender", "caller"), list(itertools.product([False, True], repeat=2)))
def test_int8_is_chosen_only_if_both_ends_opted_in(sender, caller):
    chosen = choose_format(preferences("f16", int8=sender), preferences("bf16", int8=caller))
    assert chosen == ("int8" if sender and caller else "f16")
