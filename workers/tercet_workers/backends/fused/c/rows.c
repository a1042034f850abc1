/* Every size and index of a step is checked here, before anything is computed or stored. */
#include "rows.h"

#include <math.h>
#include <stdlib.h>

/* The contents of a bytes object, which Python aligns for any type. */
typedef struct {
    const void *data;
    Py_ssize_t size;
} Bytes;

#define REQUIRE(condition, ...)                                                                              \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            PyErr_Format(PyExc_ValueError, __VA_ARGS__);                                                     \
            return false;                                                                                    \
        }                                                                                                    \
    } while (0)

static int to_bytes(PyObject *object, void *result) {
    Bytes *bytes = result;
    char *data;
    if (PyBytes_AsStringAndSize(object, &data, &bytes->size) < 0) return false;
    bytes->data = data;
    return true;
}

static bool check_indices(Bytes indices, int count, int limit, const char *what) {
    Py_ssize_t given = indices.size / (Py_ssize_t)sizeof(int32_t);
    REQUIRE(given >= count, "a row has too few %ss: %zd of %d", what, given, count);
    for (const int32_t *index = indices.data, *end = index + count; index < end; index++) {
        REQUIRE(0 <= *index && *index < limit, "%s %d is not between 0 and %d", what, *index, limit - 1);
    }
    return true;
}

static bool read_sampling(PyObject *packed, int vocabulary, Sampling *s) {
    Bytes tokens, values;
    if (!PyArg_ParseTuple(packed, "ddddddiiKKO&O&", &s->temperature, &s->top_p, &s->min_p,
                          &s->presence_penalty, &s->frequency_penalty, &s->repetition_penalty, &s->top_k,
                          &s->top_logprobs, &s->seed, &s->choice, to_bytes, &tokens, to_bytes, &values)) {
        return false;
    }
    REQUIRE(s->temperature >= 0 && isfinite(s->temperature), "temperature must be a number from 0 up");
    REQUIRE(0 <= s->top_p && s->top_p <= 1, "top_p must be between 0 and 1");
    REQUIRE(0 <= s->min_p && s->min_p <= 1, "min_p must be between 0 and 1");
    REQUIRE(s->top_k >= 0, "top_k must not be negative");
    REQUIRE(isfinite(s->presence_penalty), "presence_penalty must be a number");
    REQUIRE(isfinite(s->frequency_penalty), "frequency_penalty must be a number");
    REQUIRE(s->repetition_penalty > 0 && isfinite(s->repetition_penalty),
            "repetition_penalty must be above 0");
    REQUIRE(values.size / (Py_ssize_t)sizeof(float) <= vocabulary,
            "logit_bias has more tokens than the model");
    if (s->top_k >= vocabulary) s->top_k = 0;
    s->top_logprobs = min(s->top_logprobs, vocabulary);
    s->biases = (int)(values.size / sizeof(float));
    s->bias_tokens = tokens.data;
    s->bias_values = values.data;
    return check_indices(tokens, s->biases, vocabulary, "logit_bias token");
}

static bool read_mask(PyObject *packed, int vocabulary, Sample *sample) {
    if (packed == Py_None) return true;
    Bytes mask;
    if (!to_bytes(packed, &mask)) return false;
    int size = blocks_of(8, vocabulary);
    REQUIRE(mask.size >= size, "a mask has %zd bytes, but needs %d", mask.size, size);
    sample->mask = mask.data;
    int allowed = sample->mask[size - 1] & 0xFF >> (8 * size - vocabulary);
    for (int i = 0; i < size - 1 && !allowed; i++) allowed = sample->mask[i];
    REQUIRE(allowed, "a mask allows no token");
    return true;
}

static bool add_samples(Step *step, const Row *row, PyObject *masks, int vocabulary) {
    Py_ssize_t mask_count = PyTuple_Size(masks);
    REQUIRE(!mask_count || mask_count == row->samples, "a row has %zd masks for %d samples", mask_count,
            row->samples);
    REQUIRE(row->samples <= MAX_STEP_SAMPLES - step->sample_count, "a step has over %d samples",
            MAX_STEP_SAMPLES);
    for (int i = 0; i < row->samples; i++) {
        Sample *sample = &step->samples[step->sample_count++];
        *sample = (Sample){.after = {row, row->end - row->samples + i}};
        if (mask_count && !read_mask(PyTuple_GetItem(masks, i), vocabulary, sample)) return false;
        if (row->sampling.top_logprobs <= 0) continue;
        sample->top = malloc(row->sampling.top_logprobs * sizeof(Candidate));
        if (!sample->top) {
            PyErr_NoMemory();
            return false;
        }
    }
    return true;
}

static bool add_row(Step *step, const Config *config, PyObject *packed) {
    Row row = {0};
    Bytes tokens, history, pages;
    PyObject *sampling, *masks;
    if (!PyArg_ParseTuple(packed, "iiiiiO&O&O&OO!", &row.start, &row.end, &row.samples, &row.prompt_length,
                          &row.folded, to_bytes, &tokens, to_bytes, &history, to_bytes, &pages, &sampling,
                          &PyTuple_Type, &masks)) {
        return false;
    }
    REQUIRE(0 <= row.start && row.start < row.end, "a row runs from position %d to %d", row.start, row.end);
    REQUIRE(row.end <= config->context, "a row ends at %d, past the context of %d", row.end, config->context);
    REQUIRE(0 <= row.folded && row.folded <= row.start / PAGE_TOKENS,
            "a row from position %d has %d folded pages", row.start, row.folded);
    int count = row.end - row.start;
    REQUIRE(count <= MAX_STEP_TOKENS - step->token_count, "a step has over %d tokens", MAX_STEP_TOKENS);
    REQUIRE(0 <= row.samples && row.samples <= count, "a row of %d tokens has %d samples", count,
            row.samples);
    if (!check_indices(tokens, count, config->vocabulary, "token") ||
        !check_indices(history, history.size ? row.end : 0, config->vocabulary, "token") ||
        !check_indices(pages, blocks_of(PAGE_TOKENS, row.end), config->pages, "page") ||
        !read_sampling(sampling, config->vocabulary, &row.sampling)) {
        return false;
    }
    row.tokens = tokens.data;
    row.history = history.size ? history.data : NULL;
    row.pages = pages.data;

    Row *added = &step->rows[step->row_count++];
    *added = row;
    for (int i = 0; i < count; i++) step->tokens[step->token_count++] = (Token){added, row.start + i};
    return add_samples(step, added, masks, config->vocabulary);
}

Step *read_step(const Model *model, PyObject *rows) {
    Step *step = malloc(sizeof(Step));
    if (!step) return (Step *)PyErr_NoMemory();
    step->row_count = step->token_count = step->sample_count = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(rows); i++) {
        if (add_row(step, &model->config, PyTuple_GetItem(rows, i))) continue;
        free_step(step);
        return NULL;
    }
    return step;
}

void free_step(Step *step) {
    for (int i = 0; i < step->sample_count; i++) free(step->samples[i].top);
    free(step);
}

static PyObject *write_sample(const Sample *sample) {
    int count = sample->after.row->sampling.top_logprobs;
    if (count < 0) return Py_BuildValue("iO()", sample->token, Py_None);
    PyObject *top = PyTuple_New(count);
    for (int i = 0; top && i < count; i++) {
        PyObject *entry = Py_BuildValue("if", sample->top[i].token, sample->top[i].score);
        if (!entry || PyTuple_SetItem(top, i, entry) < 0) Py_CLEAR(top);
    }
    return top ? Py_BuildValue("ifN", sample->token, sample->logprob, top) : NULL;
}

PyObject *write_samples(const Step *step) {
    PyObject *samples = PyList_New(step->sample_count);
    for (int i = 0; samples && i < step->sample_count; i++) {
        PyObject *sample = write_sample(&step->samples[i]);
        if (!sample || PyList_SetItem(samples, i, sample) < 0) Py_CLEAR(samples);
    }
    return samples;
}
