/* A model's memory. All of it starts as zeros, and the system provides it only when it is first touched. */
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "kernels.h"

enum { HUGE_PAGE = 2 << 20 };

struct Allocation {
    Allocation *next;
    size_t bytes; /* The bytes after this header. */
};

/* Sizes are doubles, which cannot overflow and are exact for any size that could be had. */
static bool is_possible(double bytes) { return bytes < 0x1p52 && bytes < (double)(SIZE_MAX / 2); }

static void *allocate_aligned(Model *model, double bytes, size_t alignment) {
    bool possible = !model->out_of_memory && is_possible(bytes);
    Allocation *allocation = possible ? calloc(1, sizeof(Allocation) + alignment + (size_t)bytes) : NULL;
    if (!allocation) {
        model->out_of_memory = true;
        return NULL;
    }
    *allocation = (Allocation){model->allocations, alignment + (size_t)bytes};
    model->allocations = allocation;
    char *start = (char *)(allocation + 1);
    char *data = start + -(uintptr_t)start % alignment;
#ifdef __SANITIZE_ADDRESS__ /* The room for alignment would hide small overflows. */
    ASAN_POISON_MEMORY_REGION(start, data - start);
    ASAN_POISON_MEMORY_REGION(data + (size_t)bytes, start + alignment - data);
#endif
    return data;
}

static void *allocate(Model *model, double count, size_t size) {
    return allocate_aligned(model, count * size, CACHE_LINE);
}

/* For what is streamed through, where misses in the TLB would cost bandwidth. */
static void *allocate_huge(Model *model, double bytes) {
    void *data = allocate_aligned(model, bytes, bytes < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE);
#ifdef MADV_HUGEPAGE
    if (data && bytes >= HUGE_PAGE) madvise(data, (size_t)bytes, MADV_HUGEPAGE);
#endif
    return data;
}

/* Each row has a spare cache line, which keeps the rows of a tile out of each other's cache sets. */
static Buffer allocate_buffer(Model *model, double rows, int columns, size_t size) {
    size_t stride = padded(columns) * size + CACHE_LINE;
    return (Buffer){allocate(model, rows, stride), stride};
}

static float *allocate_vector(Model *model, int size) { return allocate(model, padded(size), sizeof(float)); }

static Matrix matrix_of(const Config *config, int outputs, int inputs) {
    return (Matrix){.panels = blocks_of(PANEL, outputs), .inputs = padded(inputs), .int8 = config->int8};
}

/* The bytes that it takes of each of the two streams. */
static double size_of(Matrix matrix) { return (double)matrix.panels * strip_bytes(&matrix); }

static int qkv_size(const Config *config) {
    return (config->heads + 2 * config->kv_heads) * config->head_size;
}

static void place_matrix(Matrix *matrix, int copies, char **room, size_t apart, const Matrix *next) {
    matrix->data = *room;
    matrix->apart = apart;
    matrix->next = next;
    *room += copies * (size_t)size_of(*matrix);
}

/* The matrices lie in the order in which a step reads them. */
void place_matrices(Model *model, char *room, bool writable) {
    model->matrices = room;
    model->writable = room && writable;
    if (!room) return;
    size_t apart = model->matrix_bytes / 2;
    for (Layer *layer = model->layers, *end = layer + model->config.layers; layer < end; layer++) {
        int copies = copies_in(&model->config, layer);
        place_matrix(&layer->qkv, 1, &room, apart, &layer->out);
        place_matrix(&layer->out, 1, &room, apart, layer->sparse ? &layer->router : &layer->gate_up);
        place_matrix(&layer->router, 1, &room, apart, &layer->router); /* No expert is known yet. */
        place_matrix(&layer->gate_up, copies, &room, apart, &layer->down);
        place_matrix(&layer->down, copies, &room, apart, layer + 1 == end ? &model->output : &layer[1].qkv);
    }
    place_matrix(&model->output, 1, &room, apart, &model->layers[0].qkv);
    model->embedding = model->output;
    if (!model->config.tied) place_matrix(&model->embedding, 1, &room, apart, NULL);
}

static Layer layer_of(const Config *config, char kind) {
    bool sparse = kind & SPARSE;
    int mlp = sparse ? config->expert_mlp : config->mlp;
    Matrix router = matrix_of(config, sparse ? config->experts : 0, config->hidden);
    router.int8 = false;
    return (Layer){
        .rotates = !(kind & NO_ROPE),
        .sparse = sparse,
        .window = kind & SLIDING ? config->window : config->context,
        .qkv = matrix_of(config, qkv_size(config), config->hidden),
        .out = matrix_of(config, config->hidden, config->heads * config->head_size),
        .router = router,
        .gate_up = matrix_of(config, 2 * mlp, config->hidden),
        .down = matrix_of(config, config->hidden, mlp),
    };
}

static double stream_bytes(const Model *model, const char *kinds) {
    const Config *config = &model->config;
    double bytes = (config->tied ? 1 : 2) * size_of(model->output);
    for (int i = 0; i < config->layers; i++) {
        Layer layer = layer_of(config, kinds[i]);
        bytes += size_of(layer.qkv) + size_of(layer.out) + size_of(layer.router);
        bytes += copies_in(config, &layer) * (size_of(layer.gate_up) + size_of(layer.down));
    }
    /* Products count the distance between the streams in spans, which routers do not come in. */
    return config->int8 ? ceil(bytes / sizeof(WeightSpan)) * sizeof(WeightSpan) : bytes;
}

static void allocate_weights(Model *model, const char *kinds) {
    const Config *config = &model->config;
    model->output = matrix_of(config, config->vocabulary, config->hidden);
    double bytes = 2 * stream_bytes(model, kinds);
    model->out_of_memory = !is_possible(bytes);
    char *room = config->lent ? NULL : allocate_huge(model, bytes);
    model->layers = allocate(model, config->layers, sizeof(Layer));
    if (model->out_of_memory) return;

    for (Layer *layer = model->layers; layer < model->layers + config->layers; layer++) {
        *layer = layer_of(config, *kinds++);
        layer->attention_norm = allocate_vector(model, config->hidden);
        layer->mlp_norm = allocate_vector(model, config->hidden);
        layer->qkv_bias = allocate_vector(model, qkv_size(config));
        layer->q_norm = allocate_vector(model, config->head_size);
        layer->k_norm = allocate_vector(model, config->head_size);
    }
    model->final_norm = allocate_vector(model, config->hidden);
    model->frequencies = allocate_vector(model, config->head_size / 2);
    model->matrix_bytes = (size_t)bytes;
    place_matrices(model, room, true);
}

/* A partial result of attention keeps its summary in the row's spare cache line. */
static Buffer allocate_partials(Model *model, int rows) {
    return allocate_buffer(model, rows, model->head_width, sizeof(float));
}

static Buffer allocate_spans(Model *model, double rows, int columns) {
    return allocate_buffer(model, rows, blocks_of(SPAN, columns) * sizeof(InputSpan), 1);
}

static void allocate_expert_buffers(Model *model) {
    const Config *config = &model->config;
    const double choices = (double)MAX_STEP_TOKENS * config->experts_per_token;
    size_t input = model->kernels->input_bytes;
    model->router_logits = allocate_buffer(model, MAX_STEP_TOKENS, config->experts, sizeof(float));
    model->choices = allocate(model, choices, sizeof(Choice));
    model->grouped = allocate(model, choices, sizeof(Choice));
    model->expert_gated = allocate_buffer(model, choices, config->expert_mlp, input);
    model->expert_quantized = allocate_spans(model, choices, config->expert_mlp);
    model->expert_blocks =
        allocate(model, config->experts + (int)choices / BLOCK_TOKENS, sizeof(ExpertBlock));
    model->expert_rows = allocate(model, config->experts, sizeof(int));
    for (int i = 0; model->scratch && i < config->threads; i++) {
        model->scratch[i].gathered = config->int8
                                         ? allocate_spans(model, BLOCK_TOKENS, config->hidden)
                                         : allocate_buffer(model, BLOCK_TOKENS, config->hidden, input);
    }
}

static void allocate_scratch(Model *model, Scratch *scratch) {
    int vocabulary = padded(model->config.vocabulary);
    scratch->head = allocate_vector(model, model->head_width);
    scratch->partial = allocate_partials(model, BLOCK_QUERIES);
    scratch->total = allocate_partials(model, BLOCK_QUERIES);
    scratch->adjusted = allocate_vector(model, vocabulary);
    scratch->weights = allocate_vector(model, vocabulary);
    scratch->weight_sums = allocate(model, vocabulary / PANEL, sizeof(double));
    scratch->counts = allocate(model, vocabulary, sizeof(int));
    scratch->candidates = allocate(model, vocabulary, sizeof(Candidate));
    scratch->ranked = allocate(model, vocabulary, sizeof(Candidate));
}

static void allocate_buffers(Model *model) {
    const Config *config = &model->config;
    const double tokens = MAX_STEP_TOKENS;
    size_t input = model->kernels->input_bytes;
    model->scratch = allocate(model, config->threads, sizeof(Scratch));
    model->lasting = model->allocations;
    model->residual = allocate_buffer(model, tokens, config->hidden, sizeof(float));
    model->rotations = allocate_buffer(model, tokens, config->head_size, sizeof(float));
    model->qkv = allocate_buffer(model, tokens, qkv_size(config), sizeof(float));
    model->normed = allocate_buffer(model, tokens, config->hidden, input);
    model->attended = allocate_buffer(model, tokens, config->heads * config->head_size, input);
    model->gated = allocate_buffer(model, tokens, config->mlp, input);
    int widest = max(config->hidden, max(config->heads * config->head_size, config->mlp));
    model->quantized = allocate_spans(model, tokens, widest);
    model->queries = allocate_buffer(model, tokens * config->heads, config->head_size, input);
    model->partials = allocate_partials(model, MAX_PARTIALS);
    model->logits = allocate_buffer(model, BLOCK_SAMPLES, config->vocabulary, sizeof(float));
    model->query_blocks =
        allocate(model, tokens * blocks_of(BLOCK_QUERIES, model->group), sizeof(QueryBlock));
    for (int i = 0; model->scratch && i < config->threads; i++) allocate_scratch(model, &model->scratch[i]);
    if (config->experts) allocate_expert_buffers(model);
}

void release_buffers(const Model *model) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (const Allocation *it = model->allocations; it != model->lasting; it = it->next) {
        uintptr_t start = (uintptr_t)(it + 1), end = (start + it->bytes) / page * page;
        start += -start % page;
        if (start < end) madvise((void *)start, end - start, MADV_DONTNEED);
    }
}

Model *model_create(const Config *config, const char *kinds, const Kernels *kernels) {
    Model *model = calloc(1, sizeof(Model));
    if (!model) return NULL;
    model->config = *config;
    model->kernels = kernels;
    model->group = config->heads / config->kv_heads;
    model->head_width = padded(config->head_size);
    allocate_weights(model, kinds);
    double kv_blocks = 2.0 * config->pages * config->layers * config->kv_heads;
    model->kv = allocate_huge(model, kv_blocks * PAGE_TOKENS * model->head_width * sizeof(bf16));
    allocate_buffers(model);
    if (!model->out_of_memory) model->pool = pool_start(config->threads);
    if (model->pool) return model;
    model_destroy(model);
    return NULL;
}

void model_destroy(Model *model) {
    if (model->pool) pool_stop(model->pool);
    while (model->allocations) {
        Allocation *next = model->allocations->next;
        free(model->allocations);
        model->allocations = next;
    }
    free(model);
}
