"""What a worker on `fused` needs beside weights and KV. Each figure is an upper bound. No I/O.

The buffers are those of `allocate_buffers` in the back end's `model.c`, counted as if every input were f32.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from tercet_core.settings.process import WorkerSettings
from tercet_core.shape import ModelShape

_PROCESS_BYTES = 96 << 20
"""The interpreter, its libraries and gRPC."""
_STEP_TOKENS, _PARTIALS, _LOGIT_ROWS, _THREAD_ROWS = 1024, 32_768, 48, 96
_SAMPLER_BYTES, _GRAMMAR_BYTES = 28, 1024
"""For each token of the vocabulary. Every thread has a sampler."""
_USUAL_THREADS = 16


class BufferSizes(NamedTuple):
    """The two figures of a model that working memory depends on."""

    step_mebibytes: int
    """The buffers of the longest step, without those for sampling."""
    vocabulary_size: int

    @classmethod
    def of(cls, shape: ModelShape) -> Self:
        hidden, queries, experts = shape.hidden_size, shape.heads * shape.head_size, shape.experts
        floats = 2 * hidden + 3 * queries + (2 * shape.kv_heads + 1) * shape.head_size + shape.mlp_size
        quantised = max(hidden, queries, shape.mlp_size)  # The inputs of 8-bit weights, in 17 bits each.
        if experts:
            floats += experts.count + experts.chosen * experts.size
            floats += _USUAL_THREADS * _THREAD_ROWS * hidden // _STEP_TOKENS
            quantised += experts.chosen * experts.size
        spare_cache_lines = 64 * (shape.heads + 8)  # One for each row.
        token_bytes = 4 * floats + quantised * 17 / 8 + spare_cache_lines
        step_bytes = _STEP_TOKENS * token_bytes + _PARTIALS * (4 * shape.head_size + 64)
        return cls(math.ceil(step_bytes / 2**20), shape.vocabulary_size)


def working_bytes(settings: WorkerSettings, models: Sequence[BufferSizes], resident: int) -> int:
    """At most `resident` of the models are in memory at one time. The others have freed their buffers."""
    if settings.role == "prefill":  # It samples nothing.
        sampling = grammars = 0
    else:
        sampling = 4 * _LOGIT_ROWS + (settings.threads or _USUAL_THREADS) * _SAMPLER_BYTES
        # Models share the index of one tokenizer, and two tokenizers rarely have the same size.
        grammars = _GRAMMAR_BYTES * sum({it.vocabulary_size for it in models})
    buffers = sorted(
        ((it.step_mebibytes << 20) + sampling * it.vocabulary_size for it in models), reverse=True
    )
    return _PROCESS_BYTES + grammars + sum(buffers[:resident])
