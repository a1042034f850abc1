/* Products with weight matrices. */
#pragma once

#include "product_int8.h"

/* How many bytes ahead each strip is fetched. A few rows only wait for memory, and there a long lead
 * slows the stream: by up to 28% on Zen 4. More rows compute between their loads, and gain from it. */
INLINE size_t stream_ahead(int rows) { return rows <= 4 ? 384 : 1024; }

INLINE void multiply_weights(Panel panel, Buffer in, int rows, Buffer out, bool add) {
    const Matrix *matrix = panel.matrix;
    const void *weights = strip_of(matrix, panel.index * PANEL);
    /* One pass streams from memory. Several work from cache, and meanwhile fetch the next panel. */
    uintptr_t ahead = passes_for(rows) == 1 ? (uintptr_t)weights + stream_ahead(rows) : (uintptr_t)panel.next;
    if (matrix->int8) {
        size_t apart = matrix->apart / sizeof(WeightSpan);
        multiply_int8(&(Int8Product){weights, apart, spans_of(matrix), in, out, rows, add, ahead});
    } else {
        size_t apart = matrix->apart / (STRIP * sizeof(bf16));
        multiply(&(Product){weights, apart, matrix->inputs / 2, in, out, rows, add, ahead});
    }
}

KERNEL void project(Panel panel, Buffer in, int rows, Buffer out, bool add) {
    multiply_weights(panel, in, rows, floats_from(out, panel.index * PANEL), add);
}

KERNEL void scatter(Panel panel, Buffer in, int rows, const Choice *choices, Buffer out) {
    _Alignas(CACHE_LINE) float products[BLOCK_TOKENS][PANEL];
    multiply_weights(panel, in, rows, (Buffer){(char *)products, sizeof products[0]}, false);
    for (int r = 0; r < rows; r++) {
        float *sums = (float *)row_of(out, choices[r].token) + panel.index * PANEL;
        vec weight = splat(choices[r].weight);
        for (int i = 0; i < PANEL; i += LANES) {
            store(sums + i, multiply_add(load(products[r] + i), weight, load(sums + i)));
        }
    }
}

INLINE vec silu(vec x) {
    flags negative = x < 0.0f;
    vec small = exp_negative(choose(negative, x, -x));
    return choose(negative, x * small, x) / (1.0f + small);
}

KERNEL void gate(Panel panel, Buffer in, int rows, float scale, Buffer out) {
    _Alignas(CACHE_LINE) float both[BLOCK_TOKENS][PANEL];
    multiply_weights(panel, in, rows, (Buffer){(char *)both, sizeof both[0]}, false);
    for (int r = 0; r < rows; r++) {
        input *gated = (input *)row_of(out, r) + panel.index * GATES;
        for (int i = 0; i < GATES; i += LANES) {
            store_inputs(gated + i, silu(load(both[r] + i)) * load(both[r] + GATES + i) * scale);
        }
    }
}
