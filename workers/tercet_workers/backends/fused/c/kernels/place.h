/* Finishes a token's queries, keys and values, and puts them where attention reads. */
#pragma once

#include "rows.h"

/* One head of a token's projection, with its bias, and with its norm and RoPE if it has them. */
INLINE void prepare_head(const Model *model, const float *restrict raw, const float *restrict bias,
                         const float *restrict norm, const float *restrict rotation, float *restrict head) {
    const size_t size = model->config.head_size, half = size / 2;
    for (size_t d = 0; d < size; d++) head[d] = raw[d] + bias[d];
    if (model->config.qk_norm) {
        float scale = inverse_rms(head, size, model->config.epsilon);
        for (size_t d = 0; d < size; d++) head[d] = head[d] * scale * norm[d];
    }
    if (!rotation) return;
    float *lows = head, *highs = head + half;
    for (size_t d = 0; d < half; d++) {
        float low = lows[d], high = highs[d], cosine = rotation[d], sine = rotation[half + d];
        lows[d] = low * cosine - high * sine;
        highs[d] = high * cosine + low * sine;
    }
}

INLINE void round_strip(const float *from, bf16 *restrict rounded) {
    for (int i = 0; i < STRIP; i += LANES) {
        words bits = (words)load(from + i);
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        halves narrow = __builtin_convertvector(bits, halves);
        memcpy(rounded + i, &narrow, sizeof narrow);
    }
}

/* A head is followed by zeros up to its padded width, so these work on whole strips. */
INLINE void store_key(const float *head, size_t size, bf16 *keys) {
    for (size_t first = 0; first < size; first += STRIP, keys += STRIP * STRIP) {
        bf16 rounded[STRIP];
        round_strip(head + first, rounded);
        for (int d = 0; d < STRIP; d += 2) memcpy(keys + d * STRIP, rounded + d, 2 * sizeof(bf16));
    }
}

/* One number at a time: those in between are a neighbouring token's, which another thread may be storing. */
INLINE void store_value(const float *head, size_t size, bf16 *values) {
    for (size_t first = 0; first < size; first += STRIP, values += STRIP * PAGE_TOKENS) {
        bf16 rounded[STRIP];
        round_strip(head + first, rounded);
        for (int d = 0; d < STRIP; d++) values[2 * d] = rounded[d];
    }
}

KERNEL void place(const Model *model, const Scratch *scratch, int layer, int index, Token token) {
    const Layer *weights = &model->layers[layer];
    const int group = model->group, kv_heads = model->config.kv_heads;
    const int page = token.row->pages[token.position / PAGE_TOKENS], slot = token.position % PAGE_TOKENS;
    const size_t size = model->config.head_size;
    const float *raw = row_of(model->qkv, index), *bias = weights->qkv_bias;
    const float *rotation = weights->rotates ? row_of(model->rotations, index) : NULL;
    float *restrict head = scratch->head;

    for (int h = 0; h < kv_heads; h++) {
        for (int q = 0; q < group; q++, raw += size, bias += size) {
            prepare_head(model, raw, bias, weights->q_norm, rotation, head);
            input *query = query_of(model, h, index * group + q);
            for (size_t d = 0; d < size; d += LANES) store_inputs(query + d, load(head + d));
        }
    }
    for (int h = 0; h < kv_heads; h++, raw += size, bias += size) {
        prepare_head(model, raw, bias, weights->k_norm, rotation, head);
        store_key(head, size, keys_of(model, page, layer, h) + panel_index(model->head_width, slot, 0));
    }
    for (int h = 0; h < kv_heads; h++, raw += size, bias += size) {
        for (size_t d = 0; d < size; d++) head[d] = raw[d] + bias[d];
        store_value(head, size, values_of(model, page, layer, h) + panel_index(PAGE_TOKENS, 0, slot));
    }
}
