// A model's matrix products: out = bias + the sum of left @ right over a few terms.
//
// A task takes a block of columns. For each run of kMatDepth rows of `right`, it packs that block
// into panels that stay in L2, and multiplies them by kMatRows rows of `left` at a time from L1.
// The weights are packed as they are used, while the next block is prefetched, so they need no
// copy.

constexpr int kMatRows = kRegisters == 32 ? 12 : 6, kPanel = 2 * kLanes;
constexpr Index kMatDepth = 576, kMatCols = 96, kStripStride = padded(kMatDepth);

inline Matrix turned(Matrix m) {
  return {m.data, m.type, m.cols, m.rows, m.col_stride, m.row_stride};
}

// Whichever of `m` and its transpose has contiguous rows.
inline Matrix by_rows(const Matrix& m) { return m.col_stride == 1 ? m : turned(m); }

// Writes `m` as panels of (m.rows, kPanel), with zeros past its last column.
inline void pack_panels(const Matrix& m, float* panels, float* buffer) {
  const Index depth = m.rows;
  if (m.cols % kPanel) std::fill_n(panels + m.cols / kPanel * kPanel * depth, kPanel * depth, 0.f);
  if (m.col_stride == 1) {
    for (Index k = 0; k < depth; ++k) {
      const float* row = stage(slice(m, k, 1, 0, m.cols), buffer).data;
      Index col = 0;
      for (; col + kPanel <= m.cols; col += kPanel) {
        std::memcpy(panels + col * depth + k * kPanel, row + col, kPanel * sizeof(float));
      }
      std::copy(row + col, row + m.cols, panels + col * depth + k * kPanel);
    }
    return;
  }
  for (Index col = 0; col < m.cols; col += 4) {
    const Floats from = stage(slice(turned(m), col, 4, 0, depth), buffer);
    turn(from, panels + col / kPanel * kPanel * depth + col % kPanel, kPanel);
  }
}

// out = start + strip @ panel for Rows rows. `start` may be null, and has rows `step` apart.
template <int Rows>
inline void matmul_tile(Floats strip, const float* panel, const float* start, Index step,
                        Block<float> out) {
  Vec sums[Rows][2] = {};
  _Pragma("GCC unroll 16") for (int i = 0; i < Rows; ++i) {
    __builtin_prefetch(out.row(std::min<Index>(i, out.rows - 1)), 1);
    __builtin_prefetch(out.row(std::min<Index>(i, out.rows - 1)) + kPanel - 1, 1);
  }
  _Pragma("GCC unroll 4") for (Index k = 0; k < strip.cols; ++k) {
    const Vec first = load(panel + k * kPanel), second = load(panel + k * kPanel + kLanes);
    _Pragma("GCC unroll 16") for (int i = 0; i < Rows; ++i) {
      const Vec left = broadcast(strip.data[i * strip.stride + k]);
      sums[i][0] += left * first;
      sums[i][1] += left * second;
    }
  }
  if (out.rows == Rows && out.cols == kPanel) {
    _Pragma("GCC unroll 16") for (int i = 0; i < Rows; ++i) {
      GK_UNROLL for (int j = 0; j < 2; ++j) {
        const Vec base = start ? load(start + i * step + j * kLanes) : Vec{};
        store(out.row(i) + j * kLanes, base + sums[i][j]);
      }
    }
    return;
  }
  float edge[Rows][kPanel];
  _Pragma("GCC unroll 16") for (int i = 0; i < Rows; ++i) {
    store(edge[i], sums[i][0]);
    store(edge[i] + kLanes, sums[i][1]);
  }
  for (Index i = 0; i < out.rows; ++i) {
    for (Index j = 0; j < out.cols; ++j)
      out.row(i)[j] = edge[i][j] + (start ? start[i * step + j] : 0);
  }
}

// Some rows of `left` where they are, or a copy if the tile cannot read them there.
inline Floats stage_strip(const Matrix& left, float* buffer) {
  if (left.rows == kMatRows) return stage(left, buffer);
  const Floats strip = copy(left, buffer);
  std::fill(buffer + strip.rows * strip.stride, buffer + kMatRows * strip.stride, 0.f);
  return strip;
}

struct MatmulTask {
  const Matmul* product;
  Index row, rows, col, cols;
};

// One run of a term's depth, for a task's block.
inline void matmul_run(const Matrix& left, const float* panels, const float* start, Index step,
                       Block<float> out, Matrix coming, float* buffer) {
  const Index depth = left.cols, count = ceil_div(out.cols, kPanel);
  const Index work = kMatRows * kPanel * depth;
  Ahead weights(by_rows(coming), work * ceil_div(out.rows, kMatRows) * count);
  for (Index row = 0; row < out.rows; row += kMatRows) {
    const Index rows = std::min<Index>(kMatRows, out.rows - row);
    const Floats strip = stage_strip(slice(left, row, rows, 0, depth), buffer);
    Ahead next(row + rows < out.rows ? slice(left, row + rows, kMatRows, 0, depth) : Matrix{},
               work * count);
    for (Index col = 0; col < out.cols; col += kPanel) {
      next.after(work), weights.after(work);
      const Block<float> tile{out.row(row) + col, rows, std::min<Index>(kPanel, out.cols - col),
                              out.stride};
      const float *from = start ? start + row * step + col : nullptr, *panel = panels + col * depth;
      if (rows > 2 * kMatRows / 3) matmul_tile<kMatRows>(strip, panel, from, step, tile);
      else if (rows > kMatRows / 3) matmul_tile<2 * kMatRows / 3>(strip, panel, from, step, tile);
      else matmul_tile<kMatRows / 3>(strip, panel, from, step, tile);
    }
  }
}

// Runs of depth are of even length, so that none is too short to pay for its sums.
inline Index run_depth(const Term& term) {
  return ceil_div(ceil_div(term.left.cols, ceil_div(term.left.cols, kMatDepth)), 16) * 16;
}

inline Matrix first_block(const MatmulTask& task, std::size_t term) {
  const Term& own = task.product->terms[term];
  return slice(own.right, 0, run_depth(own), task.col, task.cols);
}

// `following` is the task that this thread is likely to take next, or null.
inline void matmul_task(const MatmulTask& task, const MatmulTask* following, float* room) {
  const Matmul& p = *task.product;
  const Block<float> out = block_of<float>(slice(p.out, task.row, task.rows, task.col, task.cols));
  float *strip = room, *panels = room + kMatRows * kStripStride;
  const float* start = p.accumulate ? out.data : p.bias ? p.bias + task.col : nullptr;
  Index step = p.accumulate ? out.stride : 0;
  for (std::size_t t = 0; t < p.terms.size(); ++t) {
    const Term& term = p.terms[t];
    const Index depth = run_depth(term);
    for (Index k = 0; k < term.left.cols; k += depth) {
      pack_panels(slice(term.right, k, depth, task.col, task.cols), panels, strip);
      Matrix coming = following ? first_block(*following, 0) : Matrix{};
      if (t + 1 < p.terms.size()) coming = first_block(task, t + 1);
      if (k + depth < term.left.cols)
        coming = slice(term.right, k + depth, depth, task.col, task.cols);
      matmul_run(slice(term.left, task.row, task.rows, k, depth), panels, start, step, out, coming,
                 strip);
      start = out.data, step = out.stride;
    }
  }
}

// Cuts tasks into ever shorter bands of rows, which the threads can share out as they come free.
inline std::vector<MatmulTask> cut_by_rows(const std::vector<MatmulTask>& tasks) {
  constexpr Index kEighths[] = {0, 4, 7, 8};
  std::vector<MatmulTask> bands;
  for (int band = 0; band < 3; ++band) {
    for (const MatmulTask& task : tasks) {
      const Index strips = ceil_div(task.rows, kMatRows);
      const Index from = strips * kEighths[band] / 8 * kMatRows;
      const Index to = std::min(strips * kEighths[band + 1] / 8 * kMatRows, task.rows);
      bands.push_back({task.product, task.row + from, to - from, task.col, task.cols});
    }
  }
  return bands;
}

// Every term has some depth. The order of each sum is fixed, whatever the number of threads.
inline void matmul(const std::vector<Matmul>& products, int threads) {
  std::vector<MatmulTask> tasks, last;
  for (const Matmul& p : products) {
    // Each thread gets equally many blocks. Narrow products are split by rows instead.
    const Index panels = ceil_div(p.out.cols, kPanel), fewest = ceil_div(p.out.cols, kMatCols);
    Index blocks = ceil_div(fewest, threads) * threads, bands = 1;
    if (2 * panels < blocks * (kMatCols / kPanel))
      blocks = fewest, bands = ceil_div(threads, fewest);
    const Index height = ceil_div(ceil_div(p.out.rows, bands), kMatRows) * kMatRows;
    for (Index row = 0; row < p.out.rows; row += height) {
      for (Index block = 0; block < blocks; ++block) {
        const Index col = panels * block / blocks * kPanel;
        const Index end = std::min(panels * (block + 1) / blocks * kPanel, p.out.cols);
        tasks.push_back({&p, row, std::min(height, p.out.rows - row), col, end - col});
      }
    }
  }
  // Cores seldom run equally fast. Each band packs its weights again, so only tall tasks are cut.
  while (threads > 1 && last.size() < std::size_t(threads) && !tasks.empty() &&
         tasks.back().rows >= 32 * kMatRows) {
    last.insert(last.begin(), tasks.back());
    tasks.pop_back();
  }
  const Index fixed = tasks.size();
  for (const MatmulTask& band : cut_by_rows(last)) tasks.push_back(band);

  const Scratch<float> scratch(kMatRows * kStripStride + kMatDepth * kMatCols, threads);
  const Index count = tasks.size();
#pragma omp parallel num_threads(threads) if (count > 1)
  {
#pragma omp for schedule(static, 1) nowait
    for (Index i = 0; i < fixed; ++i) {
      matmul_task(tasks[i], i + threads < count ? &tasks[i + threads] : nullptr, scratch.mine());
    }
#pragma omp for schedule(dynamic) nowait
    for (Index i = fixed; i < count; ++i) matmul_task(tasks[i], nullptr, scratch.mine());
  }
}
