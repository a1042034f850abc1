"""A batch of embeddings as vLLM's request, and its reply as vectors."""

import math
import struct
from base64 import b64decode

from tercet_gateway.clients.vllm.messages import Json, request_fields
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EmbeddingBatch, EngineRequest

EMBEDDINGS_PATH = "/v1/embeddings"


def embeddings_body(request: EngineRequest, batch: EmbeddingBatch, worker: WorkerState) -> Json:
    encoding = {"encoding_format": "base64", "embed_dtype": "float32", "endianness": "little"}
    return request_fields(request, worker) | {
        "input": batch.inputs,
        "dimensions": batch.dimensions,
        **encoding,
    }


def read_embeddings(reply: Json, batch: EmbeddingBatch) -> list[bytes]:
    """Raises one of `MALFORMED` unless each input has a vector that JSON can hold."""
    by_index = {item["index"]: b64decode(item["embedding"], validate=True) for item in reply["data"]}
    vectors = [by_index[index] for index in range(len(batch.inputs))]
    size = batch.dimensions or max(1, len(vectors[0]) // 4)
    for vector in vectors:
        if len(vector) != 4 * size or not math.isfinite(sum(struct.unpack(f"<{size}f", vector))):
            raise ValueError(f"an embedding is not {size} finite numbers")
    return vectors
