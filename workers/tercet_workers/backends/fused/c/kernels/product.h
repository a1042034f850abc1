/* Rows of inputs times one panel: where nearly all the time goes.
 *
 * Each output is one chain of multiply-adds over the inputs in order, whatever tile it falls in. */
#pragma once

#include "vector.h"

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 1")
#endif

enum { PAIR_BYTES = STRIP * 2 * sizeof(bf16) };

typedef struct {
    const bf16 *panel;
    size_t inputs; /* From the start of one strip to that of the other. */
    int pairs;     /* How many pairs of inputs to multiply. */
    Buffer in, out;
    int rows;
    bool add;
    uintptr_t ahead; /* A panel's worth of bytes is prefetched from here, evenly over the product. */
} Product;

/* The widest tile of so many rows that fits the registers, in vectors. */
INLINE int tile_width(int rows) {
    int width = PANEL / LANES;
    while (width * rows > TILE_SUMS) width /= 2;
    return width;
}

/* How many times tiles of so many rows walk the panel. */
INLINE int tile_passes(int rows) { return rows ? PANEL / LANES / tile_width(rows) : 0; }

/* The weights of a tile's vector `v`, given those of its first. */
INLINE const bf16 *vector_of(const bf16 *weights, size_t strip, int v) {
    return weights + v * LANES / STRIP * strip + v * LANES % STRIP * 2;
}

/* The operands of the tile's shorter side are held in registers while those of the longer pass by. */
INLINE void take_turn(vec sums[][PANEL / LANES], int rows, int turn, const bf16 *weights, size_t strip,
                      Buffer in) {
    const int width = tile_width(rows);
    vec held[TILE_ROWS];
    if (width < rows) {
        UNROLLED for (int v = 0; v < width; v++) held[v] = weights_for(turn, vector_of(weights, strip, v));
        UNROLLED for (int r = 0; r < rows; r++) {
            vec passing = inputs_for(turn, row_of(in, r));
            UNROLLED for (int v = 0; v < width; v++) sums[r][v] = accumulate(sums[r][v], held[v], passing);
        }
    } else {
        UNROLLED for (int r = 0; r < rows; r++) held[r] = inputs_for(turn, row_of(in, r));
        UNROLLED for (int v = 0; v < width; v++) {
            vec passing = weights_for(turn, vector_of(weights, strip, v));
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = accumulate(sums[r][v], passing, held[r]);
        }
    }
}

/* `rows` is a constant wherever this is inlined, so the loops unroll and the sums stay in registers. */
INLINE void multiply_tile(const Product *product, int first, int rows, int column, uintptr_t ahead,
                          size_t pace) {
    const int width = tile_width(rows);
    const Buffer in = rows_from(product->in, first),
                 out = floats_from(rows_from(product->out, first), column);
    vec sums[TILE_ROWS][PANEL / LANES];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < width; v++) {
            sums[r][v] = product->add ? load((vec *)row_of(out, r) + v) : splat(0);
        }
    }
    const size_t strip = (size_t)STRIP * product->inputs;
    const bf16 *weights = product->panel + panel_index(product->inputs, column, 0);
    for (size_t at = 0, end = 2 * (size_t)product->pairs; at < end;
         at += 2, weights += 2 * STRIP, ahead += pace) {
        __builtin_prefetch((const void *)ahead);
        __builtin_prefetch((const void *)(ahead + strip * sizeof(bf16)));
        UNROLLED for (int turn = 0; turn < PAIR_TURNS; turn++) {
            /* Makes the compiler load the weights again, rather than spill sums to keep them. */
            __asm__("" : "+r"(weights));
            take_turn(sums, rows, turn, weights, strip, (Buffer){in.data + at * sizeof(input), in.stride});
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < width; v++) store((vec *)row_of(out, r) + v, sums[r][v]);
    }
}

INLINE uintptr_t multiply_rows(const Product *product, int first, int rows, uintptr_t ahead, size_t pace) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    for (int column = 0; column < PANEL; column += tile_width(rows) * LANES) {
        multiply_tile(product, first, rows, column, ahead, pace);
        ahead += pace * product->pairs;
    }
    return ahead;
}

INLINE int passes_for(int rows) {
    return rows / TILE_ROWS * tile_passes(TILE_ROWS) + tile_passes(rows % TILE_ROWS);
}

KERNEL void multiply(const Product *product) {
    size_t pace = blocks_of(passes_for(product->rows), PAIR_BYTES);
    uintptr_t ahead = product->ahead;
    for (int first = 0; first < product->rows; first += TILE_ROWS) {
        switch (min(TILE_ROWS, product->rows - first)) {
        case 1: ahead = multiply_rows(product, first, 1, ahead, pace); break;
        case 2: ahead = multiply_rows(product, first, 2, ahead, pace); break;
        case 3: ahead = multiply_rows(product, first, 3, ahead, pace); break;
        case 4: ahead = multiply_rows(product, first, 4, ahead, pace); break;
        case 5: ahead = multiply_rows(product, first, 5, ahead, pace); break;
        case 6: ahead = multiply_rows(product, first, 6, ahead, pace); break;
        case 7: ahead = multiply_rows(product, first, 7, ahead, pace); break;
        case 8: ahead = multiply_rows(product, first, 8, ahead, pace); break;
        }
    }
}
