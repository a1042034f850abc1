/* The forward pass. `run_step`, at the end, is the one description of a step; the rest shares it out. */
#include <math.h>

#include "kernels.h"

enum { TOKENS_PER_ITEM = 8 };

/* Work that is done token by token. */
typedef struct TokenJob {
    const Model *model;
    void (*work)(const struct TokenJob *job, int index, int thread);
    int count;
    const Step *step;
    int layer;
    const float *norm;
    Buffer in, out;
    int inputs;
} TokenJob;

static void work_on_tokens(const void *argument, int item, int thread) {
    const TokenJob *job = argument;
    int first = item * TOKENS_PER_ITEM, end = min(job->count, first + TOKENS_PER_ITEM);
    for (int index = first; index < end; index++) job->work(job, index, thread);
}

static void for_each_token(TokenJob job) {
    pool_run(job.model->pool, work_on_tokens, &job, blocks_of(TOKENS_PER_ITEM, job.count));
}

/* Look up a token's embedding, and the cosines and sines of its position, which all layers use. */
static void embed_token(const TokenJob *job, int index, int thread) {
    const Model *model = job->model;
    Token token = job->step->tokens[index];
    int id = token.row->tokens[token.position - token.row->start], half = model->config.head_size / 2;
    float *residual = row_of(model->residual, index), *rotation = row_of(model->rotations, index);
    read_weights(&model->embedding, id, residual);
    for (int i = 0; i < model->config.hidden; i++) residual[i] *= model->config.embedding_scale;
    for (int d = 0; d < half; d++) {
        float angle = (float)token.position * model->frequencies[d]; /* Rounded, as it was in training. */
        rotation[d] = (float)cos(angle) * model->config.rope_scale;
        rotation[half + d] = (float)sin(angle) * model->config.rope_scale;
    }
}

static void normalize_token(const TokenJob *job, int index, int thread) {
    const Model *model = job->model;
    model->kernels->normalize(model, row_of(model->residual, index), job->norm, row_of(model->normed, index));
}

static void place_token(const TokenJob *job, int index, int thread) {
    const Model *model = job->model;
    model->kernels->place(model, &model->scratch[thread], job->layer, index, job->step->tokens[index]);
}

static void quantize_token(const TokenJob *job, int index, int thread) {
    job->model->kernels->quantize(row_of(job->in, index), job->inputs, row_of(job->out, index));
}

static void route_token(const TokenJob *job, int index, int thread) { choose_experts(job->model, index); }

static void normalize(const Model *model, const float *norm, int count) {
    for_each_token((TokenJob){model, normalize_token, count, .norm = norm});
}

/* Rows of inputs as the matrix multiplies them: unchanged, or quantised into `room`. */
static Buffer operands_for(const Model *model, const Matrix *matrix, Buffer in, int count, Buffer room) {
    if (!matrix->int8) return in;
    for_each_token((TokenJob){model, quantize_token, count, .in = in, .out = room, .inputs = matrix->inputs});
    return room;
}

typedef enum { SET, ADD, GATE } Outcome;

/* An item is a block of rows times a panel. */
typedef struct {
    const Model *model;
    const Matrix *matrix;
    Buffer in, out;
    int count;
    Outcome outcome;
} ProductJob;

static int items_of(const ProductJob *job, const Matrix *matrix) {
    return blocks_of(BLOCK_TOKENS, job->count) * matrix->panels;
}

static int first_item(const ProductJob *job, const Matrix *matrix, int thread) {
    return share_start(items_of(job, matrix), thread, job->model->config.threads);
}

/* A guess at what the pool will give the thread: the rest of its share, and then its share of the next
 * product. A thread that is helping with another's share has nothing more to fetch. */
static const void *next_panel(const ProductJob *job, int item, int thread) {
    const Matrix *matrix = job->matrix;
    int first = first_item(job, matrix, thread), end = first_item(job, matrix, thread + 1);
    if (item + 1 == end) {
        matrix = matrix->next;
        item = first_item(job, matrix, thread);
    } else if (first <= item && item < end) {
        item++;
    }
    return strip_of(matrix, item % matrix->panels * PANEL);
}

static void multiply_panel(const void *argument, int item, int thread) {
    const ProductJob *job = argument;
    const Kernels *kernels = job->model->kernels;
    Panel panel = {job->matrix, item % job->matrix->panels, next_panel(job, item, thread)};
    int first = item / job->matrix->panels * BLOCK_TOKENS, rows = min(BLOCK_TOKENS, job->count - first);
    Buffer in = rows_from(job->in, first), out = rows_from(job->out, first);
    if (job->outcome == GATE) kernels->gate(panel, in, rows, job->model->config.residual_scale, out);
    else kernels->project(panel, in, rows, out, job->outcome == ADD);
}

static void multiply(const Model *model, Buffer in, int count, const Matrix *matrix, Outcome outcome,
                     Buffer out) {
    in = operands_for(model, matrix, in, count, model->quantized);
    ProductJob job = {model, matrix, in, out, count, outcome};
    pool_run(model->pool, multiply_panel, &job, items_of(&job, matrix));
}

/* Move the rows of the residual that are sampled after to its front. */
static void keep_sampled(const Model *model, const Step *step) {
    for (int r = 0, tokens = 0, kept = 0; r < step->row_count; r++) {
        const Row *row = &step->rows[r];
        tokens += row->end - row->start;
        memmove(row_of(model->residual, kept), row_of(model->residual, tokens - row->samples),
                row->samples * model->residual.stride);
        kept += row->samples;
    }
}

static void run_mlp(const Model *model, const Layer *weights, int count) {
    multiply(model, model->normed, count, &weights->gate_up, GATE, model->gated);
    multiply(model, model->gated, count, &weights->down, ADD, model->residual);
}

static void run_experts(const Model *model, const Layer *weights, int count) {
    multiply(model, model->normed, count, &weights->router, SET, model->router_logits);
    for_each_token((TokenJob){model, route_token, count});
    int blocks = group_by_expert(model, count), choices = count * model->config.experts_per_token;

    Buffer in = operands_for(model, &weights->gate_up, model->normed, count, model->quantized);
    gate_experts(model, &weights->gate_up, in, blocks);
    in = operands_for(model, &weights->down, model->expert_gated, choices, model->expert_quantized);
    add_experts(model, &weights->down, in, blocks);
}

static void run_layer(const Model *model, const Step *step, int layer) {
    const Layer *weights = &model->layers[layer];
    int count = step->token_count;
    normalize(model, weights->attention_norm, count);
    multiply(model, model->normed, count, &weights->qkv, SET, model->qkv);
    for_each_token((TokenJob){model, place_token, count, step, .layer = layer});

    /* Once the last keys and values are stored, only the tokens that are sampled after still matter. */
    bool last = layer == model->config.layers - 1;
    if (last) {
        keep_sampled(model, step);
        count = step->sample_count;
    }
    run_attention(model, step, layer, last);
    multiply(model, model->attended, count, &weights->out, ADD, model->residual);

    normalize(model, weights->mlp_norm, count);
    (weights->sparse ? run_experts : run_mlp)(model, weights, count);
}

typedef struct {
    const Model *model;
    Sample *samples;
} SampleJob;

static void sample_item(const void *argument, int item, int thread) {
    const SampleJob *job = argument;
    sample_token(job->model, &job->model->scratch[thread], row_of(job->model->logits, item),
                 &job->samples[item]);
}

static void run_samples(const Model *model, Step *step) {
    normalize(model, model->final_norm, step->sample_count);
    for (int first = 0; first < step->sample_count; first += BLOCK_SAMPLES) {
        int count = min(BLOCK_SAMPLES, step->sample_count - first);
        multiply(model, rows_from(model->normed, first), count, &model->output, SET, model->logits);
        pool_run(model->pool, sample_item, &(SampleJob){model, step->samples + first}, count);
    }
}

/* Between calls for consecutive ranges of layers, the step's state is `residual` and `rotations`. */
void run_step(const Model *model, Step *step, int first_layer, int end_layer) {
    if (first_layer == 0) for_each_token((TokenJob){model, embed_token, step->token_count, .step = step});
    for (int layer = first_layer; layer < end_layer; layer++) run_layer(model, step, layer);
    if (end_layer == model->config.layers) run_samples(model, step);
}
