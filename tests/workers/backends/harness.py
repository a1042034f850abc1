"""Drives a back end directly, and gets the right answers from transformers."""

import os
import random
from array import array
from unittest import mock

import numpy as np

from tercet_core.models.engine_shape import read_shape
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import BackendConfig, Row, Sampling
from tercet_workers.backends.fused import loading as fused

WHOLE_VOCABULARY = 2**30


def configure(folder, *, threads=1, pages=64, context=None, kv_format="auto", weights="bf16"):
    shape = read_shape(folder)
    files = sorted(folder.glob("*.safetensors"))
    return BackendConfig(files, shape, shape.context(context), pages, threads, kv_format, weights)


def open_backend(folder, kind="", **settings):
    """`kind` is "torch", or an instruction set of fused."""
    if kind == "torch":
        from tercet_workers.backends.torch import loading

        # Its threads spin, which on busy cores slows this test and every later user of PyTorch.
        return loading.load(configure(folder, **settings | {"threads": 1}))
    with mock.patch.dict(os.environ, TERCET_ISA=kind):
        return fused.load(configure(folder, **settings))


def random_tokens(folder, count, seed=0):
    return array("i", random.Random(seed).choices(range(read_shape(folder).vocabulary_size), k=count))


def pages_for(tokens):
    return -(-tokens // PAGE_TOKENS)


def by_token(sampled):
    """The log probabilities of a sample that reported the whole vocabulary, indexed by token."""
    return np.array([logprob for _, logprob in sorted(sampled.top)])


def logprobs_after(backend, tokens, lengths):
    """The next token's distribution after each prefix of these lengths, which are also where chunks end."""
    pages, sampling = range(pages_for(len(tokens)))[::-1], Sampling(top_logprobs=WHOLE_VOCABULARY)
    start, results = 0, []
    for length in lengths:
        while start < length:
            end = min(length, start + backend.max_step_tokens)
            [samples] = backend.run([Row(tokens, start, end, pages, int(end == length), sampling)])
            results += map(by_token, samples)
            start = end
    return np.array(results)


def logprobs_throughout(backend, tokens):
    """The next token's distribution after every position, from one step."""
    count, sampling = len(tokens), Sampling(top_logprobs=WHOLE_VOCABULARY)
    [samples] = backend.run([Row(tokens, 0, count, range(pages_for(count)), count, sampling)])
    return np.array([*map(by_token, samples)])


def reference(folder, tokens, lengths):
    """From transformers in 32 bits: `logprobs_after`, and KV as [layer][key, value][head][token][dim]."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        output = model(torch.tensor([list(tokens)]), logits_to_keep=torch.tensor(lengths) - 1, use_cache=True)
    kv = [[layer.keys[0].numpy(), layer.values[0].numpy()] for layer in output.past_key_values.layers]
    return output.logits[0].double().log_softmax(-1).numpy(), np.array(kv)
