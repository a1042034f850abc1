/* The kernels for AVX2 with FMA: bf16 weights are widened in registers and multiplied as floats. */
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx2_kernels
#define NAME "avx2"
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 6
#define TILE_SUMS 12
#define multiply_add _mm256_fmadd_ps
#define larger _mm256_max_ps
#define any_at_least(a, b) _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ))
#define widen(bytes) (words) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(bytes)))

/* The tiles need every register, and given the intrinsic, GCC moves sums about until it has to spill some. */
static inline TARGET __m256 add_product(__m256 sum, __m256 a, __m256 b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

typedef uint32_t words __attribute__((vector_size(4 * LANES)));

static inline TARGET words add_steps(words sum, words a, words b) {
    words products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
}

/* Nor is there a register to spare for this mask. */
static inline TARGET __m256 upper_halves(__m256 pairs) {
    static const uint32_t mask[LANES] = {[0 ... LANES - 1] = 0xFFFF0000};
    __asm__("vandps %1, %0, %0" : "+x"(pairs) : "m"(mask));
    return pairs;
}

static bool supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#include "kernels/all.h"
#endif
