/* From logits to a token. Only the tokens that are reported get sorted.
 *
 * Tokens rank by score, then by lowest id, and a NaN ranks last. The draw walks the tokens that pass the
 * filters in order of id, with a random number that is a hash of the seed, the choice and the position. */
#include <float.h>
#include <math.h>

#include "kernels.h"

enum {
    RUN = 512,      /* Weights are summed in runs of this many, so that a draw can skip them. */
    NEIGHBOURS = 16 /* Where a search finds one candidate, it checks this many tokens before searching on. */
};

typedef struct {
    const Kernels *kernels;
    const Scratch *scratch;
    const float *scores;
    int size, width; /* Of the vocabulary, and padded. */
} Scores;

/* The finaliser of SplitMix64. */
static uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static double uniform(const Sampling *sampling, int position) {
    return (double)(mix(mix(mix(sampling->seed) ^ sampling->choice) ^ position) >> 11) * 0x1p-53;
}

static bool allows(const uint8_t *mask, int token) { return !mask || mask[token / 8] >> token % 8 & 1; }

static void penalize(float *scores, int *counts, Token after) {
    const Row *row = after.row;
    const Sampling *sampling = &row->sampling;
    /* A count is 1 for a token that has appeared, plus its appearances in the output. All end as 0 again. */
    for (int i = 0; i <= after.position; i++) {
        int *count = &counts[row->history[i]];
        *count = max(*count, 1) + (i >= row->prompt_length);
    }
    for (int i = 0; i <= after.position; i++) {
        int token = row->history[i], outputs = counts[token] - 1;
        if (outputs < 0) continue;
        counts[token] = 0;
        double score = scores[token];
        score = score > 0 ? score / sampling->repetition_penalty : score * sampling->repetition_penalty;
        if (outputs) score -= sampling->presence_penalty + outputs * sampling->frequency_penalty;
        scores[token] = (float)score;
    }
}

/* A byte of the mask at a time, with no branch to mispredict. What it covers past `size` is padding. */
static void apply_mask(float *scores, const uint8_t *mask, int size) {
    typedef int32_t eight __attribute__((vector_size(32), aligned(4), may_alias));
    const eight places = {0, 1, 2, 3, 4, 5, 6, 7};
    const int32_t minus_infinity = (int32_t)0xFF800000;
    eight *group = (eight *)scores;
    for (int byte = 0; byte < blocks_of(8, size); byte++) {
        eight banned = (((1 << places & mask[byte]) - 1) >> 31);
        group[byte] = (group[byte] & ~banned) | (minus_infinity & banned);
    }
}

/* The scores after bias, penalties and mask. The logits stay as they are. */
static Scores adjust(Scores logits, const Sample *sample) {
    const Row *row = sample->after.row;
    const Sampling *sampling = &row->sampling;
    if (!sampling->biases && !row->history && !sample->mask) return logits;
    float *scores = memcpy(logits.scratch->adjusted, logits.scores, logits.width * sizeof(float));
    for (int i = 0; i < sampling->biases; i++) scores[sampling->bias_tokens[i]] += sampling->bias_values[i];
    if (row->history) penalize(scores, logits.scratch->counts, sample->after);
    if (sample->mask) apply_mask(scores, sample->mask, logits.size);
    logits.scores = scores;
    return logits;
}

/* Fill the scratch with exp((score - peak) * scale) and the sums of its runs. Returns the total. */
static double weigh(Scores all, float peak, float scale) {
    double total = 0;
    for (int first = 0; first < all.width; first += RUN) {
        int count = min(RUN, all.width - first);
        float sum =
            all.kernels->exponentiate(all.scores + first, count, peak, scale, all.scratch->weights + first);
        total += all.scratch->weight_sums[first / RUN] = sum;
    }
    return total;
}

static float or_lowest(float value) { return isnan(value) ? -INFINITY : value; }
/* This, and the loops that filter with it, have no branches: which way they would go is a coin toss. */
static bool outranks(Candidate a, Candidate b) {
    return (a.score > b.score) | ((a.score == b.score) & (a.token < b.token));
}

static void swap(Candidate *a, Candidate *b) {
    Candidate held = *a;
    *a = *b;
    *b = held;
}

/* Restore a heap whose root ranks last. */
static void sift(Candidate *heap, int count, int at) {
    for (int child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && outranks(heap[child], heap[child + 1])) child++;
        if (!outranks(heap[at], heap[child])) return;
        swap(&heap[at], &heap[child]);
    }
}

/* Make a heap of the best `count` tokens, at least one. */
static void collect_best(Scores all, int count, Candidate *heap) {
    for (int token = 0; token < count; token++)
        heap[token] = (Candidate){or_lowest(all.scores[token]), token};
    for (int at = count / 2 - 1; at >= 0; at--) sift(heap, count, at);
    for (int token = count; (token = all.kernels->find(all.scores, token, all.size, heap->score)) < all.size;
         token++) {
        if (all.scores[token] == heap->score) continue;
        *heap = (Candidate){all.scores[token], token};
        sift(heap, count, 0);
    }
}

/* List as candidates the tokens from `first` to `end` whose entry in `values` is at least `floor`. */
static int gather(Scores all, const float *values, int first, int end, float floor) {
    int count = 0;
    Candidate *candidates = all.scratch->candidates;
    for (int token = first; (token = all.kernels->find(values, token, end, floor)) < end;) {
        for (int stop = min(end, token + NEIGHBOURS); token < stop; token++) {
            candidates[count] = (Candidate){all.scores[token], token};
            count += values[token] >= floor;
        }
    }
    return count;
}

/* Drop the candidates that rank after `last` or weigh less than `floor`. */
static int narrow(const Scratch *scratch, int count, Candidate last, float floor) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        Candidate candidate = scratch->candidates[i];
        scratch->candidates[kept] = candidate;
        kept += !outranks(last, candidate) & (scratch->weights[candidate.token] >= floor);
    }
    return kept;
}

static double mass_of(const Scratch *scratch, const Candidate *candidates, int count) {
    double mass = 0;
    for (int i = 0; i < count; i++) mass += scratch->weights[candidates[i].token];
    return mass;
}

/* The last of the fewest best candidates that weigh `needed` together, by quickselect. */
static Candidate nucleus_edge(const Scratch *scratch, int count, double needed) {
    Candidate *list = memcpy(scratch->ranked, scratch->candidates, count * sizeof(Candidate));
    for (;;) {
        swap(&list[mix(count) % count], &list[count - 1]);
        Candidate pivot = list[count - 1];
        int better = 0;
        for (int i = 0; i < count - 1; i++) {
            bool ahead = outranks(list[i], pivot);
            swap(&list[i], &list[better]);
            better += ahead;
        }
        swap(&list[better], &list[count - 1]);
        double mass = mass_of(scratch, list, better);
        if (better && mass >= needed) {
            count = better;
            continue;
        }
        needed -= mass + scratch->weights[pivot.token];
        if (needed <= 0 || better == count - 1) return pivot;
        list += better + 1;
        count -= better + 1;
    }
}

/* List the tokens that pass top_k, top_p and min_p. The best, whose weight is 1, always does. */
static int filter(Scores all, const Sampling *sampling, double total) {
    const Scratch *scratch = all.scratch;
    float floor = fmaxf((float)sampling->min_p, FLT_MIN);
    Candidate last = {-INFINITY, all.size};
    int count;
    if (sampling->top_k) {
        collect_best(all, sampling->top_k, scratch->ranked);
        last = scratch->ranked[0];
        count = narrow(scratch, gather(all, all.scores, 0, all.size, last.score), last, 0);
        total = mass_of(scratch, scratch->candidates, count);
    } else {
        /* All the tokens lighter than this weigh less than top_p leaves out. */
        float negligible = fminf((float)((1 - sampling->top_p) * total / all.size), 1);
        count = gather(all, scratch->weights, 0, all.size, fmaxf(floor, negligible));
    }
    if (sampling->top_p < 1) last = nucleus_edge(scratch, count, sampling->top_p * total);
    return narrow(scratch, count, last, floor);
}

static int walk(const Scratch *scratch, int count, double target) {
    int at = 0;
    while (at < count - 1 && (target -= scratch->weights[scratch->candidates[at].token]) >= 0) at++;
    return scratch->candidates[at].token;
}

static int draw_unfiltered(Scores all, double target) {
    const double *sums = all.scratch->weight_sums;
    int run = 0, last = (all.width - 1) / RUN;
    while (sums[last] == 0) last--;
    while (run < last && target >= sums[run]) target -= sums[run++];
    int count = gather(all, all.scratch->weights, run * RUN, min(all.size, (run + 1) * RUN), FLT_MIN);
    return walk(all.scratch, count, target);
}

static int pick(Scores all, const Sample *sample) {
    const Sampling *sampling = &sample->after.row->sampling;
    float peak = all.kernels->peak(all.scores, all.width);
    if (peak == -INFINITY) {
        int token = 0;
        while (!allows(sample->mask, token)) token++;
        return token;
    }
    if (sampling->temperature == 0 || peak == INFINITY)
        return all.kernels->find(all.scores, 0, all.size, peak);

    double total = weigh(all, peak, (float)fmin(1 / sampling->temperature, FLT_MAX));
    double random = uniform(sampling, sample->after.position + 1);
    if (!sampling->top_k && sampling->top_p == 1 && sampling->min_p == 0)
        return draw_unfiltered(all, random * total);
    int count = filter(all, sampling, total);
    return walk(all.scratch, count, random * mass_of(all.scratch, all.scratch->candidates, count));
}

static void report_logprobs(Scores logits, int count, Sample *sample) {
    float peak = logits.kernels->peak(logits.scores, logits.width);
    double normalizer = peak + log(weigh(logits, peak, 1));
    sample->logprob = or_lowest((float)(logits.scores[sample->token] - normalizer));
    if (count) collect_best(logits, count, sample->top);
    for (int end = count - 1; end >= 0; end--) {
        swap(&sample->top[0], &sample->top[end]);
        sift(sample->top, end, 0);
        sample->top[end].score = or_lowest((float)(sample->top[end].score - normalizer));
    }
}

void sample_token(const Model *model, const Scratch *scratch, float *logits, Sample *sample) {
    Scores all = {model->kernels, scratch, logits, model->config.vocabulary,
                  padded(model->config.vocabulary)};
    for (int token = all.size; token < all.width; token++) logits[token] = -INFINITY;
    sample->token = pick(adjust(all, sample), sample);
    int top_logprobs = sample->after.row->sampling.top_logprobs;
    if (top_logprobs >= 0) report_logprobs(all, top_logprobs, sample);
}
