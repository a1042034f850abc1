"""How layers are described to peers. The expected bytes are written out from docs/protocol.md."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proto.test_keys import hashed
from proto.test_pages import MIXED, SHAPE, SPECS
from tercet_proto.keys import model_fingerprint
from tercet_proto.kv_spec import KvSpec, LayerKv
from tercet_proto.v1 import worker_pb2 as pb

CONFIG, WEIGHTS = b"c" * 32, b"w" * 32
DENSE_FIELDS = (b"tercet.v1.model", CONFIG, WEIGHTS, b"bf16", b"lossless")


def fingerprint(spec):
    return model_fingerprint(CONFIG, [WEIGHTS], "bf16", "lossless", spec.layout_id())


def test_a_dense_model_uses_no_new_field():
    assert pb.ModelInfo(**SHAPE.info_fields()) == pb.ModelInfo(layers=2, kv_heads=3, head_size=16)
    assert fingerprint(SHAPE) == hashed(*DENSE_FIELDS)


def test_any_other_model_lists_its_layers_and_hashes_them():
    info = pb.ModelInfo(**MIXED.info_fields())
    assert (info.layers, info.kv_heads, info.head_size) == (3, 0, 0)
    assert info.kv_layers[1] == pb.KvLayer(kv_heads=1, key_size=10, latent_size=8)
    layout = struct.pack("<15I", 2, 6, 4, 40, 0, 1, 10, 0, 0, 8, 1, 4, 4, 0, 0)
    assert fingerprint(MIXED) == hashed(*DENSE_FIELDS, layout)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(SPECS, st.integers(0, 3), st.sampled_from(LayerKv._fields))
def test_a_peer_reads_the_same_layers_and_any_other_reading_has_another_fingerprint(spec, index, field):
    assert KvSpec.of(pb.ModelInfo.FromString(pb.ModelInfo(**spec.info_fields()).SerializeToString())) == spec
    layers = list(spec.by_layer)
    layer = layers[index % spec.layers]
    layers[index % spec.layers] = layer._replace(**{field: (getattr(layer, field) or 0) + 1})
    other = KvSpec(tuple(layers))
    assert fingerprint(other) != fingerprint(spec) or (spec.is_dense and other.is_dense)


@pytest.mark.parametrize(("context", "dense"), [(4095, True), (4096, True), (4097, False)])
def test_a_window_that_holds_the_context_leaves_a_model_dense(context, dense):
    assert KvSpec((LayerKv(8, 128, 128, window=4096),) * 2).within(context).is_dense == dense


def test_windows_reduce_what_attention_reads_but_not_a_page():
    assert MIXED.page_bytes("bf16") == 2 * 32 * (20 + 10 + 8)
    assert (MIXED.values_for(10), MIXED.values_for(100)) == (10 * 38, 40 * 20 + 100 * 18)
