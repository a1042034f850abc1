/* Rows of 16-bit integers times one panel of 8-bit weights.
 *
 * A span's products are summed exactly, as integers. Each output is then one chain of multiply-adds over the
 * spans in order, whatever tile it falls in. */
#pragma once

#include <float.h>

#include "product.h"

enum { MOST_INPUT = 32767 };

typedef struct {
    const WeightSpan *panel;
    size_t apart; /* Spans, from the start of one strip to that of the other. */
    int spans;
    Buffer in /* Of InputSpan. */, out;
    int rows;
    bool add;
    uintptr_t ahead; /* A panel's worth of bytes is prefetched from here, evenly over the product. */
} Int8Product;

INLINE void quantize_span(const input *values, InputSpan *span) {
    int32_t most = 0; /* Magnitudes are in the same order as their bits, with NaN above all. */
    for (int i = 0; i < SPAN; i++) most = max(most, bits_of(from_input(values[i])) & INT32_MAX);
    span->scale = float_of(most) / MOST_INPUT;
    float inverse = span->scale >= FLT_MIN ? 1 / span->scale : 0;
    for (int i = 0; i < SPAN; i++) span->steps[i] = nearest(from_input(values[i]) * inverse);
}

KERNEL void quantize(const void *inputs, int count, InputSpan *spans) {
    const input *values = inputs;
    for (; count >= SPAN; count -= SPAN, values += SPAN) quantize_span(values, spans++);
    if (!count) return;
    input last[SPAN] = {0};
    memcpy(last, values, count * sizeof(input));
    quantize_span(last, spans);
}

/* Where a tile's vector `v` lies, given the span and the column of its first. */
#define OF_VECTOR(span, apart, column, v, field)                                                             \
    (&(span)[(v) * LANES / STRIP * (apart)].field[(column) + (v) * LANES % STRIP])

INLINE words both_steps(const InputSpan *span, size_t pair) {
    uint32_t both;
    memcpy(&both, span->steps + 2 * pair, sizeof both);
    return both + (words){0};
}

INLINE vec load_scales(const bf16 *scales) {
    halves narrow;
    memcpy(&narrow, scales, sizeof narrow);
    return (vec)(__builtin_convertvector(narrow, words) << 16);
}

/* As in `take_turn`, the operands of the tile's shorter side are held in registers. */
INLINE void add_pair(words sums[][PANEL / LANES], int rows, const WeightSpan *span, size_t apart, int column,
                     Buffer in, size_t pair) {
    const int width = tile_width(rows);
    words held[TILE_ROWS];
    if (width < rows) {
        UNROLLED for (int v = 0; v < width; v++) {
            held[v] = widen(OF_VECTOR(span, apart, column, v, steps[pair]));
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            words passing = both_steps(row_of(in, r), pair);
            UNROLLED for (int v = 0; v < width; v++) sums[r][v] = add_steps(sums[r][v], held[v], passing);
        }
    } else {
        UNROLLED for (int r = 0; r < rows; r++) held[r] = both_steps(row_of(in, r), pair);
        UNROLLED for (int v = 0; v < width; v++) {
            words passing = widen(OF_VECTOR(span, apart, column, v, steps[pair]));
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = add_steps(sums[r][v], passing, held[r]);
        }
    }
}

/* `rows` is a constant wherever this is inlined, so the loops unroll and the sums stay in registers. */
INLINE uintptr_t multiply_int8_tile(const Int8Product *product, int first, int rows, int column,
                                    uintptr_t ahead, size_t pace) {
    const int width = tile_width(rows);
    const size_t apart = product->apart;
    const Buffer out = floats_from(rows_from(product->out, first), column);
    Buffer in = rows_from(product->in, first);
    UNROLLED for (int r = 0; r < rows; r++) {
        if (!product->add) memset(row_of(out, r), 0, width * sizeof(vec));
    }
    const WeightSpan *span = product->panel + column / STRIP * apart;
    for (int left = product->spans; left; left--, span++, in.data += sizeof(InputSpan)) {
        words sums[TILE_ROWS][PANEL / LANES] = {0};
        ROLLED for (size_t pair = 0; pair < SPAN / 2; pair += 2, ahead += pace) {
            __builtin_prefetch((const void *)ahead);
            __builtin_prefetch((const void *)(ahead + apart * sizeof(WeightSpan)));
            add_pair(sums, rows, span, apart, column % STRIP, in, pair);
            add_pair(sums, rows, span, apart, column % STRIP, in, pair + 1);
        }
        UNROLLED for (int v = 0; v < width; v++) {
            vec scales = load_scales(OF_VECTOR(span, apart, column % STRIP, v, scales));
            UNROLLED for (int r = 0; r < rows; r++) {
                vec sum = __builtin_convertvector((flags)sums[r][v], vec), *total = (vec *)row_of(out, r) + v;
                store(total, multiply_add(sum, scales * ((InputSpan *)row_of(in, r))->scale, load(total)));
            }
        }
    }
    return ahead;
}

INLINE uintptr_t multiply_int8_rows(const Int8Product *product, int first, int rows, uintptr_t ahead,
                                    size_t pace) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    for (int column = 0; column < PANEL; column += tile_width(rows) * LANES) {
        ahead = multiply_int8_tile(product, first, rows, column, ahead, pace);
    }
    return ahead;
}

KERNEL void multiply_int8(const Int8Product *product) {
    size_t pace = blocks_of(passes_for(product->rows), sizeof(WeightSpan) / (SPAN / 4));
    uintptr_t ahead = product->ahead;
    for (int first = 0; first < product->rows; first += TILE_ROWS) {
        switch (min(TILE_ROWS, product->rows - first)) {
        case 1: ahead = multiply_int8_rows(product, first, 1, ahead, pace); break;
        case 2: ahead = multiply_int8_rows(product, first, 2, ahead, pace); break;
        case 3: ahead = multiply_int8_rows(product, first, 3, ahead, pace); break;
        case 4: ahead = multiply_int8_rows(product, first, 4, ahead, pace); break;
        case 5: ahead = multiply_int8_rows(product, first, 5, ahead, pace); break;
        case 6: ahead = multiply_int8_rows(product, first, 6, ahead, pace); break;
        case 7: ahead = multiply_int8_rows(product, first, 7, ahead, pace); break;
        case 8: ahead = multiply_int8_rows(product, first, 8, ahead, pace); break;
        }
    }
}
