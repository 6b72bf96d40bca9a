// The kernels for AVX-512: 32 registers of 16 floats.
#include "api.h"

#ifdef __x86_64__
#include <immintrin.h>

// The target is set after the standard headers, so no code that other files share is built for it.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,fma,prefer-vector-width=512")
#endif

namespace gk::avx512 {

constexpr int kLanes = 16, kRegisters = 32;
using Vec = __m512;

inline Vec load_first(const float* p, int n) { return _mm512_maskz_loadu_ps((1u << n) - 1, p); }
inline void store_first(float* p, Vec v, int n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, v); }

inline Vec broadcast(float value) { return _mm512_set1_ps(value); }

// In assembly, so that the compiler uses AVX512-BF16 nowhere else.
inline Vec add_pairs(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Vec to_pairs(Vec first, Vec second) {
  Vec pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

inline __m128 sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

#include "kernels.h"

}  // namespace gk::avx512

#ifdef __clang__
#pragma clang attribute pop
#endif

const gk::Kernels gk::avx512_kernels = gk::avx512::kKernels<false>;
const gk::Kernels gk::avx512_bf16_kernels = gk::avx512::kKernels<true>;
#endif
