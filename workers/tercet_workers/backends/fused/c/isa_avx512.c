/* The kernels for AVX-512 with bf16 and VNNI: inputs are rounded to bf16, and one instruction multiplies
 * pairs of them. */
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx512_kernels
#define NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16,avx512vnni")))
#define LANES 16
#define TILE_ROWS 8
#define TILE_SUMS 16
#define multiply_add _mm512_fmadd_ps
#define larger _mm512_max_ps
#define any_at_least(a, b) _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ)
#define add_pair_products(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define widen(bytes) (words) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(bytes)))
#define add_steps(sum, a, b) (words) _mm512_dpwssd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))

static bool supported(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bf16") &&
           __builtin_cpu_supports("avx512vnni");
}

#include "kernels/all.h"
#endif
