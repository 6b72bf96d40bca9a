// Gram blocks from rows of features: out += f @ diag @ g.T, on all threads.

// A tile sums kDepth columns in float32, a few dozen terms a lane, and adds that to `out`.
// Its rows of g stay in L1 while a block of f streams from L2.
constexpr Index kSide = 72, kDepth = 768;

// All blocks finish this many floats of f and g before any goes on, so they share them in L3.
constexpr Index kSharedFloats = 2 << 20;

template <class T>
void add_block(Block<T> to, Block<T> from) {
  for (Index i = 0; i < from.rows; ++i) {
    for (Index j = 0; j < from.cols; ++j) to.row(i)[j] += from.row(i)[j];
  }
}

// A block of an operand as `dot_block` takes it.
template <bool Pairs>
Floats stage_dot(const Matrix& m, float* buffer, const float* scale = nullptr) {
  if constexpr (Pairs) return pair_columns(m, buffer, scale);
  return stage(m, buffer, scale);
}

template <bool Pairs, class Out>
void dot_into(const Product& product, int threads) {
  const Matrix f = product.f, g = product.g, out = product.out;
  const float* diag = product.diag;
  const bool lower = product.lower;
  constexpr Index depth = Pairs ? 2 * kDepth : kDepth;
  std::vector<std::pair<Index, Index>> blocks;
  for (Index row = 0; row < f.rows; row += kSide) {
    for (Index col = 0; col < (lower ? row + 1 : g.rows); col += kSide) {
      blocks.emplace_back(row, col);
    }
  }
  const Index count = blocks.size(), chunks = ceil_div(f.cols, depth);
  if (count == 0 || chunks == 0) return;

  // With too few blocks for the threads, the columns are split too. Each split has sums of its
  // own, added in a fixed order, so the result does not depend on which thread took what.
  const Index splits = std::min(chunks, ceil_div(threads > 1 ? 4 * threads : 1, count));
  const Index area = f.rows * g.rows;
  std::vector<Out> partial((splits - 1) * area);
  const auto partial_of = [&](Index split) {
    return Block<Out>{partial.data() + (split - 1) * area, f.rows, g.rows, g.rows};
  };
  const Index shared = kSharedFloats / (depth * (lower ? f.rows : f.rows + g.rows));
  const Index run = std::max<Index>(ceil_div(shared, splits), 4);
  const Index room = kSide * padded(kDepth);
  const Scratch<float> scratch(2 * room, threads);
  const Scratch<Out> local(kSide * kSide, threads);

#pragma omp parallel num_threads(threads) if (count * splits > 1)
  for (Index first = 0; first < chunks; first += run * splits) {
    const Index now = std::min(run * splits, chunks - first);
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < splits * count; ++task) {
      const Index split = task / count, row = blocks[task % count].first;
      const Index col = blocks[task % count].second;
      const Block<Out> sums{local.mine(), std::min(kSide, f.rows - row),
                            std::min(kSide, g.rows - col), kSide};
      std::fill_n(sums.data, sums.rows * kSide, 0);
      const Index end = (first + now * (split + 1) / splits) * depth;
      for (Index k = (first + now * split / splits) * depth; k < end; k += depth) {
        const Matrix rows = slice(f, row, kSide, k, depth), cols = slice(g, col, kSide, k, depth);
        const Floats left = stage_dot<Pairs>(rows, scratch.mine(), diag ? diag + k : nullptr);
        const bool same = lower && row == col;
        const Floats right = same && !diag ? left : stage_dot<Pairs>(cols, scratch.mine() + room);
        Ahead ahead(k + depth < end ? slice(f, row, kSide, k + depth, depth) : Matrix{},
                    left.rows * right.rows * left.cols / (same ? 2 : 1));
        dot_block<Pairs>(left, right, sums, same, ahead);
      }
      const Block<Out> total = split ? partial_of(split) : block_of<Out>(out);
      add_block(Block<Out>{total.row(row) + col, sums.rows, sums.cols, total.stride}, sums);
    }
  }

  for (Index split = 1; split < splits; ++split) add_block(block_of<Out>(out), partial_of(split));
}

template <bool BFloat>
void dot(const Product& p, int threads) {
  if (p.out.type == Type::f64) {
    (p.rounded ? dot_into<BFloat, double> : dot_into<false, double>)(p, threads);
  } else {
    (p.rounded ? dot_into<BFloat, float> : dot_into<false, float>)(p, threads);
  }
}

template <class Sum>
void finish_from(Matrix sums, Matrix out, bool lower, int threads) {
  constexpr Index kBand = 16;
  const Block<Sum> from = block_of<Sum>(sums);
  const Block<float> to = block_of<float>(out);
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (to.rows > 128)
  for (Index band = 0; band < to.rows; band += kBand) {
    const Index end = std::min(band + kBand, to.rows);
    for (Index i = band; i < end && sums.data != out.data; ++i) {
      for (Index j = 0; j < (lower ? i + 1 : to.cols); ++j) to.row(i)[j] = from.row(i)[j];
    }
    for (Index j = 0; lower && j < end; ++j) {
      for (Index i = std::max(band, j + 1); i < end; ++i) to.row(j)[i] = from.row(i)[j];
    }
  }
}

// Rounds sums to float32 and, with `lower`, mirrors the lower triangle. `out` may be `sums`.
inline void finish(Matrix sums, Matrix out, bool lower, int threads) {
  (sums.type == Type::f64 ? finish_from<double> : finish_from<float>)(sums, out, lower, threads);
}
