"""Triton kernels. `triton_operators.py` launches them, and `plain_operators.py` has the same in PyTorch.

Arguments in capitals are fixed at compile time. A WIDTH is its size rounded up to a power of two.
"""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(
    residual, update, weight, output, SIZE: tl.constexpr, WIDTH: tl.constexpr, EPSILON: tl.constexpr
):
    """A program per token."""
    feature = tl.arange(0, WIDTH)
    at, real = tl.program_id(0) * SIZE + feature, feature < SIZE
    total = tl.load(residual + at, real, 0.0) + tl.load(update + at, real, 0.0).to(tl.float32)
    tl.store(residual + at, total, real)
    scale = tl.rsqrt(tl.sum(total * total) / SIZE + EPSILON)
    tl.store(output + at, total * scale * tl.load(weight + feature, real, 0.0), real)


@triton.jit
def activate(gate_up, output, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """A program per token and span of features."""
    token, feature = tl.program_id(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    at, real = gate_up + token * 2 * SIZE + feature, feature < SIZE
    gate, up = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + SIZE, real, 0.0).to(tl.float32)
    tl.store(output + token * SIZE + feature, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def rotate_and_store(
    qkv,
    qk_norm,
    rotation,
    slots,
    keys,
    values,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    EPSILON: tl.constexpr,
    LARGEST: tl.constexpr,
):
    """A program per token and span of heads, which are numbered through queries, keys and values."""
    token = tl.program_id(0)
    head = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[:, None]
    pair = tl.arange(0, WIDTH // 2)[None, :]
    paired = pair < SIZE // 2
    is_query = (head < HEADS) & paired
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS) & paired
    is_value = (head >= HEADS + KV_HEADS) & (head < HEADS + 2 * KV_HEADS) & paired

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE + pair
    low = tl.load(source, is_query | is_key | is_value, 0.0).to(tl.float32)
    high = tl.load(source + SIZE // 2, is_query | is_key | is_value, 0.0).to(tl.float32)
    slot = tl.load(slots + token).to(tl.int64)
    at = ((slot // BLOCK * KV_HEADS + head - HEADS) * BLOCK + slot % BLOCK) * SIZE + pair
    _store_halves(values + at - KV_HEADS * BLOCK * SIZE, low, high, is_value, SIZE, LARGEST)

    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + EPSILON)[:, None]
        weight = qk_norm + tl.where(head < HEADS, 0, SIZE) + pair
        low *= scale * tl.load(weight, paired, 0.0)
        high *= scale * tl.load(weight + SIZE // 2, paired, 0.0)
    cos = tl.load(rotation + token * SIZE + pair, paired, 0.0)
    sin = tl.load(rotation + token * SIZE + SIZE // 2 + pair, paired, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin
    _store_halves(source, low, high, is_query, SIZE, LARGEST)
    _store_halves(keys + at, low, high, is_key, SIZE, LARGEST)


@triton.jit
def _store_halves(target, low, high, mask, SIZE: tl.constexpr, LARGEST: tl.constexpr):
    tl.store(target, tl.minimum(tl.maximum(low, -LARGEST), LARGEST), mask)
    tl.store(target + SIZE // 2, tl.minimum(tl.maximum(high, -LARGEST), LARGEST), mask)


@triton.jit
def attend(
    qkv,
    keys,
    values,
    sinks,
    tiles,
    blocks,
    output,
    log_totals,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Attention with a running softmax in base 2, read straight from the cache's blocks.

    A program takes one KV head, one tile and one split of its context. Its rows are the tile's tokens times
    the queries that share the head. With several splits, tiles have one token and `merge` joins the results.
    A WINDOW of 0 is the whole context.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, split = tl.program_id(0), tl.program_id(2)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # A prompt's last tiles take longest, so they go first.
    first, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, table = tl.load(tiles + 4 * tile + 2), blocks + tl.load(tiles + 4 * tile + 3)

    row, dimension = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    real = (token < count)[:, None] & (dimension < SIZE)
    source = qkv + ((first + token) * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + dimension
    queries = tl.load(source, real, 0.0).to(keys.dtype.element_ty)

    oldest = 0
    if WINDOW:
        oldest = tl.maximum(start - WINDOW + 1, 0)
    share = tl.cdiv(start + count - oldest, SPLITS * SPAN) * SPAN
    end = tl.minimum(oldest + (split + 1) * share, start + count)
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    if sinks is not None:  # A sink is the first score of the first split. The constant is log2(e).
        peak = tl.where(split == 0, tl.load(sinks + head) * 1.4426950408889634, peak)
        total = tl.where(split == 0, 1.0, total)
    for span in range(oldest + split * share, end, SPAN):
        position = span + tl.arange(0, SPAN)
        block = tl.load(table + position // BLOCK, position < end, 0).to(tl.int64)
        at = ((block * KV_HEADS + kv_head) * BLOCK + position % BLOCK)[:, None] * SIZE + dimension
        filled = (position < end)[:, None] & (dimension < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, filled, 0.0))) * SCALE
        scores = tl.where(position[None, :] <= (start + token)[:, None], scores, float("-inf"))
        if WINDOW:
            scores = tl.where(position[None, :] > (start + token - WINDOW)[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(queries.dtype), tl.load(values + at, filled, 0.0), mixed * fade[:, None])
        peak = higher

    total = tl.maximum(total, 1.0)  # The peak's own weight is 1, so only an empty split has less.
    if SPLITS == 1:
        target = (first + token) * HEADS + head
    else:
        target = (tile * HEADS + head) * SPLITS + split
        tl.store(log_totals + target, peak + tl.log2(total), token < count)
    tl.store(output + target[:, None] * SIZE + dimension, mixed / total[:, None], real)


@triton.jit
def merge(
    parts,
    log_totals,
    tiles,
    output,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """A program per tile and head."""
    tile, head, dimension = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    split = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + split)
    weights = tl.exp2(logs - tl.max(logs))
    each = tl.load(parts + split[:, None] * SIZE + dimension[None, :], dimension[None, :] < SIZE, 0.0)
    mixed = tl.sum(each * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + (tl.load(tiles + 4 * tile) * HEADS + head) * SIZE + dimension, mixed, dimension < SIZE)
