/* Products with weight matrices. */
#pragma once

#include "product_int8.h"

enum { STREAM_AHEAD = 1024 /* bytes, in each strip */ };

INLINE void multiply_weights(const Matrix *matrix, int panel, Buffer in, int rows, Buffer out, bool add) {
    size_t size = panel_bytes(matrix);
    const void *weights = matrix->data + panel * size;
    /* One pass streams from memory. Several work from cache, and meanwhile fetch the next panel. */
    uintptr_t ahead = (uintptr_t)weights + (passes_for(rows) == 1 ? STREAM_AHEAD : size);
    if (matrix->int8) multiply_int8(&(Int8Product){weights, spans_of(matrix), in, out, rows, add, ahead});
    else multiply(&(Product){weights, matrix->inputs, matrix->inputs / 2, in, out, rows, add, ahead});
}

KERNEL void project(const Matrix *matrix, int panel, Buffer in, int rows, Buffer out, bool add) {
    multiply_weights(matrix, panel, in, rows, floats_from(out, panel * PANEL), add);
}

INLINE vec silu(vec x) {
    flags negative = x < 0.0f;
    vec small = exp_negative(choose(negative, x, -x));
    return choose(negative, x * small, x) / (1.0f + small);
}

KERNEL void gate(const Matrix *matrix, int panel, Buffer in, int rows, Buffer out) {
    _Alignas(CACHE_LINE) float both[BLOCK_TOKENS][PANEL];
    multiply_weights(matrix, panel, in, rows, (Buffer){(char *)both, sizeof both[0]}, false);
    for (int r = 0; r < rows; r++) {
        input *gated = (input *)row_of(out, r) + panel * GATES;
        for (int i = 0; i < GATES; i += LANES) {
            store_inputs(gated + i, silu(load(both[r] + i)) * load(both[r] + GATES + i));
        }
    }
}
