/* One step's rows, already checked, and the functions that run them. */
#pragma once

#include "model.h"

typedef struct {
    double temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
    int top_k;
    int top_logprobs; /* Negative: no log probabilities. */
    unsigned long long seed, choice;
    int biases;
    const int32_t *bias_tokens;
    const float *bias_values;
} Sampling;

typedef struct {
    int start, end, samples, prompt_length;
    int folded;             /* Leading pages that have only the step's one layer: see `layer_in`. */
    const int32_t *tokens;  /* From `start` on. */
    const int32_t *history; /* From position 0 on, if there are penalties. */
    const int32_t *pages;
    Sampling sampling;
} Row;

typedef struct {
    const Row *row;
    int position;
} Token;

struct Candidate {
    float score;
    int token;
};

typedef struct {
    Token after;
    const uint8_t *mask; /* Or NULL. */
    int token;           /* From here on, results. */
    float logprob;
    Candidate *top;
} Sample;

typedef struct {
    int row_count, token_count, sample_count;
    Row rows[MAX_STEP_TOKENS];
    Token tokens[MAX_STEP_TOKENS];
    Sample samples[MAX_STEP_SAMPLES];
} Step;

/* Queries of one row that share a KV head. A row's queries are numbered position * group + head of the group.
 */
struct QueryBlock {
    const Row *row;
    int position, head; /* Those of the first query. */
    int count;
    int window;
    int token;  /* The first query's token in the step. */
    int result; /* The row of `attended` for that token. */
};

/* What attention computes at one time: a block's queries for one KV head, over one segment. */
typedef struct {
    const QueryBlock *block;
    int kv_head, segment;
} Part;

/* One of the experts that the router chose for a token. */
struct Choice {
    int token, expert;
    float weight;
};

/* Consecutive entries of `grouped` that have one expert: at most BLOCK_TOKENS. */
struct ExpertBlock {
    int expert, first, count;
};

static inline int position_of(const Model *model, const QueryBlock *block, int query) {
    return block->position + (block->head + query) / model->group;
}

/* Where a row's page holds the layer. Folded pages share one page of memory, with a layer's place each. */
static inline int layer_in(const Model *model, const Row *row, int number, int layer) {
    return number < row->folded ? number % model->config.layers : layer;
}

/* Segments begin at fixed positions. Those that lie before every query's window are left out. */
static inline int first_segment(const QueryBlock *block) {
    return max(0, block->position + 1 - block->window) / SEGMENT;
}

static inline int segments_of(const Model *model, const QueryBlock *block) {
    return position_of(model, block, block->count - 1) / SEGMENT + 1 - first_segment(block);
}

void run_step(const Model *model, Step *step, int first_layer, int end_layer);
void run_attention(const Model *model, const Step *step, int layer, bool sampled_only);
/* experts.c, in the order of use. `in` has the operands of the product: by token, and then as in `grouped`.
 */
void choose_experts(const Model *model, int token);
/* Returns the number of blocks. */
int group_by_expert(const Model *model, int tokens);
void gate_experts(const Model *model, const Matrix *gate_up, Buffer in, int blocks);
void add_experts(const Model *model, const Matrix *down, Buffer in, int blocks);
/* `logits` is padded, and the padding is overwritten. */
void sample_token(const Model *model, const Scratch *scratch, float *logits, Sample *sample);
