/* The arithmetic. It is written once, in kernels/, and compiled for each instruction set by an isa_*.c file.
 *
 * Every result is a fixed sequence of operations on one token's numbers. Tiles only choose which results are
 * computed together, which is why batching, chunking and threads cannot change a bit. */
#pragma once

#include "step.h"

typedef struct {
    const Matrix *matrix;
    int index;
    const void *next; /* The weights that the thread will probably want after these. */
} Panel;

struct Kernels {
    const char *name;
    bool (*supported)(void);
    size_t input_bytes;

    /* RMS norm of a row of the residual, written as inputs. */
    void (*normalize)(const Model *model, const float *row, const float *weight, void *out);
    /* A row of inputs, as products with 8-bit weights take it. */
    void (*quantize)(const void *inputs, int count, InputSpan *spans);
    /* Set, or add to, one panel's 32 columns of `out`. */
    void (*project)(Panel panel, Buffer in, int rows, Buffer out, bool add);
    /* Add each row's product, times its choice's weight, to its token's row. At most BLOCK_TOKENS rows. */
    void (*scatter)(Panel panel, Buffer in, int rows, const Choice *choices, Buffer out);
    /* silu(gate) * up * scale for one panel, written as inputs. At most BLOCK_TOKENS rows. */
    void (*gate)(Panel panel, Buffer in, int rows, float scale, Buffer out);

    /* Finish a token's queries, keys and values (bias, norm, RoPE), and put them where attention reads. */
    void (*place)(const Model *model, const Scratch *scratch, int layer, int index, Token token);
    /* Attend over one segment. A partial result is a row per query: weighted values, peak score, sum of
     * weights. `next`, if it has a block, is only prefetched. */
    void (*attend)(const Model *model, int layer, Part part, Part next, Buffer partial);
    /* Fold the partial result of a later segment into that of all before it. */
    void (*merge)(const Model *model, const QueryBlock *block, int segment, Buffer partial, Buffer total);
    void (*finish)(const Model *model, int kv_head, const QueryBlock *block, Buffer total);

    /* For sampling. Counts are padded sizes, and NaN counts as minus infinity. */
    float (*peak)(const float *values, int count);
    /* out = exp((values - peak) * scale). Returns their sum. */
    float (*exponentiate)(const float *values, int count, float peak, float scale, float *out);
    /* The first index from `from` on whose value is at least `floor`, or else `count`. */
    int (*find)(const float *values, int from, int count, float floor);
};

extern const Kernels portable_kernels;
#ifdef __x86_64__
extern const Kernels avx512_kernels, avx2_kernels;
#endif
