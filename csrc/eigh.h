// Eigenvectors of many small symmetric float64 matrices, a matrix a thread: Householder
// reflections to tridiagonal form, then implicit QL steps. Rows are padded to whole vectors.

class Eigensolver {
 public:
  static Index pitch(Index n) { return (ceil_div(n, kDoubleLanes) | 1) * kDoubleLanes; }
  static Index room(Index n) { return (2 * n + 3) * pitch(n) + 3 * kTurns; }

  Eigensolver(double* room, Index n)
      : n_(n), pitch_(pitch(n)), vecs_(ceil_div(n, kDoubleLanes)), a_(room), z_(a_ + n * pitch_),
        w_(z_ + n * pitch_), d_(w_ + pitch_), e_(d_ + pitch_),
        turns_(reinterpret_cast<Turn*>(e_ + pitch_)) {}

  // Ascending eigenvalues, and the eigenvectors as rows. `order` is room for n indices.
  void solve(Block<const double> matrix, double* values, Block<double> vectors, Index* order) {
    double top = std::numeric_limits<double>::min();
    for (Index i = 0; i < n_; ++i) top = std::max(top, std::abs(matrix.row(i)[i]));
    std::fill(a_, e_ + pitch_, 0.0);
    for (Index i = 0; i < n_; ++i) add_scaled(a_ + i * pitch_, 1 / top, matrix.row(i), n_);
    tridiagonalise();
    diagonalise();
    for (Index i = 0; i < n_; ++i) {
      Index at = i;
      for (; at > 0 && d_[order[at - 1]] > d_[i]; --at) order[at] = order[at - 1];
      order[at] = i;
    }
    for (Index i = 0; i < n_; ++i) {
      values[i] = d_[order[i]] * top;
      std::copy_n(z_ + order[i] * pitch_, n_, vectors.row(i));
    }
  }

 private:
  // A rotation of rows `row` and `row` + 1 of z_. They wait, and then go over z_ a strip at a time.
  struct Turn {
    double cosine, sine;
    Index row;
  };
  static constexpr Index kTurns = 1024;

  template <int Vecs>
  void turn_strip(Index first) const {
    const Index step = pitch_ / kDoubleLanes;
    for (const Turn *turn = turns_, *end = turns_ + waiting_; turn < end;) {
      Doubles* at = row(z_, turn->row + 1) + first;
      Doubles carried[Vecs];
      GK_UNROLL for (int k = 0; k < Vecs; ++k) carried[k] = at[k];
      do {
        Doubles* const above = at - step;
        const double cosine = turn->cosine, sine = turn->sine;
        GK_UNROLL for (int k = 0; k < Vecs; ++k) {
          const Doubles x = above[k];
          at[k] = sine * x + cosine * carried[k];
          carried[k] = cosine * x - sine * carried[k];
        }
        at = above;
      } while (++turn < end && turn->row == turn[-1].row - 1);
      GK_UNROLL for (int k = 0; k < Vecs; ++k) at[k] = carried[k];
    }
  }

  void apply_turns() {
    Index first = 0;
    for (; first + 8 <= vecs_; first += 8) turn_strip<8>(first);
    for (; first + 4 <= vecs_; first += 4) turn_strip<4>(first);
    for (; first < vecs_; ++first) turn_strip<1>(first);
    waiting_ = 0;
  }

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
      Index k = first;
      for (; k + 8 <= vecs_; k += 8) multiply_strip<8>(j, k);
      for (; k + 4 <= vecs_; k += 4) multiply_strip<4>(j, k);
      for (; k + 2 <= vecs_; k += 2) multiply_strip<2>(j, k);
      if (k < vecs_) multiply_strip<1>(j, k);
      const double half = inner(w_ + j + 1, u + j + 1, n_ - j - 1) / 2;
      for (Index k = first; k < vecs_; ++k) w[k] -= half * row(a_, j)[k];
      Index i = j + 1;
      for (; i + 4 <= n_; i += 4) update_rows<4>(j, i);
      for (; i < n_; ++i) update_rows<1>(j, i);
    }
    Index i = 0;
    for (; i + 4 <= n_; i += 4) reflect_rows<4>(i);
    for (; i < n_; ++i) reflect_rows<1>(i);
  }

  // Some vectors of w = A u, for reflector j.
  template <int Vecs>
  void multiply_strip(Index j, Index first) const {
    const double* u = a_ + j * pitch_;
    Doubles sums[Vecs] = {};
    for (Index i = j + 1; i < n_; ++i) {
      GK_UNROLL for (int k = 0; k < Vecs; ++k) sums[k] += u[i] * row(a_, i)[first + k];
    }
    GK_UNROLL for (int k = 0; k < Vecs; ++k) row(w_, 0)[first + k] = sums[k];
  }

  // Some rows of A -= u wᵀ + w uᵀ, for reflector j.
  template <int Rows>
  void update_rows(Index j, Index top) const {
    const Index vecs = vecs_, step = pitch_ / kDoubleLanes;
    const Doubles *u = row(a_, j), *w = row(w_, 0);
    Doubles* const to = row(a_, top);
    double us[Rows], ws[Rows];
    GK_UNROLL for (int i = 0; i < Rows; ++i) us[i] = a_[j * pitch_ + top + i], ws[i] = w_[top + i];
    for (Index k = (j + 1) / kDoubleLanes; k < vecs; ++k) {
      const Doubles uk = u[k], wk = w[k];
      GK_UNROLL for (int i = 0; i < Rows; ++i) {
        to[i * step + k] = to[i * step + k] - us[i] * wk - ws[i] * uk;
      }
    }
  }

  // Takes some rows of the identity through all the reflections, the last first.
  template <int Rows>
  void reflect_rows(Index top) const {
    const Index vecs = vecs_, step = pitch_ / kDoubleLanes;
    Doubles* const z = row(z_, top);
    for (int i = 0; i < Rows; ++i) z_[(top + i) * (pitch_ + 1)] = 1;
    for (Index j = top + Rows - 2; j >= 0; --j) {
      const Index first = (j + 1) / kDoubleLanes;
      const Doubles* u = row(a_, j);
      Doubles sums[Rows] = {};
      for (Index k = first; k < vecs; ++k) {
        GK_UNROLL for (int i = 0; i < Rows; ++i) sums[i] += z[i * step + k] * u[k];
      }
      double along[Rows] = {};
      GK_UNROLL for (int i = 0; i < Rows; ++i) {
        GK_UNROLL for (int lane = 0; lane < kDoubleLanes; ++lane) along[i] += sums[i][lane];
      }
      for (Index k = first; k < vecs; ++k) {
        const Doubles uk = u[k];
        GK_UNROLL for (int i = 0; i < Rows; ++i) z[i * step + k] -= along[i] * uk;
      }
    }
  }

  // The matrix was scaled to a largest diagonal entry of 1, so an absolute threshold serves.
  void diagonalise() {
    for (Index low = 0, steps = 0; low < n_ && steps < 60 * n_; ++steps) {
      Index high = low;
      while (high + 1 < n_ && std::abs(e_[high]) > 1e-16) ++high;
      high == low ? void(++low) : chase(low, high);
    }
    apply_turns();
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
      turns_[waiting_++] = {cosine, sine, i};
      if (waiting_ == kTurns) apply_turns();
    }
    d_[i + 1] -= moved;
    if (i < low) e_[low] = g;
    e_[high] = 0;
  }

  Index n_, pitch_, vecs_;
  double *a_, *z_, *w_, *d_, *e_;
  Turn* turns_;
  Index waiting_ = 0;
};

// `stacked` is (count * n, n): contiguous positive semidefinite matrices. So is `vectors`.
inline void eigh(Matrix stacked, double* values, double* vectors, int threads) {
  const Index n = stacked.cols;
  const Scratch<double> scratch(Eigensolver::room(n), threads);
  const Scratch<Index> order(n, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index first = 0; first < stacked.rows; first += n) {
    const auto matrix = block_of<const double>(slice(stacked, first, n, 0, n));
    const Block<double> rows{vectors + first * n, n, n, n};
    Eigensolver(scratch.mine(), n).solve(matrix, values + first, rows, order.mine());
  }
}
