/* Compiles the kernels for one instruction set. The file that includes this one defines:
 *
 *   KERNELS, NAME, supported()   the table to define, its name, and whether this CPU can run it
 *   TARGET                       the attribute that enables the instructions
 *   LANES                        floats in a vector
 *   TILE_ROWS, TILE_SUMS         the most rows (up to 8) and the most vectors of sums to keep in registers
 *   multiply_add(a, b, c)        a * b + c
 *   larger(a, b)                 the maximum, or b where a is NaN
 *   any_at_least(a, b)           whether a >= b in any lane
 *   widen(bytes)                 2 * LANES signed bytes as `words`, two 16-bit integers to a lane
 *   add_steps(sum, a, b)         adds to each lane of `words` the dot product of a pair of such integers
 *
 * and for the innermost loop with bf16, either
 *
 *   add_pair_products(sum, a, b) adds to each lane the dot product of a pair of bf16 numbers
 *
 * or, with no instruction for that,
 *
 *   add_product(sum, a, b)       sum + a * b
 *   upper_halves(pairs)          the second bf16 number of each lane, as a float */
#include "attention.h"
#include "dense.h"
#include "place.h"
#include "rows.h"

const Kernels KERNELS = {
    .name = NAME,
    .supported = supported,
    .input_bytes = sizeof(input),
    .normalize = normalize,
    .quantize = quantize,
    .project = project,
    .scatter = scatter,
    .gate = gate,
    .place = place,
    .attend = attend,
    .merge = merge,
    .finish = finish,
    .peak = peak_of,
    .exponentiate = exponentiate,
    .find = find,
};
