/* The kernels for any CPU, on the compiler's own 128-bit vectors: NEON on Arm, SSE2 on x86. */
#include "kernels.h"

#define KERNELS portable_kernels
#define NAME "portable"
#define TARGET
#define LANES 4
#define TILE_ROWS 4
#define add_product(sum, a, b) multiply_add(a, b, sum)
#define upper_halves(pairs) (vec)((words)(pairs) & 0xFFFF0000)
#define larger(a, b) choose((a) > (b), a, b)
#define any_at_least(a, b) any((a) >= (b))

#ifdef __aarch64__
#include <arm_neon.h>
#define TILE_SUMS 16
#define multiply_add(a, b, c) vfmaq_f32(c, a, b)
#else
#define TILE_SUMS 8
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

#define widen(bytes) (words) widen_bytes(bytes)
#define add_steps(sum, a, b) ((sum) + (words)pair_products((shorts)(a), (shorts)(b)))

typedef int16_t shorts __attribute__((vector_size(16)));

#if defined(__aarch64__)
#define widen_bytes(bytes) vmovl_s8(vld1_s8(*(bytes)))
#define pair_products(a, b) vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
#elif defined(__SSE2__)
#include <emmintrin.h>
#define pair_products(a, b) _mm_madd_epi16((__m128i)(a), (__m128i)(b))

static inline __m128i widen_bytes(const void *bytes) {
    __m128i low = _mm_loadl_epi64(bytes);
    return _mm_srai_epi16(_mm_unpacklo_epi8(low, low), 8);
}
#else
typedef int32_t ints __attribute__((vector_size(16)));

static inline shorts widen_bytes(const void *bytes) {
    shorts wide;
    for (int i = 0; i < 2 * LANES; i++) wide[i] = ((const int8_t *)bytes)[i];
    return wide;
}

static inline ints pair_products(shorts a, shorts b) {
    ints products;
    for (int i = 0; i < LANES; i++) products[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    return products;
}
#endif

static bool supported(void) { return true; }

#include "kernels/all.h"
