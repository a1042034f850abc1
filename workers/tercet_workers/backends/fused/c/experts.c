/* A layer's mixture of experts. A step's tokens are grouped by expert, so each chosen expert is read from
 * memory once, and all of them run in two parallel phases: one gates, and one adds to the residual.
 *
 * A token's choices depend on its own logits alone, and its experts are added in the order of their numbers,
 * whichever other tokens they serve. So its bits depend on neither the batch nor the threads. */
#include <math.h>

#include "kernels.h"

enum {
    LEAD_BYTES = 512,    /* How much of each strip is fetched before a thread jumps to it. */
    SLABS_PER_THREAD = 5 /* See `slab_start`. */
};

static float rank_of(float logit) { return isnan(logit) ? -INFINITY : logit; }

/* The highest logits win, and of equal ones the lowest expert. Weights are a softmax of the logits. */
void choose_experts(const Model *model, int token) {
    const Config *config = &model->config;
    const int wanted = config->experts_per_token;
    const float *logits = row_of(model->router_logits, token);
    Choice *best = model->choices + (size_t)token * wanted;
    for (int expert = 0; expert < config->experts; expert++) {
        int at = min(expert, wanted);
        for (; at && rank_of(logits[expert]) > rank_of(logits[best[at - 1].expert]); at--) {
            if (at < wanted) best[at] = best[at - 1];
        }
        if (at < wanted) best[at] = (Choice){token, expert};
    }
    float peak = logits[best[0].expert], total = 0;
    for (int i = 0; i < wanted; i++) total += best[i].weight = expf(logits[best[i].expert] - peak);
    if (!config->renormalize) {
        total = 0;
        for (int expert = 0; expert < config->experts; expert++) total += expf(logits[expert] - peak);
    }
    for (int i = 0; i < wanted; i++) best[i].weight /= total;
}

/* A counting sort of `choices` into `grouped`. */
int group_by_expert(const Model *model, int tokens) {
    const Choice *choices = model->choices, *end = choices + tokens * model->config.experts_per_token;
    int *rows = memset(model->expert_rows, 0, model->config.experts * sizeof(int)), blocks = 0;
    for (const Choice *choice = choices; choice < end; choice++) rows[choice->expert]++;
    for (int expert = 0, first = 0; expert < model->config.experts; expert++) {
        int count = rows[expert];
        for (int done = 0; done < count; done += BLOCK_TOKENS) {
            model->expert_blocks[blocks++] =
                (ExpertBlock){expert, first + done, min(BLOCK_TOKENS, count - done)};
        }
        rows[expert] = first; /* From here on, the expert's next free row. */
        first += count;
    }
    for (const Choice *choice = choices; choice < end; choice++)
        model->grouped[rows[choice->expert]++] = *choice;
    return blocks;
}

typedef struct {
    const Model *model;
    const Matrix *matrix; /* The first expert's. */
    Buffer in;
    int blocks;
} ExpertJob;

static Matrix matrix_for(const ExpertJob *job, int block) {
    return of_expert(*job->matrix, job->model->expert_blocks[block].expert);
}

/* The panel to run, with a guess at the next. A product with few rows prefetches only what lies straight
 * ahead, so where the next panel is elsewhere, its start is fetched here. */
static Panel panel_before(const Matrix *matrix, int index, const Matrix *next_matrix, int next_index) {
    const char *own = strip_of(matrix, index * PANEL), *next = strip_of(next_matrix, next_index * PANEL);
    for (int at = 0; next != own + strip_bytes(matrix) && at < LEAD_BYTES; at += CACHE_LINE) {
        __builtin_prefetch((const void *)((uintptr_t)next + at));
        __builtin_prefetch((const void *)((uintptr_t)next + at + matrix->apart));
    }
    return (Panel){matrix, index, next};
}

/* The block's inputs as consecutive rows. A thread's items follow each other, so it seldom copies. */
static Buffer gather(const ExpertJob *job, int number, int thread) {
    const Model *model = job->model;
    Scratch *scratch = &model->scratch[thread];
    ExpertBlock block = model->expert_blocks[number];
    const Choice *choices = model->grouped + block.first;
    if (block.count == 1) return rows_from(job->in, choices->token);
    for (int r = 0; scratch->gathered_block != number && r < block.count; r++) {
        memcpy(row_of(scratch->gathered, r), row_of(job->in, choices[r].token), scratch->gathered.stride);
    }
    scratch->gathered_block = number;
    return scratch->gathered;
}

/* An item is a block times a panel. The pool gives a thread its own share forwards, and others' backwards. */
static void gate_panel(const void *argument, int item, int thread) {
    const ExpertJob *job = argument;
    const Model *model = job->model;
    const int panels = job->matrix->panels, items = job->blocks * panels, threads = model->config.threads;
    bool own = share_start(items, thread, threads) <= item && item < share_start(items, thread + 1, threads);
    int next = own ? min(item + 1, items - 1) : max(item - 1, 0);
    Matrix matrix = matrix_for(job, item / panels), next_matrix = matrix_for(job, next / panels);
    ExpertBlock block = model->expert_blocks[item / panels];
    Buffer in = gather(job, item / panels, thread), out = rows_from(model->expert_gated, block.first);
    Panel panel = panel_before(&matrix, item % panels, &next_matrix, next % panels);
    model->kernels->gate(panel, in, block.count, model->config.residual_scale, out);
}

void gate_experts(const Model *model, const Matrix *gate_up, Buffer in, int blocks) {
    for (int i = 0; i < model->config.threads; i++) model->scratch[i].gathered_block = -1;
    pool_run(model->pool, gate_panel, &(ExpertJob){model, gate_up, in, blocks}, blocks * gate_up->panels);
}

/* A slab is consecutive panels. Each of a thread's slabs has half of the panels that it has left, and the
 * last has the rest. The wide ones read long runs of memory, and the narrow ones let the threads end
 * together. */
static int slab_start(const ExpertJob *job, int slab) {
    int panels = job->matrix->panels, threads = job->model->config.threads, owner = slab / SLABS_PER_THREAD;
    int first = share_start(panels, owner, threads), end = share_start(panels, owner + 1, threads);
    return end - ((end - first) >> slab % SLABS_PER_THREAD);
}

/* An item takes a slab through every block in order, so only one thread adds to its columns. */
static void add_slab(const void *argument, int slab, int thread) {
    const ExpertJob *job = argument;
    const Model *model = job->model;
    const int first = slab_start(job, slab), end = slab_start(job, slab + 1);
    for (int number = 0; first < end && number < job->blocks; number++) {
        ExpertBlock block = model->expert_blocks[number];
        bool last = number + 1 == job->blocks;
        Matrix matrix = matrix_for(job, number), following = matrix_for(job, last ? 0 : number + 1);
        for (int index = first; index < end; index++) {
            Panel panel = index + 1 < end
                              ? panel_before(&matrix, index, &matrix, index + 1)
                              : panel_before(&matrix, index, &following, last ? end % matrix.panels : first);
            model->kernels->scatter(panel, rows_from(job->in, block.first), block.count,
                                    model->grouped + block.first, model->residual);
        }
    }
}

void add_experts(const Model *model, const Matrix *down, Buffer in, int blocks) {
    int slabs = blocks ? SLABS_PER_THREAD * model->config.threads : 0;
    pool_run(model->pool, add_slab, &(ExpertJob){model, down, in, blocks}, slabs);
}
