// Eigenvectors of many small symmetric float64 matrices, a matrix a thread: Householder
// reflections to tridiagonal form, then implicit QL steps. Rows are padded to whole vectors.

class Eigensolver {
 public:
  static Index pitch(Index n) { return (ceil_div(n, kDoubleLanes) | 1) * kDoubleLanes; }
  static Index room(Index n) { return (2 * n + 3) * pitch(n); }

  Eigensolver(double* room, Index n)
      : n_(n), pitch_(pitch(n)), vecs_(ceil_div(n, kDoubleLanes)), a_(room), z_(a_ + n * pitch_),
        w_(z_ + n * pitch_), d_(w_ + pitch_), e_(d_ + pitch_) {}

  // Ascending eigenvalues, and the eigenvectors as rows. `order` is room for n indices.
  void solve(const double* matrix, double* values, double* vectors, Index* order) {
    double top = std::numeric_limits<double>::min();
    for (Index i = 0; i < n_; ++i) top = std::max(top, std::abs(matrix[i * n_ + i]));
    std::fill_n(a_, room(n_), 0.0);
    for (Index i = 0; i < n_; ++i) add_scaled(a_ + i * pitch_, 1 / top, matrix + i * n_, n_);
    tridiagonalise();
    diagonalise();
    for (Index i = 0; i < n_; ++i) {
      Index at = i;
      for (; at > 0 && d_[order[at - 1]] > d_[i]; --at) order[at] = order[at - 1];
      order[at] = i;
    }
    for (Index i = 0; i < n_; ++i) {
      values[i] = d_[order[i]] * top;
      std::copy_n(z_ + order[i] * pitch_, n_, vectors + i * n_);
    }
  }

 private:
  Doubles* row(double* matrix, Index i) const {
    return reinterpret_cast<Doubles*>(matrix + i * pitch_);
  }

  // Leaves the diagonal in d_, the entries beside it in e_, and the reflections' product in z_.
  void tridiagonalise() {
    Doubles* const w = row(w_, 0);
    for (Index j = 0; j < n_; ++j) {
      double* u = a_ + j * pitch_;
      d_[j] = u[j];
      std::fill_n(u, j + 1, 0.0);
      if (j + 1 == n_) break;
      e_[j] = make_reflector(u + j + 1, n_ - j - 1);
      const Index first = (j + 1) / kDoubleLanes;
      for (Index k = first; k < vecs_; ++k) {
        Doubles even{}, odd{};
        Index i = j + 1;
        for (; i + 1 < n_; i += 2) even += u[i] * row(a_, i)[k], odd += u[i + 1] * row(a_, i + 1)[k];
        w[k] = even + (i < n_ ? odd + u[i] * row(a_, i)[k] : odd);
      }
      const double half = dot_from(first, w, row(a_, j)) / 2;
      for (Index k = first; k < vecs_; ++k) w[k] -= half * row(a_, j)[k];
      for (Index i = j + 1; i < n_; ++i) {
        const double ui = u[i], wi = w_[i];
        for (Index k = first; k < vecs_; ++k) row(a_, i)[k] -= ui * w[k] + wi * row(a_, j)[k];
      }
    }
    for (Index j = n_ - 1; j >= 0; --j) {
      const Index first = (j + 1) / kDoubleLanes;
      for (Index i = j + 1; i < n_; ++i) {
        const double along = dot_from(first, row(z_, i), row(a_, j));
        for (Index k = first; k < vecs_; ++k) row(z_, i)[k] -= along * row(a_, j)[k];
      }
      z_[j * pitch_ + j] = 1;
    }
  }

  double dot_from(Index first, const Doubles* a, const Doubles* b) const {
    Doubles sums{};
    for (Index k = first; k < vecs_; ++k) sums += a[k] * b[k];
    double lanes[kDoubleLanes];
    std::memcpy(lanes, &sums, sizeof sums);
    GK_UNROLL for (int width = kDoubleLanes / 2; width; width /= 2) {
      GK_UNROLL for (int l = 0; l < width; ++l) lanes[l] += lanes[l + width];
    }
    return lanes[0];
  }

  // The matrix was scaled to a largest diagonal entry of 1, so an absolute threshold serves.
  void diagonalise() {
    for (Index low = 0, steps = 0; low < n_ && steps < 60 * n_; ++steps) {
      Index high = low;
      while (high + 1 < n_ && std::abs(e_[high]) > 1e-16) ++high;
      high == low ? void(++low) : chase(low, high);
    }
  }

  // One QL step with Wilkinson's shift on rows [low, high].
  void chase(Index low, Index high) {
    const double gap = (d_[low + 1] - d_[low]) / (2 * e_[low]);
    const double shift = d_[low] - e_[low] / (gap + std::copysign(std::sqrt(gap * gap + 1), gap));
    double g = d_[high] - shift, sine = 1, cosine = 1, moved = 0;
    Index i = high - 1;
    for (; i >= low; --i) {
      const double f = sine * e_[i], b = cosine * e_[i], square = f * f + g * g;
      e_[i + 1] = std::sqrt(square);
      if (square < 1e-300) break;
      const double inverse = e_[i + 1] * (1 / square);  // The division overlaps with the root.
      sine = f * inverse, cosine = g * inverse;
      const double old = d_[i + 1] - moved, r = (d_[i] - old) * sine + 2 * cosine * b;
      moved = sine * r;
      d_[i + 1] = old + moved;
      g = cosine * r - b;
      Doubles *const upper = row(z_, i), *const lower = row(z_, i + 1);
      for (Index k = 0; k < vecs_; ++k) {
        const Doubles x = upper[k], y = lower[k];
        upper[k] = cosine * x - sine * y, lower[k] = sine * x + cosine * y;
      }
    }
    d_[i + 1] -= moved;
    if (i < low) e_[low] = g;
    e_[high] = 0;
  }

  Index n_, pitch_, vecs_;
  double *a_, *z_, *w_, *d_, *e_;
};

// `stacked` is (count * n, n): contiguous positive semidefinite matrices. So is `vectors`.
inline void eigh(Matrix stacked, double* values, double* vectors, int threads) {
  const Index n = stacked.cols;
  const Scratch<double> scratch(Eigensolver::room(n), threads);
  const Scratch<Index> order(n, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index first = 0; first < stacked.rows; first += n) {
    const double* matrix = block_of<const double>(stacked).row(first);
    Eigensolver(scratch.mine(), n).solve(matrix, values + first, vectors + first * n, order.mine());
  }
}
