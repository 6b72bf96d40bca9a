// Riemannion's two passes over stacks T = [factor, momentum + gradient], each (rows, 2 * rank).

constexpr Index kStackRows = 64;

// Rows of T from `first`, in `to`, whose columns past 2 * rank are left as they are.
template <class T>
void stage_stack(const Stack& s, Index first, Block<T> to) {
  const Index rank = s.factor.cols, row_stride = s.factor.row_stride, step = s.factor.col_stride;
  const float* __restrict f = static_cast<const float*>(s.factor.data) + first * row_stride;
  const float* __restrict m = s.momentum + first * row_stride;
  const float* __restrict g = s.gradient + first * row_stride;
  if (step == 1) {
    for (Index i = 0; i < to.rows; ++i, f += row_stride, m += row_stride, g += row_stride) {
      T* __restrict row = to.row(i);
      for (Index j = 0; j < rank; ++j) row[j] = f[j], row[rank + j] = m[j] + g[j];
    }
    return;
  }
  for (Index j = 0; j < rank; j += 4) {
    const Index count = std::min<Index>(rank - j, 4);
    float sums[4][kStackRows];
    for (Index k = 0; k < count; ++k) {
      const Index row = (j + k) * step;
      for (Index i = 0; i < to.rows; ++i) sums[k][i] = m[row + i] + g[row + i];
    }
    turn({f + j * step, count, to.rows, step}, to.data + j, to.stride);
    turn({sums[0], count, to.rows, kStackRows}, to.data + rank + j, to.stride);
  }
}

// Prefetches a stack's three parts of the rows that follow those from `first`.
struct StackAhead {
  Ahead parts[3];

  StackAhead(const Stack& s, Index first, Index work) {
    const void* data[] = {s.factor.data, s.momentum, s.gradient};
    for (int i = 0; i < 3; ++i) {
      Matrix part = s.factor;
      part.data = const_cast<void*>(data[i]);
      if (first + kStackRows >= part.rows) continue;
      parts[i] = Ahead(by_rows(slice(part, first + kStackRows, kStackRows, 0, part.cols)), work);
    }
  }

  void after(Index work) {
    for (Ahead& part : parts) part.after(work);
  }
};

inline void unstage_stack(const Stack& s, Index first, Block<float> from) {
  const Index rank = s.factor.cols, row_stride = s.factor.row_stride, step = s.factor.col_stride;
  float* __restrict f = static_cast<float*>(s.factor.data) + first * row_stride;
  float* __restrict m = s.momentum + first * row_stride;
  if (step == 1) {
    for (Index i = 0; i < from.rows; ++i, f += row_stride, m += row_stride) {
      const float* __restrict row = from.row(i);
      for (Index j = 0; j < rank; ++j) f[j] = row[j], m[j] = row[rank + j];
    }
    return;
  }
  for (Index j = 0; j < rank; j += 4) {
    const Index count = std::min<Index>(rank - j, 4);
    turn({from.data + j, from.rows, count, from.stride}, f + j * step, step);
    turn({from.data + rank + j, from.rows, count, from.stride}, m + j * step, step);
  }
}

constexpr int kStackVecs = 2, kStackTile = kRegisters / 4;

// sums += t.T @ t for the tile at (row, col), in float64.
inline void stack_tile(Block<double> t, Index row, Index col, Block<double> sums) {
  Doubles tile[kStackTile][kStackVecs] = {}, right[kStackVecs];
  for (Index k = 0; k < t.rows; ++k) {
    const double* from = t.row(k);
    GK_UNROLL for (int j = 0; j < kStackVecs; ++j) {
      right[j] = *reinterpret_cast<const Doubles*>(from + col + j * kDoubleLanes);
    }
    GK_UNROLL for (int i = 0; i < kStackTile; ++i) {
      GK_UNROLL for (int j = 0; j < kStackVecs; ++j) tile[i][j] += from[row + i] * right[j];
    }
  }
  GK_UNROLL for (int i = 0; i < kStackTile; ++i) {
    auto* to = reinterpret_cast<Doubles*>(sums.row(row + i) + col);
    GK_UNROLL for (int j = 0; j < kStackVecs; ++j) to[j] += tile[i][j];
  }
}

// out[s] = T.T @ T. All stacks have one rank, and `out` is contiguous.
inline void stack_grams(const std::vector<Stack>& stacks, double* out, int threads) {
  const Index size = 2 * stacks[0].factor.cols, width = ceil_div(size, 16) * 16, stride = width + 8;
  const Scratch<double> scratch((kStackRows + width) * stride, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (std::size_t s = 0; s < stacks.size(); ++s) {
    const Block<double> sums{scratch.mine(), width, width, stride};
    std::fill_n(sums.data, (kStackRows + width) * stride, 0.0);
    for (Index first = 0, rows = stacks[s].factor.rows; first < rows; first += kStackRows) {
      const Block<double> t{sums.row(width), std::min(kStackRows, rows - first), width, stride};
      stage_stack(stacks[s], first, t);
      StackAhead ahead(stacks[s], first, t.rows * size * size / 2);
      for (Index row = 0; row < size; row += kStackTile) {
        for (Index col = 0; col < row + kStackTile; col += kStackVecs * kDoubleLanes) {
          ahead.after(t.rows * kStackTile * kStackVecs * kDoubleLanes);
          stack_tile(t, row, col, sums);
        }
      }
    }
    double* to = out + s * size * size;
    for (Index i = 0; i < size; ++i) {
      for (Index j = 0; j <= i; ++j) to[i * size + j] = to[j * size + i] = sums.row(i)[j];
    }
  }
}

// [factor, momentum] = T @ mixes[s], with `mixes` contiguous.
inline void stack_update(const std::vector<Stack>& stacks, const float* mixes, int threads) {
  const Index size = 2 * stacks[0].factor.cols, stride = padded(size);
  const Scratch<float> scratch(2 * kStackRows * stride, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (std::size_t s = 0; s < stacks.size(); ++s) {
    for (Index first = 0, rows = stacks[s].factor.rows; first < rows; first += kStackRows) {
      const Block<float> t{scratch.mine(), std::min(kStackRows, rows - first), size, stride};
      const Block<float> mixed{t.row(kStackRows), t.rows, size, stride};
      stage_stack(stacks[s], first, t);
      StackAhead ahead(stacks[s], first, t.rows * size * size);
      for (Index row = 0; row < t.rows; row += kOuterRows) {
        const Index count = std::min<Index>(kOuterRows, t.rows - row);
        ahead.after(count * size * size);
        multiply({t.row(row), count, size, stride}, {mixes + s * size * size, size, size, size},
                 {mixed.row(row), count, size, stride});
      }
      unstage_stack(stacks[s], first, mixed);
    }
  }
}
