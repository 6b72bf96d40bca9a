// The ridge path in float64: x = (A + lambda I)^-1 1 for many lambdas, from one reduction of A.
//
// Householder reflections take 1 to a multiple of e_0 and A to a tridiagonal T. After j of them,
// the leading j by j part of T gives the Krylov solution of every shifted system, and its
// residual, so the reduction stops as soon as all of them have converged.

using Doubles = double __attribute__((vector_size(sizeof(Vec))));
constexpr int kDoubleLanes = kLanes / 2;

inline double inner(const double* a, const double* b, Index n) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_scaled(double* __restrict to, double scale, const double* from, Index n) {
  for (Index i = 0; i < n; ++i) to[i] += scale * from[i];
}

// Turns v into u, with (I - u u^T) v = beta e_0, and returns beta.
inline double make_reflector(double* v, Index n) {
  const double norm = std::sqrt(inner(v, v, n)), beta = v[0] > 0 ? -norm : norm;
  const double scale = norm > 1e-100 ? 1 / std::sqrt(norm * (norm + std::abs(v[0]))) : 0;
  v[0] -= beta;
  for (Index i = 0; i < n; ++i) v[i] *= scale;
  return beta;
}

// x -= u (u . x), in each lane.
inline void reflect(const double* u, Doubles* x, Index n) {
  Doubles sums[4] = {};
  Index i = 0;
  for (; i + 4 <= n; i += 4) {
    GK_UNROLL for (int j = 0; j < 4; ++j) sums[j] += u[i + j] * x[i + j];
  }
  for (; i < n; ++i) sums[0] += u[i] * x[i];
  const Doubles sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (i = 0; i < n; ++i) x[i] -= u[i] * sum;
}

class RidgeSolver {
 public:
  static Index room(Index size, Index lambdas) {
    return size * (size + 5 + 2 * kDoubleLanes) + 3 * lambdas;
  }

  // Row j + 1 of `u_` is row j of A, so reflector j overwrites the row that it was made from.
  RidgeSolver(double* room, Index size, const double* lambda0, Index lambdas)
      : n_(size), lambdas_(lambdas), lambda0_(lambda0),
        vectors_(reinterpret_cast<Doubles*>(room)), u_(room + 2 * kDoubleLanes * n_), a_(u_ + n_),
        diagonal_(a_ + n_ * n_), beta_(diagonal_ + n_), w_(beta_ + n_), p_(w_ + n_),
        pivot_(p_ + n_), guard_(pivot_ + lambdas),
        residual_(guard_ + lambdas) {}

  // Reads the upper triangle, scaled to a mean diagonal of 1 so that lambda is lambda0.
  // False if the block is zero or not symmetric.
  bool load(Floats gram, const Index* members, Index first_row) {
    for (Index i = 0; i < n_; ++i) {
      const float* row = gram.row(members ? members[i] : first_row + i);
      for (Index j = 0; j < n_; ++j) a_[i * n_ + j] = row[members ? members[j] : j];
    }
    double trace = 0, skew = 0;
    for (Index i = 0; i < n_; ++i) trace += a_[i * n_ + i];
    if (!(trace > 0)) return false;
    scale_ = n_ / trace;
    for (Index band = 0; band < n_; band += 8) {
      for (Index i = 0; i < std::min(band + 8, n_); ++i) {
        for (Index j = std::max(i, band); j < std::min(band + 8, n_); ++j) {
          const double upper = a_[i * n_ + j], lower = a_[j * n_ + i];
          skew = std::max(skew, std::abs(upper - lower));
          a_[i * n_ + j] = (upper + lower) * scale_ / 2;
        }
      }
    }
    return skew * scale_ < 1e-4;
  }

  // False if some A + lambda I is not safely positive definite. `eps` is that of A's entries.
  bool reduce(double eps) {
    std::fill(u_, u_ + n_, 1.0);
    std::fill(w_, w_ + n_, 0.0);
    for (steps_ = 0; steps_ < n_; ++steps_) {
      const Index j = steps_;
      double* u = reflector(j);
      beta_[j] = make_reflector(u + j, n_ - j);
      if (j && converged(beta_[j])) break;

      // Apply the previous reflection to the rest of A, and multiply by u, in one pass.
      update_and_multiply(j, j ? reflector(j - 1) : u, u);
      add_scaled(p_ + j, -inner(p_ + j, u + j, n_ - j) / 2, u + j, n_ - j);
      std::swap(w_, p_);
      double* row = a_ + j * n_;
      for (Index k = j; k < n_; ++k) row[k] -= u[j] * w_[k] + w_[j] * u[k];
      diagonal_[j] = row[j];
      if (!extend_factors(j, eps)) return false;
    }
    return true;
  }

  // Writes x (lambdas, size), with one lambda in each lane of a vector.
  void solve(Block<double> out) const {
    Doubles* const x = vectors_;
    Doubles* const pivots = x + n_;
    for (Index first = 0; first < lambdas_; first += kDoubleLanes) {
      const int lanes = std::min<Index>(kDoubleLanes, lambdas_ - first);
      Doubles lambda{};
      for (int l = 0; l < kDoubleLanes; ++l) lambda[l] = lambda0_[first + std::min(l, lanes - 1)];
      for (Index j = 0; j < n_; ++j) x[j] = Doubles{};
      x[0] += beta_[0];
      pivots[0] = 1 / (diagonal_[0] + lambda);
      for (Index j = 1; j < steps_; ++j) {
        const Doubles ratio = beta_[j] * pivots[j - 1];
        pivots[j] = 1 / (diagonal_[j] + lambda - ratio * beta_[j]);
        x[j] = -ratio * x[j - 1];
      }
      x[steps_ - 1] *= pivots[steps_ - 1];
      for (Index j = steps_ - 2; j >= 0; --j) x[j] = (x[j] - beta_[j + 1] * x[j + 1]) * pivots[j];
      for (Index j = steps_ - 1; j >= 0; --j) reflect(reflector(j) + j, x + j, n_ - j);
      for (int l = 0; l < lanes; ++l) {
        for (Index j = 0; j < n_; ++j) out.row(first + l)[j] = x[j][l] * scale_;
      }
    }
  }

 private:
  double* reflector(Index j) const { return u_ + j * n_; }

  // A -= v w^T + w v^T and p = A u, on rows and columns from `first`.
  void update_and_multiply(Index first, const double* v, const double* u) {
    const double* __restrict w = w_;
    double* __restrict p = p_;
    std::fill(p + first, p + n_, 0.0);
    for (Index i = first; i < n_; ++i) {
      double* __restrict row = a_ + i * n_;
      const double vi = v[i], wi = w[i], ui = u[i];
      row[i] -= 2 * vi * wi;
      double sum = row[i] * ui;
#pragma omp simd reduction(+ : sum)
      for (Index k = i + 1; k < n_; ++k) {
        const double entry = row[k] - vi * w[k] - wi * v[k];
        row[k] = entry;
        sum += entry * u[k];
        p[k] += entry * ui;
      }
      p[i] += sum;
    }
  }

  // One more row of the LDL^T factors of T + lambda I, for the residuals, and of
  // T + (lambda / 2 - cutoff) I, whose pivots are positive while the system is safe.
  bool extend_factors(Index j, double eps) {
    bool safe = true;
    const double off = j ? beta_[j] * beta_[j] : 0;
    for (Index l = 0; l < lambdas_; ++l) {
      const double lambda = lambda0_[l];
      const double cutoff = n_ * (lambda > 0 ? n_ * std::numeric_limits<double>::epsilon() : eps);
      pivot_[l] = diagonal_[j] + lambda - (j ? off / pivot_[l] : 0);
      guard_[l] = diagonal_[j] + lambda / 2 - cutoff - (j ? off / guard_[l] : 0);
      residual_[l] = (j ? residual_[l] * std::abs(beta_[j]) : 1) / pivot_[l];
      safe &= guard_[l] > 0;
    }
    return safe;
  }

  bool converged(double beta) const {
    return *std::max_element(residual_, residual_ + lambdas_) * std::abs(beta) < 1e-14;
  }

  Index n_, lambdas_, steps_ = 0;
  const double* lambda0_;
  Doubles* vectors_;
  double *u_, *a_, *diagonal_, *beta_, *w_, *p_, *pivot_, *guard_, *residual_;
  double scale_ = 0;
};

// Subsets that need an eigendecomposition are marked in `unsafe`, and their x is left unset.
inline void ridge_solve(Ridge r, const double* lambda0, double eps, bool* unsafe, int threads) {
  const Index* bounds = r.subsets.bounds;
  const Block<double> x = block_of<double>(r.x);
  threads = std::clamp<Index>(r.subsets.count, 1, threads);
  const Scratch<double> scratch(RidgeSolver::room(r.subsets.longest(), x.rows), threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index k = 0; k < r.subsets.count; ++k) {
    RidgeSolver solver(scratch.mine(), bounds[k + 1] - bounds[k], lambda0, x.rows);
    const Index* members = r.members ? r.members + bounds[k] : nullptr;
    unsafe[k] = !solver.load(block_of<const float>(r.gram), members, bounds[k]) || !solver.reduce(eps);
    if (!unsafe[k]) solver.solve({x.data + bounds[k], x.rows, bounds[k + 1] - bounds[k], x.stride});
  }
}

// ---- scores = gram[:, subset] @ x, summed in float64 because the terms cancel at small lambda ----

using HalfVec = float __attribute__((vector_size(sizeof(Vec) / 2)));
constexpr int kScoreVecs = kRegisters / 8;
constexpr Index kScoreWidth = kScoreVecs * kDoubleLanes, kScoreBand = 128;

// `columns` holds a band of each used column of the Gram, and `slots` finds a member's.
template <int Rows>
inline void score_tile(const float* columns, const Index* slots, Block<double> x, Block<float> out) {
  Doubles sums[Rows][kScoreVecs] = {}, column[kScoreVecs];
  for (Index s = 0; s < x.cols; ++s) {
    const float* from = columns + slots[s] * padded(kScoreBand);
    GK_UNROLL for (int j = 0; j < kScoreVecs; ++j) {
      HalfVec half;
      std::memcpy(&half, from + j * kDoubleLanes, sizeof half);
      column[j] = __builtin_convertvector(half, Doubles);
    }
    GK_UNROLL for (int i = 0; i < Rows; ++i) {
      GK_UNROLL for (int j = 0; j < kScoreVecs; ++j) sums[i][j] += x.row(i)[s] * column[j];
    }
  }
  GK_UNROLL for (int i = 0; i < Rows; ++i) {
    HalfVec row[kScoreVecs];
    GK_UNROLL for (int j = 0; j < kScoreVecs; ++j) {
      row[j] = __builtin_convertvector(sums[i][j], HalfVec);
    }
    if (out.cols >= kScoreWidth) {
      std::memcpy(out.row(i), row, sizeof row);
    } else {
      std::memcpy(out.row(i), row, out.cols * sizeof(float));
    }
  }
}

// `out` is contiguous, (subsets, lambdas, documents).
inline void ridge_scores(Ridge r, float* out, int threads) {
  const Floats gram = block_of<const float>(r.gram);
  const Block<double> x = block_of<double>(r.x);
  const Index* bounds = r.subsets.bounds;
  std::vector<Index> used(r.members, r.members + x.cols), slots(x.cols);
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  for (Index s = 0; s < x.cols; ++s) {
    slots[s] = std::lower_bound(used.begin(), used.end(), r.members[s]) - used.begin();
  }
  const Index count = used.size(), stride = padded(kScoreBand);
  const Scratch<float> scratch(count * stride, threads);

#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index band = 0; band < gram.rows; band += kScoreBand) {
    float* columns = scratch.mine();
    for (Index i = 0; i < kScoreBand; i += 8) {
      const float* rows[8];
      for (int j = 0; j < 8; ++j) rows[j] = gram.row(std::min(band + i + j, gram.rows - 1));
      for (Index u = 0; u < count; ++u) {
        GK_UNROLL for (int j = 0; j < 8; ++j) columns[u * stride + i + j] = rows[j][used[u]];
      }
    }
    for (Index k = 0; k < r.subsets.count; ++k) {
      for (Index l = 0, rows = 0; l < x.rows; l += rows) {
        rows = x.rows - l >= 4 ? 4 : 1;
        const Block<double> weights{x.row(l) + bounds[k], rows, bounds[k + 1] - bounds[k], x.stride};
        for (Index i = 0; i < std::min(kScoreBand, gram.rows - band); i += kScoreWidth) {
          const Block<float> to{out + (k * x.rows + l) * gram.rows + band + i, rows,
                                gram.rows - band - i, gram.rows};
          (rows == 4 ? score_tile<4> : score_tile<1>)(columns + i, &slots[bounds[k]], weights, to);
        }
      }
    }
  }
}
