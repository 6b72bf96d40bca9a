// What the bindings and the kernels share. Callers validate: nothing here checks a bound.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <vector>

#ifdef _OPENMP
extern "C" int omp_get_thread_num();  // Apple's compiler has OpenMP, but not its header.
#endif

namespace gk {

using Index = std::int64_t;

enum class Type : int { f32, bf16, f16, f64 };

// A strided matrix, with strides in elements. A null `data` stands for "not given".
struct Matrix {
  void* data = nullptr;
  Type type = Type::f32;
  Index rows = 0, cols = 0, row_stride = 0, col_stride = 0;
};

// One pass over `wide` that does either or both of, for each document i:
//   out[i] = root * (thin[i].T @ wide[i])      projected[i] += wide[i] @ weight.T
// `out` is document 0's matrix and `doc_stride` leads to the next.
// `root`, `out`, `weight` and `projected` are float32 with contiguous rows.
struct Sweep {
  Matrix wide, thin, root, out;
  Index doc_stride = 0;
  Matrix weight, projected;
};

// out += f @ diag @ g.T, in float32 or float64. `diag` may be null.
struct Product {
  Matrix f, g;
  const float* diag;
  Matrix out;
  int lower;    // f is g, and only the lower triangle of `out` matters
  int rounded;  // f and g may be rounded to bfloat16
};

// Consecutive ranges of tokens (documents) or of members (subsets): `count` + 1 bounds.
struct Ranges {
  const Index* bounds;
  Index count;

  Index longest() const {
    Index most = 0;
    for (Index i = 0; i < count; ++i) most = std::max(most, bounds[i + 1] - bounds[i]);
    return most;
  }

  // Threads that take ranges in this order finish at about the same time.
  std::vector<Index> longest_first() const {
    std::vector<Index> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [this](Index i, Index j) {
      return bounds[i + 1] - bounds[i] > bounds[j + 1] - bounds[j];
    });
    return order;
  }
};

// The ridge systems of several subsets. `members` indexes rows and columns of `gram`; when it
// is null, `gram` is a stack of square blocks. `x` is (lambdas, all members), in float64.
struct Ridge {
  Matrix gram;
  const Index* members;
  Ranges subsets;
  Matrix x;
};

// Float32 matrices (tokens, heads * size). Without `grad`, `out` is the attention's output. With
// it, `out` is the gradient of q, and those of k and v are added to `dk` and `dv`.
// If there is a `known`, so many leading rows of each document's `out` are left unwritten.
struct Attention {
  const Index* known;
  Index size;
  float scale;
  Matrix q, k, v, out, grad, dk, dv;
};

// out = the sum of left @ right over the terms, added to `out` itself if `accumulate`, or else to
// `bias`, which may be null. `out` is float32 with contiguous rows.
struct Term {
  Matrix left, right;
};
struct Matmul {
  Matrix out;
  const float* bias;
  int accumulate;
  std::vector<Term> terms;
};

// One of the layers in layers.h, which says what each field is to it. The matrices are float32
// with contiguous rows, and `kind` counts: norm, rotary embedding, gate, exponentials.
struct Rowwise {
  int kind, variant;
  float first, second;
  Matrix x, y, z, grad, out;
};

// Riemannion's T = [factor, momentum + gradient]. All are float32, with the strides of `factor`,
// one of which is 1.
struct Stack {
  Matrix factor;
  float* momentum;
  const float* gradient;
};

struct Kernels {
  void (*sweep)(const std::vector<Sweep>& sweeps, Ranges docs, bool rounded, int threads);
  void (*dot)(const Product& product, int threads);
  void (*finish)(Matrix sums, Matrix out, bool lower, int threads);
  void (*ridge_solve)(Ridge ridge, const double* lambda0, double eps, bool* unsafe, int threads);
  void (*ridge_scores)(Ridge ridge, float* out, int threads);
  void (*attend)(const Attention& attention, Ranges docs, int threads);
  void (*stack_grams)(const std::vector<Stack>& stacks, double* out, int threads);
  void (*stack_update)(const std::vector<Stack>& stacks, const float* mixes, int threads);
  void (*eigh)(Matrix stacked, double* values, double* vectors, int threads);
  void (*mixes)(Matrix grams, const Index* heights, const double* settings, float* out,
                int threads);
  void (*matmul)(const std::vector<Matmul>& products, int threads);
  void (*rowwise)(const Rowwise& layer, int threads);
};

extern const Kernels baseline_kernels;
#ifdef __x86_64__
extern const Kernels avx2_kernels, avx512_kernels, avx512_bf16_kernels;
#endif

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

inline int thread_id() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// Uninitialised, cache-line-aligned room for each thread. It is allocated before a parallel
// region, where running out of memory can still become a Python exception.
template <class T>
class Scratch {
 public:
  Scratch(Index size, int threads)
      : size_(ceil_div(size, 64) * 64), data_(new T[size_ * threads + 64]) {}

  T* mine() const {
    const auto aligned = (reinterpret_cast<std::uintptr_t>(data_.get()) + 63) / 64 * 64;
    return reinterpret_cast<T*>(aligned) + size_ * thread_id();
  }

 private:
  Index size_;
  std::unique_ptr<T[]> data_;
};

}  // namespace gk
