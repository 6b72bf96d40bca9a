// The kernels for AVX2 with FMA: 16 registers of 8 floats.
#include "api.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace gk::avx2 {

constexpr int kLanes = 8, kRegisters = 16;
using Vec = __m256;

inline __m256i first(int n) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vec load_first(const float* p, int n) { return _mm256_maskload_ps(p, first(n)); }
inline void store_first(float* p, Vec v, int n) { _mm256_maskstore_ps(p, first(n), v); }

inline Vec broadcast(float value) { return _mm256_set1_ps(value); }

inline __m128 sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Vec all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

#include "kernels.h"

}  // namespace gk::avx2

#ifdef __clang__
#pragma clang attribute pop
#endif

const gk::Kernels gk::avx2_kernels = gk::avx2::kKernels<false>;
#endif
