/* Attention over paged keys and values, a segment at a time. Queries that share a KV head read it together.
 */
#pragma once

#include "kv_tiles.h"
#include "rows.h"

enum { PEAK, WEIGHT_SUM }; /* What follows the weighted values in a row of a partial result. */
enum { CHAINS = 4 };       /* Vectors in work together, since each operation waits for the one before. */

#define FOR_EACH_CHAIN(c) UNROLLED for (int c = 0; c < CHAINS; c++)

_Static_assert(SEGMENT % (CHAINS * LANES) == 0, "a softmax works on whole groups of vectors");

/* How many of a segment's positions are not after the query's. */
INLINE int visible(const Model *model, const QueryBlock *block, int query, int segment) {
    return max(0, min(SEGMENT, position_of(model, block, query) + 1 - segment * SEGMENT));
}

/* How many of those lie before its window. If all do, its result is zeros, and `merge` gives that no weight.
 */
INLINE int expired(const Model *model, const QueryBlock *block, int query, int segment) {
    return min(SEGMENT, max(0, position_of(model, block, query) + 1 - block->window) - segment * SEGMENT);
}

/* x = 2 ^ (x * scale) for x <= 0, within 3e-6: far finer than the keys. Exactly 0 far below, and for NaN. */
INLINE void powers_of_two(vec x[CHAINS], float scale) {
    static const float series[] = {9.570102e-3f, 5.591786e-2f, 2.402474e-1f, 6.931218e-1f, 9.999993e-1f};
    const float rounder = 0x1.8p23f; /* Adding it leaves the nearest integer in the low bits. */
    vec shifted[CHAINS], rest[CHAINS];
    FOR_EACH_CHAIN(c) shifted[c] = multiply_add(x[c], splat(scale), splat(rounder));
    FOR_EACH_CHAIN(c) rest[c] = multiply_add(x[c], splat(scale), rounder - shifted[c]);
    FOR_EACH_CHAIN(c) x[c] = splat(series[0]);
    UNROLLED for (int term = 1; term < 5; term++) {
        FOR_EACH_CHAIN(c) x[c] = multiply_add(x[c], rest[c], splat(series[term]));
    }
    FOR_EACH_CHAIN(c) {
        x[c] = (vec)(((words)x[c] + ((words)shifted[c] << 23)) & (words)(shifted[c] > rounder - 100));
    }
}

/* Turn a tile's scores into shares of the values. Positions that a query cannot see get exactly 0. */
KERNEL void soften(const Model *model, Part part, int first, int rows, int tokens, Weights *weights,
                   Buffer partial) {
    const int width = blocks_of(CHAINS * LANES, tokens) * CHAINS * LANES;
    const float scale = model->config.score_scale * (float)M_LOG2E;
    float peaks[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        float *scores = weights[r].scores;
        int count = visible(model, part.block, first + r, part.segment);
        for (int i = count; i < width; i++) scores[i] = -INFINITY;
        for (int i = expired(model, part.block, first + r, part.segment); i > 0; i--)
            scores[i - 1] = -INFINITY;
        peaks[r] = peak_of(scores, width);
    }
    for (int r = 0; r < rows; r++) {
        vec sums = splat(0), x[CHAINS];
        for (size_t i = 0; i < (size_t)width; i += CHAINS * LANES) {
            FOR_EACH_CHAIN(c) x[c] = load(weights[r].scores + i + c * LANES) - peaks[r];
            powers_of_two(x, scale);
            FOR_EACH_CHAIN(c) store_inputs(weights[r].shares + i + c * LANES, x[c]);
            sums += (x[0] + x[1]) + (x[2] + x[3]);
        }
        float *summary = (float *)row_of(partial, r) + model->head_width;
        summary[PEAK] = peaks[r];
        summary[WEIGHT_SUM] = sum_lanes(sums);
    }
}

/* Returns how many pages a part reads. */
INLINE int find_pages(const Model *model, Part part, const int32_t **pages) {
    *pages = part.block->row->pages + part.segment * SEGMENT_PAGES;
    return blocks_of(PAGE_TOKENS, visible(model, part.block, part.block->count - 1, part.segment));
}

/* The values are fetched while the keys are multiplied, and the next part's keys while the values are. */
INLINE void locate(const Model *model, int layer, Part part, Part next, Segment *segment,
                   Prefetch *prefetch) {
    const char **ahead = prefetch->blocks;
    const int32_t *pages;
    int listed = 0;
    for (int p = 0, count = find_pages(model, part, &pages); p < count; p++) {
        int place = layer_in(model, part.block->row, part.segment * SEGMENT_PAGES + p, layer);
        segment->keys[p] = keys_of(model, pages[p], place, part.kv_head);
        segment->values[p] = values_of(model, pages[p], place, part.kv_head);
        ahead[listed++] = (const char *)segment->values[p];
    }
    if (!listed) __builtin_unreachable(); /* A part exists only where its last query sees something. */
    segment->keys[listed] = segment->values[0];
    segment->values[listed] = segment->values[listed + 1] = segment->values[listed - 1];
    for (int p = 0, count = next.block ? find_pages(model, next, &pages) : 0; p < count; p++) {
        int place = layer_in(model, next.block->row, next.segment * SEGMENT_PAGES + p, layer);
        ahead[listed++] = (const char *)keys_of(model, pages[p], place, next.kv_head);
    }
    for (int s = 0; s < STREAMS; s++) ahead[listed + s] = ahead[listed - 1];
    segment->width = model->head_width;
    prefetch->count = listed;
    prefetch->block_bytes = sizeof(bf16) * PAGE_TOKENS * model->head_width;
    prefetch->first = prefetch->done = 0;
}

KERNEL void attend(const Model *model, int layer, Part part, Part next, Buffer partial) {
    Segment segment;
    Prefetch prefetch;
    locate(model, layer, part, next, &segment, &prefetch);
    const QueryBlock *block = part.block;
    const Buffer queries = {query_of(model, part.kv_head, block->token * model->group + block->head),
                            model->queries.stride};
    _Alignas(CACHE_LINE) Weights weights[TILE_ROWS];
    for (int first = 0; first < block->count; first += TILE_ROWS) {
        int rows = min(TILE_ROWS, block->count - first);
        int tokens = visible(model, block, first + rows - 1, part.segment);
        if (!tokens) continue;
        score(rows, &segment, &prefetch, tokens, rows_from(queries, first), weights);
        soften(model, part, first, rows, tokens, weights, rows_from(partial, first));
        weigh(rows, &segment, &prefetch, tokens, weights, rows_from(partial, first));
    }
}

KERNEL void merge(const Model *model, const QueryBlock *block, int segment, Buffer partial, Buffer total) {
    const int width = model->head_width;
    const float scale = model->config.score_scale;
    for (int q = 0; q < block->count; q++) {
        if (!visible(model, block, q, segment)) continue;
        float *old = row_of(total, q), *old_summary = old + width;
        const float *new = row_of(partial, q), *new_summary = new + width;
        float peak = new_summary[PEAK] > old_summary[PEAK] ? new_summary[PEAK] : old_summary[PEAK];
        vec keep = exp_negative(splat((old_summary[PEAK] - peak) * scale));
        vec take = exp_negative(splat((new_summary[PEAK] - peak) * scale));
        for (int d = 0; d < width; d += LANES) store(old + d, load(old + d) * keep + load(new + d) * take);
        old_summary[PEAK] = peak;
        old_summary[WEIGHT_SUM] = old_summary[WEIGHT_SUM] * keep[0] + new_summary[WEIGHT_SUM] * take[0];
    }
}

KERNEL void finish(const Model *model, int kv_head, const QueryBlock *block, Buffer total) {
    const size_t size = model->config.head_size, group = model->group;
    for (int q = 0, token = block->result, head = block->head; q < block->count; q++) {
        const float *restrict values = row_of(total, q);
        input *restrict out = (input *)row_of(model->attended, token) + (kv_head * group + head) * size;
        /* The output matrix is linear and has no bias, so the residual's scale can be applied before it. */
        float scale = model->config.residual_scale / values[model->head_width + WEIGHT_SUM];
        for (size_t d = 0; d < size; d++) out[d] = to_input(values[d] * scale);
        if (++head == model->group) head = 0, token++;
    }
}
