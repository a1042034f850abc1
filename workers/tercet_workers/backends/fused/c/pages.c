/* Converts KV pages between panels and the wire layout, [layer][keys, values][KV head][token][dimension].
 * No number changes. The wire's bytes may have any alignment. */
#include "model.h"

#define INLINE static inline __attribute__((always_inline))

typedef bf16 __attribute__((aligned(1), may_alias)) wire_bf16;

enum { LANES = STRIP / 2, LINE = 64 / sizeof(bf16) };

typedef bf16 halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

size_t wire_page_bytes(const Model *model) {
    const Config *config = &model->config;
    return sizeof(bf16) * config->layers * 2 * config->kv_heads * PAGE_TOKENS * config->head_size;
}

INLINE void copy(bf16 *ours, wire_bf16 *wire, size_t count, bool exporting) {
    if (exporting) memcpy(wire, ours, count * sizeof(bf16));
    else memcpy(ours, wire, count * sizeof(bf16));
}

INLINE void copy_key(bf16 *restrict keys, wire_bf16 *restrict wire, size_t size, bool exporting) {
#pragma GCC unroll 8
    for (size_t d = 0; d < size; d += 2) copy(keys + d * STRIP, wire + d, 2, exporting);
}

/* A lane holds one dimension of two tokens. */
INLINE void copy_two_values(bf16 *values, wire_bf16 *wire, size_t size, bool exporting) {
    size_t d = 0;
    for (; d + LANES <= size; d += LANES) {
        words *pairs = (words *)(values + panel_index(PAGE_TOKENS, d, 0));
        halves *even = (halves *)(wire + d), *odd = (halves *)(wire + size + d);
        if (exporting) {
            *even = __builtin_convertvector(*pairs, halves);
            *odd = __builtin_convertvector(*pairs >> 16, halves);
        } else {
            *pairs = __builtin_convertvector(*even, words) | __builtin_convertvector(*odd, words) << 16;
        }
    }
    for (; d < size; d++) {
        copy(values + panel_index(PAGE_TOKENS, d, 0), wire + d, 1, exporting);
        copy(values + panel_index(PAGE_TOKENS, d, 1), wire + size + d, 1, exporting);
    }
}

/* A head is read out of order, which would defeat the CPU's prefetching, so the next one is fetched here. */
INLINE void prefetch(uintptr_t numbers, size_t first, size_t count) {
    for (size_t i = first; i < first + count; i += LINE)
        __builtin_prefetch((void *)(numbers + i * sizeof(bf16)));
}

INLINE void copy_head(bf16 *keys, bf16 *values, wire_bf16 *wire_keys, wire_bf16 *wire_values, size_t size,
                      size_t to_next, bool exporting) {
    const size_t width = padded(size);
    for (size_t token = 0; token < PAGE_TOKENS; token += 2) {
        prefetch((uintptr_t)keys, (to_next * PAGE_TOKENS + token) * width, 2 * width);
        prefetch((uintptr_t)values, (to_next * PAGE_TOKENS + token) * width, 2 * width);
        prefetch((uintptr_t)wire_keys, (to_next * PAGE_TOKENS + token) * size, 2 * size);
        prefetch((uintptr_t)wire_values, (to_next * PAGE_TOKENS + token) * size, 2 * size);
        copy_key(keys + panel_index(width, token, 0), wire_keys + token * size, size, exporting);
        copy_key(keys + panel_index(width, token + 1, 0), wire_keys + (token + 1) * size, size, exporting);
        copy_two_values(values + token * STRIP, wire_values + token * size, size, exporting);
    }
}

INLINE void copy_page(const Model *model, int page, wire_bf16 *wire, bool exporting) {
    const size_t size = model->config.head_size, kv_heads = model->config.kv_heads;
    const size_t half_layer = kv_heads * PAGE_TOKENS * size;
    for (int layer = 0; layer < model->config.layers; layer++, wire += half_layer) {
        for (size_t head = 0; head < kv_heads; head++, wire += PAGE_TOKENS * size) {
            size_t to_next =
                head + 1 < kv_heads ? 1 : 1 + kv_heads; /* In blocks: past this layer's values. */
            copy_head(keys_of(model, page, layer, head), values_of(model, page, layer, head), wire,
                      wire + half_layer, size, to_next, exporting);
        }
    }
}

void export_page(const Model *model, int page, char *wire) {
    copy_page(model, page, (wire_bf16 *)wire, true);
}
void import_page(Model *model, int page, const char *wire) {
    copy_page(model, page, (wire_bf16 *)wire, false);
}
