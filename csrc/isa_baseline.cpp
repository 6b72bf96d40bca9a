// The kernels for any processor, on the compiler's 4-float vectors (SSE2, NEON).
#include "api.h"

namespace gk::baseline {

#ifdef __aarch64__
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
using Vec = float __attribute__((vector_size(16)));

inline Vec load_first(const float* p, int n) {
  return Vec{p[0], n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, n > 3 ? p[3] : 0};
}
inline void store_first(float* p, Vec v, int n) { std::memcpy(p, &v, n * sizeof(float)); }

inline Vec broadcast(float value) { return Vec{value, value, value, value}; }

inline float sum(Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
inline Vec sum_each(Vec a, Vec b, Vec c, Vec d) { return Vec{sum(a), sum(b), sum(c), sum(d)}; }

#include "kernels.h"

}  // namespace gk::baseline

const gk::Kernels gk::baseline_kernels = gk::baseline::kKernels<false>;
