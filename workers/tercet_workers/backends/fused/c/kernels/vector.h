/* Vectors of floats, and the format in which products take their inputs. */
#pragma once

#include <math.h>

#define KERNEL static TARGET
#define INLINE static inline TARGET __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef bf16 halves __attribute__((vector_size(2 * LANES)));
typedef int32_t flags __attribute__((vector_size(4 * LANES))); /* What comparisons give: all ones or zero. */

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, vec value) { memcpy(to, &value, sizeof value); }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(flags where, vec yes, vec no) { return (vec)((where & (flags)yes) | (~where & (flags)no)); }

INLINE bool any(flags where) {
    int32_t all = 0;
    for (int lane = 0; lane < LANES; lane++) all |= where[lane];
    return all;
}

INLINE float sum_lanes(vec value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

/* exp(x) for x <= 0, to about two units in the last place. Exactly 0 far below zero, and for NaN. */
INLINE vec exp_negative(vec x) {
    const float rounder = 0x1.8p23f; /* Adding it leaves the nearest integer in the low bits. */
    vec shifted = multiply_add(x, splat(1.44269504f), splat(rounder));
    vec power = shifted - rounder;
    vec rest = multiply_add(power, splat(-0.693359375f), x); /* x - power * ln 2, with ln 2 in two parts */
    rest = multiply_add(power, splat(2.12194440e-4f), rest);
    vec series = multiply_add(rest, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(series, rest, splat(1.0f / 24));
    series = multiply_add(series, rest, splat(1.0f / 6));
    series = multiply_add(series, rest, splat(0.5f));
    series = multiply_add(series, rest, splat(1.0f));
    series = multiply_add(series, rest, splat(1.0f));
    return (vec)(((words)series + ((words)shifted << 23)) & (words)(x > -80.0f));
}

/* A product takes a pair of inputs in PAIR_TURNS turns. In each it multiplies `weights_for` by `inputs_for`.
 */
#ifdef add_pair_products

typedef bf16 input;
enum { PAIR_TURNS = 1 };

INLINE input to_input(float value) { return to_bf16(value); }
INLINE float from_input(input value) { return from_bf16(value); }

INLINE void store_inputs(input *to, vec value) {
    words bits = (words)value;
    halves rounded = __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, halves);
    memcpy(to, &rounded, sizeof rounded);
}

INLINE vec weights_for(int turn, const bf16 *pairs) { return load(pairs + turn); }

INLINE vec inputs_for(int turn, const input *pair) {
    uint32_t both;
    memcpy(&both, pair + turn, sizeof both);
    return (vec)(both + (words){0});
}

INLINE vec accumulate(vec sum, vec weights, vec inputs) { return add_pair_products(sum, weights, inputs); }

#else

typedef float input;
enum { PAIR_TURNS = 2 };

INLINE input to_input(float value) { return value; }
INLINE float from_input(input value) { return value; }
INLINE void store_inputs(input *to, vec value) { store(to, value); }

INLINE vec weights_for(int turn, const bf16 *pairs) {
    return turn == 0 ? (vec)((words)load(pairs) << 16) : (vec)upper_halves(load(pairs));
}

INLINE vec inputs_for(int turn, const input *pair) { return splat(pair[turn]); }
INLINE vec accumulate(vec sum, vec weights, vec inputs) { return add_product(sum, weights, inputs); }

#endif
