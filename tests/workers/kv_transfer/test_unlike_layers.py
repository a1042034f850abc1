"""Layers of unlike kinds and sizes, as in Gemma 4 and MiMo-V2, pass through a handoff and the cold tier.

No built-in back end runs such a model. So a real one's pages are padded to such layers, and the padding is
checked when a page comes back.
"""

import numpy as np
import pytest

from support.conformance import served
from support.sessions import random_prompt, session
from tercet_proto.encodings import decode_page, encode_page, split_page
from tercet_proto.kv_spec import KvSpec, LayerKv
from tercet_proto.v1 import worker_pb2 as pb

REAL = KvSpec.dense(2, 2, 16)
PADDED = KvSpec((LayerKv(3, 24, 16, window=40), LayerKv(2, 16, 20)))
PADDING = 2.0
PROMPT = random_prompt(100)


class Padded:
    def __init__(self, backend, info):
        self._backend = backend
        info.kv_heads = info.head_size = info.max_flex_tokens = 0
        info.MergeFrom(pb.ModelInfo(**PADDED.info_fields()))

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def export_page(self, page):
        real = split_page(decode_page(self._backend.export_page(page), self.kv_format, REAL), REAL)
        padded = np.full(32 * PADDED.values_per_token, PADDING, np.float32)
        for place, part in zip(real_parts(padded), (part for layer in real for part in layer), strict=True):
            place[:] = part
        return encode_page(padded, self.kv_format, PADDED)

    def import_page(self, page, data):
        padded = decode_page(data, self.kv_format, PADDED)
        real = np.concatenate(real_parts(padded), axis=None)
        for place in real_parts(padded):
            place[:] = PADDING
        np.testing.assert_allclose(padded, PADDING, atol=0.05)
        self._backend.import_page(page, encode_page(real, self.kv_format, REAL))


def real_parts(padded):
    return [part[:2, :, :16] for layer in split_page(padded, PADDED) for part in layer]


@pytest.mark.parametrize(("wire", "tolerance"), [("auto", 0), ("int8", 0.15)])
async def test_unlike_layers_come_back_as_they_were(tiny, tmp_path, wire, tolerance):
    tiers = {"hot_bytes": 8 * REAL.page_bytes("bf16"), "cold_bytes": 2**20, "cold_dir": tmp_path}
    async with (
        served("prefill", tiny, Padded, wire_format=wire) as sender,
        served("decode", tiny, Padded, wire_format=wire, **tiers) as receiver,
        session(sender) as prefill,
        session(receiver) as decode,
    ):
        handed = await decode.generate(PROMPT, 1, tenant="one", prefill=prefill.peer)
        alone = await decode.generate(
            PROMPT, 1, sampling={"top_logprobs": 0, "logit_bias": {handed.tokens[0]: 50}}
        )
        await decode.generate(random_prompt(255), 1)
        restored = await decode.generate(PROMPT, 1, tenant="one")
    assert (handed.report.transferred_tokens, restored.report.cached_tokens) == (96, 96)
    assert restored.answer == handed.answer
    assert abs(handed.logprobs[0].logprob - alone.logprobs[0].logprob) <= tolerance
