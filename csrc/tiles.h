// The two register tiles that do all the arithmetic. Neither needs its operands packed.

#define GK_UNROLL _Pragma("GCC unroll 8")

// With `Pairs`, each entry of an operand holds two bfloat16 terms (see pairs.h).
template <bool Pairs>
inline Vec add_product(Vec sum, Vec a, Vec b) {
  if constexpr (Pairs) return add_pairs(sum, a, b);
  return sum + a * b;
}

// The steps of a tile's sum between two looks ahead.
constexpr Index kRun = 8;

// ---- out += f @ g.T, with vectors along the shared dimension ----

constexpr int kDotRows = kRegisters == 32 ? 6 : 3, kDotCols = 4;

template <bool Pairs>
inline void dot_step(const float* const* fs, const float* const* gs, Index k,
                     Vec (&sums)[kDotRows][kDotCols]) {
  Vec left[kDotRows];
  GK_UNROLL for (int i = 0; i < kDotRows; ++i) left[i] = load(fs[i] + k);
  GK_UNROLL for (int j = 0; j < kDotCols; ++j) {
    const Vec right = load(gs[j] + k);
    GK_UNROLL for (int i = 0; i < kDotRows; ++i) {
      sums[i][j] = add_product<Pairs>(sums[i][j], left[i], right);
    }
  }
}

// Past an edge the tile repeats the last row, and drops those sums.
template <bool Pairs, class Out>
inline void dot_tile(Floats f, Floats g, Index row, Index col, Block<Out> out, Ahead& ahead) {
  const float *fs[kDotRows], *gs[kDotCols];
  GK_UNROLL for (int i = 0; i < kDotRows; ++i) fs[i] = f.row(std::min(row + i, f.rows - 1));
  GK_UNROLL for (int j = 0; j < kDotCols; ++j) gs[j] = g.row(std::min(col + j, g.rows - 1));

  Vec sums[kDotRows][kDotCols] = {}, left[kDotRows];
  Index k = 0;
  for (; k + kRun * kLanes <= f.cols; k += kRun * kLanes) {
    ahead.after(kRun * kLanes * kDotRows * kDotCols);
    GK_UNROLL for (int step = 0; step < kRun; ++step) {
      dot_step<Pairs>(fs, gs, k + step * kLanes, sums);
    }
  }
  for (; k + kLanes <= f.cols; k += kLanes) dot_step<Pairs>(fs, gs, k, sums);
  if (const int rest = f.cols - k) {
    GK_UNROLL for (int i = 0; i < kDotRows; ++i) left[i] = load_first(fs[i] + k, rest);
    GK_UNROLL for (int j = 0; j < kDotCols; ++j) {
      const Vec right = load_first(gs[j] + k, rest);
      GK_UNROLL for (int i = 0; i < kDotRows; ++i) {
        sums[i][j] = add_product<Pairs>(sums[i][j], left[i], right);
      }
    }
  }

  typedef Out Four __attribute__((vector_size(4 * sizeof(Out))));
  GK_UNROLL for (int i = 0; i < kDotRows; ++i) {
    if (row + i >= f.rows) break;
    const auto four = sum_each(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    Out* to = out.row(row + i) + col;
    if (col + kDotCols <= g.rows) {
      Four total;
      std::memcpy(&total, to, sizeof total);
      total += __builtin_convertvector(four, Four);
      std::memcpy(to, &total, sizeof total);
    } else {
      for (int j = 0; col + j < g.rows; ++j) to[j] += four[j];
    }
  }
}

// With `lower`, tiles wholly above the diagonal are left out.
template <bool Pairs, class Out>
void dot_block(Floats f, Floats g, Block<Out> out, bool lower, Ahead& ahead) {
  for (Index col = 0; col < g.rows; col += kDotCols) {
    for (Index row = lower ? col / kDotRows * kDotRows : 0; row < f.rows; row += kDotRows) {
      dot_tile<Pairs>(f, g, row, col, out, ahead);
    }
  }
}

// ---- out = root * (out + thin.T @ wide), with vectors along the columns of wide ----

struct Outer {
  Floats thin, wide, root;  // root.data may be null
  Block<float> out;
  bool resume;  // whether `out` holds the sum over earlier tokens
};

constexpr int kOuterRows = kRegisters == 32 ? 8 : 4;
// All rows pass over this many columns of `wide` while they are in L1.
constexpr Index kOuterBand = 96;

template <bool Partial>
inline Vec load_lanes(const float* p, int lanes) {
  return Partial ? load_first(p, lanes) : load(p);
}

// With `Turned`, thin is given as its transpose, so that the product is thin @ wide.
template <bool Pairs, bool Turned, int Rows, int Vecs, bool Partial>
inline void outer_tile(const Outer& o, Index row, Index col, Ahead& ahead) {
  const int lanes = Partial ? o.wide.cols - col : kLanes;
  const Index thin_stride = Turned ? 1 : o.thin.stride, step = Turned ? o.thin.stride : 1;
  const float *thin = o.thin.data + row * step, *wide = o.wide.data + col;
  const Index wide_stride = o.wide.stride;

  Vec sums[Rows][Vecs] = {}, right[Vecs];
  for (Index left = o.wide.rows; left > 0; left -= 2 * kRun) {
    const Index steps = std::min(left, 2 * kRun);
    ahead.after(steps * Rows * Vecs * kLanes);
    for (Index t = steps; t > 0; --t, thin += thin_stride, wide += wide_stride) {
      GK_UNROLL
      for (int j = 0; j < Vecs; ++j) right[j] = load_lanes<Partial>(wide + j * kLanes, lanes);
      GK_UNROLL for (int i = 0; i < Rows; ++i) {
        const Vec factor = broadcast(thin[i * step]);
        GK_UNROLL for (int j = 0; j < Vecs; ++j) {
          sums[i][j] = add_product<Pairs>(sums[i][j], factor, right[j]);
        }
      }
    }
  }

  const Floats root = o.root;
  const Block<float> out = o.out;
  const bool resume = o.resume;
  GK_UNROLL for (int i = 0; i < Rows; ++i) {
    GK_UNROLL for (int j = 0; j < Vecs; ++j) {
      const Index at = col + j * kLanes;
      float* to = out.row(row + i) + at;
      Vec sum = sums[i][j];
      if (resume) sum += load_lanes<Partial>(to, lanes);
      if (root.data) sum *= load_lanes<Partial>(root.row(row + i) + at, lanes);
      Partial ? store_first(to, sum, lanes) : store(to, sum);
    }
  }
}

template <bool Pairs, bool Turned, int Rows>
void outer_band(const Outer& o, Index row, Index col, Index end, Ahead& ahead) {
  // Four vectors go as two and two: a tile of one is bound by its loads.
  for (; col + 3 * kLanes <= end && end - col != 4 * kLanes; col += 3 * kLanes)
    outer_tile<Pairs, Turned, Rows, 3, false>(o, row, col, ahead);
  for (; col + 2 * kLanes <= end; col += 2 * kLanes)
    outer_tile<Pairs, Turned, Rows, 2, false>(o, row, col, ahead);
  for (; col + kLanes <= end; col += kLanes)
    outer_tile<Pairs, Turned, Rows, 1, false>(o, row, col, ahead);
  if (col < end) outer_tile<Pairs, Turned, Rows, 1, true>(o, row, col, ahead);
}

template <bool Pairs, bool Turned = false>
void outer_block(const Outer& o, Ahead& ahead) {
  const Index rows = Turned ? o.thin.rows : o.thin.cols;
  for (Index col = 0; col < o.wide.cols; col += kOuterBand) {
    const Index end = std::min(col + kOuterBand, o.wide.cols);
    Index row = 0;
    for (; row + kOuterRows <= rows; row += kOuterRows)
      outer_band<Pairs, Turned, kOuterRows>(o, row, col, end, ahead);
    for (; row + 4 <= rows; row += 4) outer_band<Pairs, Turned, 4>(o, row, col, end, ahead);
    if (rows - row == 3) outer_band<Pairs, Turned, 3>(o, row, col, end, ahead);
    if (rows - row == 2) outer_band<Pairs, Turned, 2>(o, row, col, end, ahead);
    if (rows - row == 1) outer_band<Pairs, Turned, 1>(o, row, col, end, ahead);
  }
}
