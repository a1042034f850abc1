/* A loaded model: its weights, its KV pages and the buffers of a step.
 *
 * Weights, keys and values share one layout, the panel: 32 outputs by any even number of inputs, in bf16. So
 * one inner loop does them all. A panel is two strips of 16 outputs, because a core reads two streams from
 * memory faster than one. A strip is ordered [input / 2][output][input % 2].
 * With 8-bit weights, a strip of a matrix is instead a run of WeightSpans.
 * Sizes are padded to multiples of 32, and padding is always zero. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "pool.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Checkpoints and KV pages are little-endian, and are read as they are."
#endif

enum {
    CACHE_LINE = 64,
    PANEL = 32,
    STRIP = PANEL / 2,
    SPAN = 64,            /* The inputs that share a scale, where products are of integers. */
    PAGE_TOKENS = PANEL,  /* One head's keys in one page are one panel. */
    GATES = PANEL / 2,    /* A panel of the MLP holds this many gate outputs, then their up outputs. */
    BLOCK_TOKENS = 96,    /* The tokens that one item of work multiplies by one panel. */
    BLOCK_QUERIES = 24,   /* The queries that one item of work attends for. */
    BLOCK_SAMPLES = 48,   /* The samples whose logits exist at one time. */
    SEGMENT = 256,        /* Attention takes a softmax over this many positions at a time. */
    MAX_PARTIALS = 32768, /* Room for the results of segments that different threads compute. */
    MAX_STEP_TOKENS = 1024,
    MAX_STEP_SAMPLES = 256,
    LAYOUT_VERSION = 1, /* Matrices are kept in files. Raise it when any of their bytes would change. */
};

typedef uint16_t bf16;
typedef struct Kernels Kernels;
typedef struct Allocation Allocation;
typedef struct QueryBlock QueryBlock;
typedef struct Candidate Candidate;
typedef struct Choice Choice;
typedef struct ExpertBlock ExpertBlock;

typedef struct {
    int layers, hidden, mlp, heads, kv_heads, head_size, vocabulary, context, pages, threads;
    int tied, qk_norm, int8;
    int lent;   /* The matrices are in memory that the caller lends. */
    int window; /* The positions that a token attends to in a SLIDING layer, its own included. */
    float epsilon;
    /* These multiply embeddings, attention's scores, RoPE's cosines and sines, and what a layer adds. */
    float embedding_scale, score_scale, rope_scale, residual_scale;
    int experts, experts_per_token, expert_mlp; /* Zeros in a dense model. */
    int renormalize;                            /* The weights of a token's experts sum to 1. */
} Config;

/* How a layer differs from the plain kind, as bits. */
enum { NO_ROPE = 1, SPARSE = 2, SLIDING = 4 };

/* A weight is its step, from -127 to 127, times the scale of its output. */
typedef struct {
    bf16 scales[STRIP];
    int8_t steps[SPAN / 2][STRIP][2];
} WeightSpan;

/* What 8-bit weights multiply. With 16 bits, inputs lose almost nothing. */
typedef struct {
    float scale;
    int16_t steps[SPAN];
} InputSpan;

/* The first strips of all panels of all matrices lie end to end, and so do the second, which makes two long
 * streams. */
typedef struct Matrix {
    char *data;
    size_t apart; /* Bytes, from a panel's first strip to its second. */
    int panels, inputs;
    bool int8;
    const struct Matrix *next; /* The one that a step uses after this. */
} Matrix;

typedef struct {
    bool rotates, sparse;
    int window; /* The whole context, if it does not slide. */
    Matrix qkv, out;
    Matrix router; /* Empty in a dense layer. Always bf16: a small error can change a token's experts. */
    Matrix gate_up, down; /* In a sparse layer those of the first expert: see `of_expert`. */
    float *attention_norm, *mlp_norm, *qkv_bias, *q_norm, *k_norm;
} Layer;

/* Rows of numbers, `stride` bytes apart. Those that products read are in the format that the instruction set
 * multiplies ("inputs"); the others are floats. */
typedef struct {
    char *data;
    size_t stride;
} Buffer;

/* One thread's scratch memory. */
typedef struct {
    float *head;
    Buffer gathered;           /* The inputs of one expert's block, */
    int gathered_block;        /* whose number this is, or -1. */
    Buffer partial, total;     /* A row per query of a block. */
    float *adjusted, *weights; /* From here on, an entry per token of the vocabulary. */
    double *weight_sums;
    int *counts;
    Candidate *candidates, *ranked;
} Scratch;

typedef struct {
    Config config;
    int group;      /* Query heads per KV head. */
    int head_width; /* The head size, padded. */
    const Kernels *kernels;
    Pool *pool;
    Allocation *allocations; /* The newest first. Those before `lasting` matter only during a step. */
    Allocation *lasting;
    bool out_of_memory, running;

    char *matrices; /* Every matrix, or NULL while unloaded. */
    size_t matrix_bytes;
    bool writable;
    Matrix embedding, output;
    Layer *layers;
    float *final_norm, *frequencies;
    bf16 *kv; /* [page][layer][keys, values][KV head][PAGE_TOKENS * head_width] */

    Buffer residual, rotations, qkv; /* A row per token. */
    Buffer normed, attended, gated;  /* Inputs, a row per token. */
    Buffer quantized;                /* One of those as InputSpans, for 8-bit weights. */
    Buffer queries;                  /* Inputs, [KV head][token][query head of the group]. */
    Buffer partials, logits;
    QueryBlock *query_blocks;
    Scratch *scratch;

    Buffer router_logits;
    Choice *choices, *grouped; /* A step's choices of experts: by token, and by expert. */
    Buffer expert_gated;       /* Inputs, a row per entry of `grouped`. */
    Buffer expert_quantized;   /* Those as InputSpans. */
    ExpertBlock *expert_blocks;
    int *expert_rows; /* An entry per expert. */
} Model;

/* `kinds` has a byte of bits for each layer. NULL when memory or threads run out. */
Model *model_create(const Config *config, const char *kinds, const Kernels *kernels);
void model_destroy(Model *model);
/* `room` has `matrix_bytes`, or is NULL. */
void place_matrices(Model *model, char *room, bool writable);
/* Gives the memory of a step's buffers back to the system, until they are next touched. */
void release_buffers(const Model *model);

/* weights.c. Each returns false if the tensor is unknown or the data does not fit it. `expert` is 0 for a
 * matrix that is no expert's. */
bool store_rows(Model *model, const char *name, int layer, int expert, int first, const char *rows,
                size_t bytes);
bool store_vector(Model *model, const char *name, int layer, const char *floats, size_t bytes);
/* One output's weights, with their padding. */
void read_weights(const Matrix *matrix, int output, float *weights);

/* pages.c */
size_t wire_page_bytes(const Model *model);
void export_page(const Model *model, int page, char *wire);
void import_page(Model *model, int page, const char *wire);

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int blocks_of(int size, int count) { return (count + size - 1) / size; }
static inline int padded(int count) { return blocks_of(PANEL, count) * PANEL; }

static inline void *row_of(Buffer buffer, size_t row) { return buffer.data + row * buffer.stride; }
static inline Buffer rows_from(Buffer buffer, size_t row) {
    return (Buffer){row_of(buffer, row), buffer.stride};
}
static inline Buffer floats_from(Buffer buffer, size_t column) {
    return (Buffer){buffer.data + column * sizeof(float), buffer.stride};
}

/* Where a weight lies in consecutive panels of `inputs` inputs each. */
static inline size_t panel_index(size_t inputs, size_t output, size_t input) {
    return output / STRIP * STRIP * inputs + (input / 2 * STRIP + output % STRIP) * 2 + input % 2;
}

static inline int spans_of(const Matrix *matrix) { return blocks_of(SPAN, matrix->inputs); }

static inline size_t strip_bytes(const Matrix *matrix) {
    return matrix->int8 ? spans_of(matrix) * sizeof(WeightSpan) : STRIP * sizeof(bf16) * matrix->inputs;
}

static inline void *strip_of(const Matrix *matrix, int output) {
    return matrix->data + output / PANEL * strip_bytes(matrix) + output % PANEL / STRIP * matrix->apart;
}

/* How many times the layer has `gate_up` and `down`. */
static inline int copies_in(const Config *config, const Layer *layer) {
    return layer->sparse ? config->experts : 1;
}

/* A layer's experts have matrices of one size, which lie end to end. */
static inline Matrix of_expert(Matrix first, int expert) {
    first.data += (size_t)expert * first.panels * strip_bytes(&first);
    return first;
}

/* Keys have an output per token and an input per dimension. */
static inline bf16 *keys_of(const Model *model, int page, int layer, int kv_head) {
    size_t block = ((size_t)page * model->config.layers + layer) * 2 * model->config.kv_heads + kv_head;
    return model->kv + block * PAGE_TOKENS * model->head_width;
}

/* Values have an output per dimension and an input per token. */
static inline bf16 *values_of(const Model *model, int page, int layer, int kv_head) {
    return keys_of(model, page, layer, model->config.kv_heads + kv_head);
}

static inline void *query_of(const Model *model, int kv_head, int query) {
    return row_of(model->queries, (size_t)kv_head * MAX_STEP_TOKENS * model->group + query);
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The nearest integer, if that fits. Unlike a cast, this is defined for NaN. */
static inline int16_t nearest(float value) { return (int16_t)bits_of(value + 0x1.8p23f); }

static inline float from_bf16(bf16 value) { return float_of((uint32_t)value << 16); }

/* To the nearest, ties to even. The NaNs that arithmetic makes from bf16 numbers stay NaNs. */
static inline bf16 to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}
