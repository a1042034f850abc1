"""Pages, read as the specification describes them, hold the KV that transformers computes."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from support.sessions import random_prompt
from tercet_proto.transport import open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub


async def test_pages_hold_the_keys_and_values_of_transformers(tiny, prefill):
    tokens, model = random_prompt(96), prefill.model
    request = pb.PrefillRequest(
        instance=prefill.peer.instance,
        fingerprint=model.fingerprint,
        tokens=tokens,
        formats=[pb.KV_FORMAT_F32],
    )
    async with open_channel(prefill.peer.address) as channel:
        data = [frame.data async for frame in WorkerStub(channel).Prefill(request) if frame.data]
    shape = (model.layers, 2, model.kv_heads, 32, model.head_size)
    sent = np.concatenate([np.frombuffer(page, "<f4").reshape(shape) for page in data], axis=3)

    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(tiny.source, dtype=torch.float32)
        cache = reference(torch.tensor([tokens])).past_key_values
    expected = np.array([[layer.keys[0].numpy(), layer.values[0].numpy()] for layer in cache.layers])
    assert np.abs(sent - expected).max() < 0.03 * np.abs(expected).max()
