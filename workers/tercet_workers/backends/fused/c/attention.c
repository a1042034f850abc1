/* Shares a layer's attention out among the threads.
 *
 * An item of work is a block of queries for one KV head. When there are too few of those, as when one long
 * sequence decodes, each segment is an item too. Segments are merged in the same order either way. */
#include "kernels.h"

enum { ITEMS_PER_THREAD = 8 /* Enough items to balance the threads. */ };

typedef struct {
    const Model *model;
    int layer, blocks;
    int segments, queries; /* The most segments in any block. */
} Attention;

static void add_blocks(Attention *job, const Row *row, int positions, int token, int result) {
    const Model *model = job->model;
    int group = model->group, first = row->end - positions, window = model->layers[job->layer].window;
    for (int query = 0; query < positions * group; query += BLOCK_QUERIES) {
        int offset = query / group, count = min(BLOCK_QUERIES, positions * group - query);
        QueryBlock *block = &model->query_blocks[job->blocks++];
        *block =
            (QueryBlock){row, first + offset, query % group, count, window, token + offset, result + offset};
        job->segments = max(job->segments, segments_of(model, block));
        job->queries = max(job->queries, count);
    }
}

/* In this file a block's segments are numbered from its first.
 * No part, if the block has no such segment or the step no such block. */
static Part part_of(const Attention *job, int whole, int segment) {
    const QueryBlock *block = &job->model->query_blocks[whole % job->blocks];
    int kv_head = whole / job->blocks;
    bool exists = kv_head < job->model->config.kv_heads && segment < segments_of(job->model, block);
    return (Part){exists ? block : NULL, kv_head, first_segment(block) + segment};
}

/* A thread takes its items in order, so it can tell which keys it will want next. */
static void attend(const Attention *job, int whole, int segment, Buffer partial) {
    Part part = part_of(job, whole, segment), next = part_of(job, whole, segment + 1);
    if (!next.block) next = part_of(job, whole + 1, 0);
    if (part.block) job->model->kernels->attend(job->model, job->layer, part, next, partial);
}

static void attend_whole(const void *argument, int whole, int thread) {
    const Attention *job = argument;
    const Model *model = job->model;
    const Scratch *scratch = &model->scratch[thread];
    const QueryBlock *block = &model->query_blocks[whole % job->blocks];
    attend(job, whole, 0, scratch->total);
    for (int segment = 1; segment < segments_of(model, block); segment++) {
        attend(job, whole, segment, scratch->partial);
        model->kernels->merge(model, block, first_segment(block) + segment, scratch->partial, scratch->total);
    }
    model->kernels->finish(model, whole / job->blocks, block, scratch->total);
}

static Buffer partial_of(const Attention *job, int whole, int segment) {
    return rows_from(job->model->partials, (whole * job->segments + segment) * job->queries);
}

static void attend_segment(const void *argument, int item, int thread) {
    const Attention *job = argument;
    int whole = item / job->segments, segment = item % job->segments;
    attend(job, whole, segment, partial_of(job, whole, segment));
}

static void merge_segments(const void *argument, int whole, int thread) {
    const Attention *job = argument;
    const Model *model = job->model;
    const QueryBlock *block = &model->query_blocks[whole % job->blocks];
    Buffer total = partial_of(job, whole, 0);
    for (int segment = 1; segment < segments_of(model, block); segment++) {
        model->kernels->merge(model, block, first_segment(block) + segment, partial_of(job, whole, segment),
                              total);
    }
    model->kernels->finish(model, whole / job->blocks, block, total);
}

/* Fills `attended` with a row for every token of the step, or only for those that are sampled after. */
void run_attention(const Model *model, const Step *step, int layer, bool sampled_only) {
    Attention job = {.model = model, .layer = layer};
    for (int r = 0, tokens = 0, results = 0; r < step->row_count; r++) {
        const Row *row = &step->rows[r];
        int positions = sampled_only ? row->samples : row->end - row->start;
        tokens += row->end - row->start;
        add_blocks(&job, row, positions, tokens - positions, results);
        results += positions;
    }
    int items = job.blocks * model->config.kv_heads, threads = model->config.threads;
    bool few = threads > 1 && items < ITEMS_PER_THREAD * threads;
    if (few && job.segments > 1 && (int64_t)items * job.segments * job.queries <= MAX_PARTIALS) {
        pool_run(model->pool, attend_segment, &job, items * job.segments);
        pool_run(model->pool, merge_segments, &job, items);
    } else {
        pool_run(model->pool, attend_whole, &job, items);
    }
}
