from mmap import mmap
from typing import NewType

import numpy as np
from numpy.typing import NDArray

Model = NewType("Model", object)

MAX_STEP_TOKENS: int
MAX_STEP_SAMPLES: int
LAYOUT_VERSION: int
NO_ROPE: int
SPARSE: int
SLIDING: int

def instruction_sets() -> list[str]: ...
def create(
    *,
    isa: str,
    layers: int,
    hidden: int,
    mlp: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    vocabulary: int,
    context: int,
    pages: int,
    threads: int,
    tied: bool,
    qk_norm: bool,
    epsilon: float,
    int8: bool,
    lent: bool,
    kinds: bytes,
    window: int,
    embedding_scale: float,
    score_scale: float,
    rope_scale: float,
    residual_scale: float,
    experts: int = 0,
    experts_per_token: int = 0,
    expert_mlp: int = 0,
    renormalize: bool = False,
) -> Model: ...
def matrix_bytes(model: Model, /) -> int: ...
def lend(model: Model, matrices: mmap | None, /) -> None: ...
def release_buffers(model: Model, /) -> None: ...
def store_rows(
    model: Model, name: str, layer: int, first: int, rows: NDArray[np.uint16], expert: int = 0, /
) -> None: ...
def store_vector(model: Model, name: str, layer: int, vector: NDArray[np.float32], /) -> None: ...
def run(
    model: Model, rows: tuple[tuple[object, ...], ...], first_layer: int, end_layer: int, /
) -> list[tuple[int, float | None, tuple[tuple[int, float], ...]]]: ...
def chosen_experts(model: Model, token: int, /) -> list[int]: ...
def export_page(model: Model, page: int, /) -> bytes: ...
def import_page(model: Model, page: int, data: bytes | bytearray | memoryview, /) -> None: ...
