// Riemannion's small algebra, a layer per thread and in float64. gramkernels/riemannion/algebra.py
// is its reference, and has the same names.

// A matrix with any strides. Scratch space lies behind its last entry, which a tile may read.
struct Small {
  double* data;
  Index rows, cols, row_stride, col_stride = 1;

  double& operator()(Index i, Index j) const { return data[i * row_stride + j * col_stride]; }
  Small part(Index row, Index height, Index col, Index width) const {
    return {&(*this)(row, col), height, width, row_stride, col_stride};
  }
  Small turned() const { return {data, cols, rows, col_stride, row_stride}; }
};

inline Small assign(Small to, Small from) {
  for (Index i = 0; i < to.rows; ++i) {
    for (Index j = 0; j < to.cols; ++j) to(i, j) = from(i, j);
  }
  return to;
}

// out = scale * a @ b. `b` and `out` have contiguous rows. With `upper`, a is upper triangular.
template <int kRows = kRegisters / 4, int kVecs = 2>
Small product(Small out, Small a, Small b, double scale = 1, bool upper = false) {
  constexpr int kCols = kVecs * kDoubleLanes;
  for (Index col = 0; col < out.cols; col += kCols) {
    for (Index row = 0; row < out.rows; row += kRows) {
      Doubles sums[kRows][kVecs] = {}, right[kVecs];
      for (Index k = upper ? row : 0; k < a.cols; ++k) {
        GK_UNROLL for (int j = 0; j < kVecs; ++j) {
          std::memcpy(right + j, &b(k, col) + j * kDoubleLanes, sizeof(Doubles));
        }
        GK_UNROLL for (int i = 0; i < kRows; ++i) {
          const double left = a(row + i, k);
          GK_UNROLL for (int j = 0; j < kVecs; ++j) sums[i][j] += left * right[j];
        }
      }
      GK_UNROLL for (int i = 0; i < kRows; ++i) {
        if (row + i >= out.rows) break;
        Doubles scaled[kVecs];
        GK_UNROLL for (int j = 0; j < kVecs; ++j) scaled[j] = scale * sums[i][j];
        if (col + kCols <= out.cols) std::memcpy(&out(row + i, col), scaled, sizeof scaled);
        else std::memcpy(&out(row + i, col), scaled, (out.cols - col) * sizeof(double));
      }
    }
  }
  return out;
}

class Mixer {
 public:
  static constexpr Index kMatrices = 9;
  static Index area(Index n) { return (n + 8) * Eigensolver::pitch(n + 8); }
  static Index room(Index n) { return (kMatrices + 1) * area(n) + Eigensolver::room(n); }

  Mixer(double* room, Index* order, Index n) : n_(n), r_(n / 2), room_(room), order_(order) {}

  // `grams` and `out` are (2, n, n). `settings` has the step, the share that is kept, and beta.
  void mix(const double* grams, const Index* heights, const double* settings, float* out) {
    const Index n = n_, r = r_;
    const double step = settings[0], keep = settings[1], beta = settings[2];
    const Small r_u = matrix(0), r_v = matrix(1), i_u = matrix(2), i_v = matrix(3);
    const Small momentum = matrix(4), moved = matrix(5), x = matrix(6), y = matrix(7);
    const Small vectors = matrix(8), corner = x.part(0, r, 0, r);
    factorise(grams, heights[0], r_u, i_u);
    factorise(grams + n * n, heights[1], r_v, i_v);

    product(momentum.part(0, n, 0, r), r_u.part(0, n, r, r), i_v.part(0, r, 0, r));
    product(corner, r_v.part(r, r, r, r), i_u.part(0, r, 0, r), 1, true);
    assign(momentum.part(0, r, r, r), corner.turned());
    for (Index i = r; i < n; ++i) std::fill_n(&momentum(i, r), r, 0.0);

    const double* values = eigh(product(x, momentum.turned(), momentum), vectors);
    product(y, vectors, assign(x, momentum.turned()));
    for (Index i = 0; i < n; ++i) {
      const bool counts = values[i] > kNegligible * kNegligible * values[n - 1];
      const double weight = counts ? 1 / std::sqrt(values[i]) : 0;
      for (Index j = 0; j < n; ++j) y(i, j) *= weight;
    }
    product(moved, y.turned(), vectors, -step);
    const Small right = assign(y.part(0, r, 0, r), r_v.part(0, r, 0, r).turned());
    product(corner, r_u.part(0, r, 0, r), right, keep, true);
    for (Index i = 0; i < r; ++i) {
      add_scaled(&moved(i, 0), 1, &corner(i, 0), r);
      std::fill_n(&moved(r + i, r), r, 0.0);
    }

    product(x, moved.turned(), moved);
    double top = 0;
    for (Index i = 0; i < n; ++i) top = std::max(top, x(i, i));
    for (Index i = 0; i < r; ++i) x(i, i) += 8 * kEps * top + 1e-30;  // Ties keep a's rows.
    eigh(x, vectors);
    const Small descending{&vectors(n - 1, 0), n, r, 1, -vectors.row_stride};
    const Small new_a = assign(y.part(0, n, 0, r), descending);
    const Small new_b = product(x.part(0, n, 0, r), moved, new_a);
    product(x.part(0, n, r, r), momentum, new_a, beta);
    product(y.part(0, n, r, r), momentum.turned(), new_b, beta);
    const Small results[] = {product(r_u, i_u, x, 1, true), product(r_v, i_v, y, 1, true)};

    bool idle = keep == 1;
    for (Index i = 0; idle && i < n * n; ++i) idle = momentum(i / n, i % n) == 0;
    for (const Small& result : results) {
      for (Index i = 0; i < n; ++i, out += n) {
        for (Index j = 0; j < n; ++j) out[j] = idle ? i == j : result(i, j);
      }
    }
  }

 private:
  static constexpr double kNegligible = 1e-6, kEps = std::numeric_limits<double>::epsilon();

  Small matrix(Index i) const { return {room_ + i * area(n_), n_, n_, Eigensolver::pitch(n_ + 8)}; }

  // Returns the ascending eigenvalues, and writes the eigenvectors as rows.
  const double* eigh(Small square, Small vectors) const {
    double* values = matrix(kMatrices).data;
    Eigensolver(values + area(n_), n_)
        .solve({square.data, n_, n_, square.row_stride}, values,
               {vectors.data, n_, n_, vectors.row_stride}, order_);
    return values;
  }

  // The upper factor of the matrix of cosines, with 1 + shift on its diagonal. False if it fails.
  bool cholesky(const double* gram, const double* scales, double shift, Small upper) const {
    for (Index i = 0; i < n_; ++i) {
      double* row = &upper(i, 0);
      for (Index j = 0; j < n_; ++j) row[j] = j > i ? gram[i * n_ + j] * scales[i] * scales[j] : 0;
      row[i] = 1 + shift;
      double* known = matrix(kMatrices).data;
      const Small above = upper.part(0, i, i, n_ - i);
      product<1, 4>({known, 1, n_ - i, 0}, above.part(0, i, 0, 1).turned(), above);
      add_scaled(row + i, -1, known, n_ - i);
      if (!(row[i] > 0)) return false;
      const double inverse = 1 / std::sqrt(row[i]);
      for (Index j = i; j < n_; ++j) row[j] *= inverse;
    }
    return true;
  }

  void factorise(const double* gram, Index height, Small upper, Small inverse) const {
    double *norms = &matrix(kMatrices)(1, 0), *scales = &matrix(kMatrices)(2, 0);
    double *pivots = &matrix(kMatrices)(3, 0), *real = &matrix(kMatrices)(4, 0);
    for (Index i = 0; i < n_; ++i) norms[i] = std::sqrt(gram[i * n_ + i]);
    const double least = kNegligible * *std::max_element(norms, norms + r_);
    for (Index i = 0; i < n_; ++i) {
      if (norms[i] <= (i < r_ ? least : 0)) norms[i] = 0;
      scales[i] = norms[i] ? 1 / norms[i] : 0;
    }
    for (double shift = 1e-15; !cholesky(gram, scales, shift, upper) && shift < 1e9;) shift *= 10;
    for (Index i = n_ - 1; i >= 0; --i) {
      const Index rest = n_ - i - 1;
      std::fill_n(&inverse(i, 0), i, 0.0);
      inverse(i, i) = 1 / upper(i, i);
      product<1, 4>(inverse.part(i, 1, i + 1, rest), upper.part(i, 1, i + 1, rest),
                    inverse.part(i + 1, rest, i + 1, rest), -inverse(i, i));
      pivots[i] = norms[i] ? upper(i, i) : 0;
    }
    // A narrow layer has fewer directions than columns: the weakest pivots are the shift alone.
    for (Index i = 0; i < n_; ++i) {
      Index before = 0;
      for (Index j = 0; height < n_ && j < n_; ++j) {
        before += pivots[j] > pivots[i] || (pivots[j] == pivots[i] && j < i);
      }
      real[i] = before < height;
    }
    for (Index i = 0; i < n_; ++i) {
      for (Index j = i; j < n_; ++j) {
        upper(i, j) *= real[i] * norms[j];
        inverse(i, j) *= scales[i] * real[j];
      }
    }
  }

  Index n_, r_;
  double* room_;
  Index* order_;
};

// `grams` is (layers * 2n, n), and contiguous like the other arrays.
inline void mixes(Matrix grams, const Index* heights, const double* settings, float* out,
                  int threads) {
  const Index n = grams.cols, layers = grams.rows / (2 * n);
  const Scratch<double> scratch(Mixer::room(n), threads);
  const Scratch<Index> order(n, threads);
#pragma omp parallel num_threads(threads)
  {
    std::fill_n(scratch.mine(), Mixer::room(n), 0.0);  // Stray subnormal numbers would be slow.
#pragma omp for schedule(dynamic)
    for (Index i = 0; i < layers; ++i) {
      const double* own = block_of<const double>(grams).row(2 * n * i);
      Mixer(scratch.mine(), order.mine(), n)
          .mix(own, heights + 2 * i, settings + 3 * i, out + 2 * n * n * i);
    }
  }
}
