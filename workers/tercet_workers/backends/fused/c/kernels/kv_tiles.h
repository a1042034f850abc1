/* Attention's two products, for one tile of queries and one segment of keys and values.
 *
 * Each result is one chain of multiply-adds, over the dimensions or the tokens in order, whatever its tile.
 * `rows` is a constant wherever the tiles are inlined, so the loops unroll and the sums stay in registers. */
#pragma once

#include "product.h"

enum {
    SEGMENT_PAGES = SEGMENT / PAGE_TOKENS,
    STREAMS = 4 /* A core reads memory fastest from several places at once, each in order. */
};

/* Keys and values lie in small scattered blocks, one per head and page, which the CPU cannot foresee. So the
 * products prefetch a list of the blocks that come next, as many bytes as they consume. */
typedef struct {
    const char *blocks[2 * SEGMENT_PAGES + STREAMS];
    int count, first; /* Of the list, and the first of the STREAMS blocks being fetched. */
    size_t block_bytes, done;
} Prefetch;

typedef struct {
    const bf16 *keys[SEGMENT_PAGES + 1];   /* By page, and then the first values. */
    const bf16 *values[SEGMENT_PAGES + 2]; /* By page, and the last twice more. */
    int width; /* The padded head size. */
} Segment;

typedef union {
    float scores[SEGMENT];
    input shares[SEGMENT]; /* The values' weights. They overwrite the scores. */
} Weights;

typedef vec Sums[TILE_ROWS][PANEL / LANES];

/* The bytes that each stream advances for one pair of inputs. */
INLINE size_t pace_of(int rows) { return tile_width(rows) * sizeof(vec) / STREAMS; }

/* Take the next `bytes` of each stream, and return where in its block they start. At the list's end, the last
 * blocks are taken again, which costs nothing. */
INLINE size_t take_ahead(Prefetch *ahead, size_t bytes) {
    if (ahead->done + bytes > ahead->block_bytes) {
        ahead->done = 0;
        if (ahead->first + STREAMS < ahead->count) ahead->first += STREAMS;
    }
    return (ahead->done += bytes) - bytes;
}

/* With bounds that depended on `rows`, GCC would make these loops memset and memcpy of sums in memory. */
#define FOR_EACH_SUM(r, v, rows)                                                                             \
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)                                                             \
        UNROLLED for (int v = 0; v < PANEL / LANES; v++) if (r < rows && v < tile_width(rows))

INLINE void clear(Sums sums, int rows) { FOR_EACH_SUM(r, v, rows) sums[r][v] = splat(0); }

INLINE void store_sums(Sums sums, int rows, Buffer out) {
    FOR_EACH_SUM(r, v, rows) store((vec *)row_of(out, r) + v, sums[r][v]);
}

INLINE void multiply_pair(Sums sums, int rows, const bf16 *weights, size_t strip, Buffer in) {
    UNROLLED for (int turn = 0; turn < PAIR_TURNS; turn++) {
        __asm__("" : "+r"(weights)); /* Makes the compiler load them again, rather than spill sums. */
        take_turn(sums, rows, turn, weights, strip, in);
    }
}

/* Add the products with the first `pairs` pairs of inputs of a panel that has `inputs`.
 *
 * When memory is the limit, one prefetch often leaves a line unfetched. So the weights that come `soon` after
 * these are asked for a second time. */
INLINE void multiply_pairs(Sums sums, int rows, const bf16 *weights, size_t inputs, size_t pairs, Buffer in,
                           const bf16 *soon, Prefetch *ahead) {
    const size_t pace = pace_of(rows);
    const bool both_strips = tile_width(rows) * LANES > STRIP;
    size_t offset = take_ahead(ahead, inputs / 2 * pace);
    const char *streams[STREAMS];
    UNROLLED for (int s = 0; s < STREAMS; s++) streams[s] = ahead->blocks[ahead->first + s];
    ROLLED for (size_t end = offset + pairs * pace; offset < end; offset += pace) {
        if (offset % CACHE_LINE == 0) {
            UNROLLED for (int s = 0; s < STREAMS; s++) __builtin_prefetch(streams[s] + offset);
        }
        __builtin_prefetch(soon);
        if (both_strips) __builtin_prefetch(soon + STRIP * inputs);
        multiply_pair(sums, rows, weights, STRIP * inputs, in);
        weights += 2 * STRIP;
        soon += 2 * STRIP;
        in.data += 2 * sizeof(input);
    }
}

/* Scores for the first `tokens` keys, and for some that follow. */
INLINE void score_tile(int rows, const Segment *segment, Prefetch *ahead, int tokens, Buffer queries,
                       Weights *out) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    const size_t width = segment->width;
    for (size_t token = 0; token < (size_t)tokens; token += tile_width(rows) * LANES) {
        const bf16 *const *keys = segment->keys + token / PAGE_TOKENS;
        size_t column = panel_index(width, token % PAGE_TOKENS, 0);
        Sums sums;
        clear(sums, rows);
        multiply_pairs(sums, rows, keys[0] + column, width, width / 2, queries, keys[1] + column, ahead);
        store_sums(sums, rows, (Buffer){(char *)(out->scores + token), sizeof *out});
    }
}

/* The pair of an odd last token has a stale half, and 0 times NaN would be NaN. */
INLINE void multiply_half_pair(Sums sums, int rows, const bf16 *values, Buffer in) {
    const int width = tile_width(rows);
    bf16 alone[2 * PANEL];
    UNROLLED for (int v = 0; v < width; v++) {
        words pairs = (words)load(vector_of(values, STRIP * PAGE_TOKENS, v));
        store(alone + 2 * v * LANES, (vec)(pairs & 0xFFFF));
    }
    multiply_pair(sums, rows, alone, 2 * STRIP, in);
}

INLINE const bf16 *value_at(const Segment *segment, size_t token, size_t d) {
    return segment->values[token / PAGE_TOKENS] + panel_index(PAGE_TOKENS, d, token % PAGE_TOKENS);
}

INLINE Buffer shares_from(Weights *weights, size_t token) {
    return (Buffer){(char *)(weights->shares + token), sizeof *weights};
}

/* The weighted sums of the first `tokens` values. */
INLINE void weigh_tile(int rows, const Segment *segment, Prefetch *ahead, int tokens, Weights *weights,
                       Buffer out) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    const size_t last = tokens - 1;
    for (size_t d = 0; d < (size_t)segment->width; d += tile_width(rows) * LANES) {
        Sums sums;
        clear(sums, rows);
        for (size_t token = 0; token < last; token += PAGE_TOKENS) {
            size_t pairs = min(PAGE_TOKENS, tokens - token) / 2;
            Buffer shares = shares_from(weights, token);
            const bf16 *soon = value_at(segment, token + 2 * PAGE_TOKENS, d);
            multiply_pairs(sums, rows, value_at(segment, token, d), PAGE_TOKENS, pairs, shares, soon, ahead);
        }
        if (tokens % 2)
            multiply_half_pair(sums, rows, value_at(segment, last, d), shares_from(weights, last));
        store_sums(sums, rows, floats_from(out, d));
    }
}

#define WITH_CONSTANT_ROWS(tile, rows, ...)                                                                  \
    switch (rows) {                                                                                          \
    case 1: tile(1, __VA_ARGS__); break;                                                                     \
    case 2: tile(2, __VA_ARGS__); break;                                                                     \
    case 3: tile(3, __VA_ARGS__); break;                                                                     \
    case 4: tile(4, __VA_ARGS__); break;                                                                     \
    case 5: tile(5, __VA_ARGS__); break;                                                                     \
    case 6: tile(6, __VA_ARGS__); break;                                                                     \
    case 7: tile(7, __VA_ARGS__); break;                                                                     \
    case 8: tile(8, __VA_ARGS__); break;                                                                     \
    }

/* The tiles need every register. With its usual allocator, GCC keeps some of their sums in memory. */
#ifdef __clang__
#define TILES KERNEL __attribute__((noinline))
#else
#define TILES KERNEL __attribute__((noinline, optimize("ira-algorithm=priority", "fp-contract=off")))
#endif

TILES void score(int rows, const Segment *segment, Prefetch *ahead, int tokens, Buffer in, Weights *out) {
    WITH_CONSTANT_ROWS(score_tile, rows, segment, ahead, tokens, in, out);
}

TILES void weigh(int rows, const Segment *segment, Prefetch *ahead, int tokens, Weights *in, Buffer out) {
    WITH_CONSTANT_ROWS(weigh_tile, rows, segment, ahead, tokens, in, out);
}
