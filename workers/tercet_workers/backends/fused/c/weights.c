/* Puts a checkpoint's tensors, known by the last part of their Hugging Face names, in their places. */
#include <float.h>

#include "model.h"

enum { MOST_WEIGHT = 127 };

typedef struct {
    const char *name;
    const Matrix *matrix;
    int outputs, inputs;
    int offset; /* Where the tensor's outputs begin among the matrix's. */
} MatrixPlace;

typedef struct {
    const char *name;
    float *vector;
    int size;
} VectorPlace;

static void pack_row(const Matrix *matrix, int output, const char *row, int inputs) {
    bf16 *to = (bf16 *)strip_of(matrix, output) + panel_index(matrix->inputs, output % STRIP, 0);
    for (int pair = 0; pair < inputs / 2; pair++, to += 2 * STRIP, row += 2 * sizeof(bf16)) {
        memcpy(to, row, 2 * sizeof(bf16));
    }
    if (inputs % 2) memcpy(to, row, sizeof(bf16));
}

/* The scale is rounded up, so that no step is out of range. It is not finite if some weight is not. */
static void quantize_span(const bf16 weights[SPAN], WeightSpan *span, int column) {
    int16_t most = 0; /* Magnitudes are in the same order as their bits, with NaN above all. */
    for (int i = 0; i < SPAN; i++) {
        int16_t magnitude = weights[i] & INT16_MAX;
        most = magnitude > most ? magnitude : most;
    }
    span->scales[column] = (bf16)((bits_of(from_bf16(most) / MOST_WEIGHT) + 0xFFFF) >> 16);
    float scale = from_bf16(span->scales[column]), inverse = scale >= FLT_MIN ? 1 / scale : 0;
    int8_t steps[SPAN];
    for (int i = 0; i < SPAN; i++) steps[i] = (int8_t)nearest(from_bf16(weights[i]) * inverse);
    for (int pair = 0; pair < SPAN / 2; pair++) memcpy(span->steps[pair][column], steps + 2 * pair, 2);
}

static void quantize_row(const Matrix *matrix, int output, const char *row, int inputs) {
    WeightSpan *span = strip_of(matrix, output);
    for (bf16 weights[SPAN]; inputs > 0; inputs -= SPAN, span++) {
        if (inputs < SPAN) {
            memset(weights, 0, sizeof weights);
            memcpy(weights, row, inputs * sizeof(bf16));
        } else {
            memcpy(weights, row, sizeof weights);
            row += sizeof weights;
        }
        quantize_span(weights, span, output % STRIP);
    }
}

void read_weights(const Matrix *matrix, int output, float *weights) {
    const void *strip = strip_of(matrix, output);
    for (int i = 0, column = output % STRIP; i < matrix->inputs; i++) {
        if (matrix->int8) {
            const WeightSpan *span = (const WeightSpan *)strip + i / SPAN;
            weights[i] = span->steps[i % SPAN / 2][column][i % 2] * from_bf16(span->scales[column]);
        } else {
            weights[i] = from_bf16(((const bf16 *)strip)[panel_index(matrix->inputs, column, i)]);
        }
    }
}

static bool pack_rows(const MatrixPlace *place, bool interleaved, int first, const char *rows, size_t bytes) {
    size_t row_bytes = place->inputs * sizeof(bf16), count = bytes / row_bytes;
    if (bytes % row_bytes || first < 0 || first + count > (size_t)place->outputs) return false;
    for (int row = first; row < first + (int)count; row++, rows += row_bytes) {
        int output = place->offset + (interleaved ? row / GATES * PANEL + row % GATES : row);
        (place->matrix->int8 ? quantize_row : pack_row)(place->matrix, output, rows, place->inputs);
    }
    return true;
}

bool store_rows(Model *model, const char *name, int layer, int expert, int first, const char *rows,
                size_t bytes) {
    const Config *config = &model->config;
    if (layer < 0 || layer >= config->layers || !model->writable) return false;
    const Layer *weights = &model->layers[layer];
    if (expert < 0 || expert >= copies_in(config, weights)) return false;
    const Matrix gate_up = of_expert(weights->gate_up, expert), down = of_expert(weights->down, expert);
    int mlp = weights->sparse ? config->expert_mlp : config->mlp;
    int hidden = config->hidden, q = config->heads * config->head_size,
        kv = config->kv_heads * config->head_size;
    const MatrixPlace places[] = {
        {"embed_tokens", &model->embedding, config->vocabulary, hidden, 0},
        {"lm_head", &model->output, config->vocabulary, hidden, 0},
        {"q_proj", &weights->qkv, q, hidden, 0},
        {"k_proj", &weights->qkv, kv, hidden, q},
        {"v_proj", &weights->qkv, kv, hidden, q + kv},
        {"o_proj", &weights->out, hidden, q, 0},
        {"router", &weights->router, weights->sparse ? config->experts : 0, hidden, 0},
        {"gate_proj", &gate_up, mlp, hidden, 0},
        {"up_proj", &gate_up, mlp, hidden, GATES},
        {"down_proj", &down, hidden, mlp, 0},
        {0},
    };
    const MatrixPlace *place = places;
    while (place->name && strcmp(place->name, name)) place++;
    return place->name && pack_rows(place, place->matrix == &gate_up, first, rows, bytes);
}

bool store_vector(Model *model, const char *name, int layer, const char *floats, size_t bytes) {
    const Config *config = &model->config;
    if (layer < 0 || layer >= config->layers) return false;
    const Layer *weights = &model->layers[layer];
    int q = config->heads * config->head_size, kv = config->kv_heads * config->head_size;
    const VectorPlace places[] = {
        {"norm", model->final_norm, config->hidden},
        {"inv_freq", model->frequencies, config->head_size / 2},
        {"input_layernorm", weights->attention_norm, config->hidden},
        {"post_attention_layernorm", weights->mlp_norm, config->hidden},
        {"q_norm", weights->q_norm, config->head_size},
        {"k_norm", weights->k_norm, config->head_size},
        {"q_proj", weights->qkv_bias, q},
        {"k_proj", weights->qkv_bias + q, kv},
        {"v_proj", weights->qkv_bias + q + kv, kv},
        {0},
    };
    const VectorPlace *place = places;
    while (place->name && strcmp(place->name, name)) place++;
    if (!place->name || bytes != place->size * sizeof(float)) return false;
    memcpy(place->vector, floats, bytes);
    return true;
}
