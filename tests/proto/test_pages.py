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
)
from tercet_proto.kv_spec import KvSpec

SHAPE = KvSpec(layers=2, kv_heads=3, head_size=16)


def noise(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(size=shape.dimensions).astype(np.float32)


def through_int8(page, shape=SHAPE):
    return decode_page(encode_page(page, "int8"), "int8", shape)


def test_int8_is_laid_out_as_specified():
    data = encode_page(noise(), "int8")
    numbers = np.frombuffer(data[: 2 * 2 * 3 * 32 * 16], np.int8).reshape(2, 2, 3, 32, 16)
    scales = decode(data[numbers.size :], "bf16")
    keys, values = scales[: 2 * 3 * 16].reshape(2, 3, 16), scales[2 * 3 * 16 :].reshape(2, 3, 32)
    page = decode_page(data, "int8", SHAPE)
    for layer, head, token, dimension in np.ndindex(2, 3, 32, 16):
        scale = [keys[layer, head, dimension], values[layer, head, token]]
        assert (
            page[layer, :, head, token, dimension] == numbers[layer, :, head, token, dimension] * scale
        ).all()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.builds(KvSpec, st.integers(1, 3), st.integers(1, 3), st.integers(1, 70), st.just("full")),
    st.integers(-30, 30),
)
def test_int8_errs_by_half_a_step_of_its_group_at_most(shape, exponent):
    page = noise(shape) * np.float32(10.0**exponent)
    assert len(encode_page(page, "int8")) == shape.page_bytes("int8")
    error = np.abs(through_int8(page, shape) - page)
    assert (error[:, 0] <= np.abs(page[:, 0]).max(-2, keepdims=True) / 251).all()
    assert (error[:, 1] <= np.abs(page[:, 1]).max(-1, keepdims=True) / 251).all()


def test_an_outlier_dimension_of_keys_or_token_of_values_costs_the_others_nothing():
    page, others = noise(), np.ones(SHAPE.dimensions, bool)
    others[:, 0, :, :, 5] = others[:, 1, :, 7] = False
    assert (through_int8(np.where(others, page, 1000 * page)) == through_int8(page))[others].all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_does_not_become_so(bad):
    page = np.zeros(SHAPE.dimensions, np.float32)
    page[0, 0, 0, 3, 4] = bad
    result = through_int8(page)
    assert np.isnan(result[0, 0, 0, :, 4]).all()
    assert np.count_nonzero(result) == 32


@pytest.mark.parametrize(("source", "target"), list(itertools.product(WIRE_FORMATS, repeat=2)))
def test_every_format_converts_to_every_other(source, target):
    data = convert_page(encode_page(noise(), source), source, target, SHAPE)
    assert len(data) == SHAPE.page_bytes(target)
    assert np.abs(decode_page(data, target, SHAPE) - noise()).max() < 0.04


@pytest.mark.parametrize(("sender", "caller"), list(itertools.product([False, True], repeat=2)))
def test_int8_is_chosen_only_if_both_ends_opted_in(sender, caller):
    chosen = choose_format(preferences("f16", int8=sender), preferences("bf16", int8=caller))
    assert chosen == ("int8" if sender and caller else "f16")
