// A transformer's elementwise layers and their gradients, each in one pass over float32 rows.
// gramkernels/layers has the formulas.

// Below this many entries, waking the other threads costs more than they save.
constexpr Index kParallelEntries = 1 << 14;

inline Vec load_some(const float* p, Index left) {
  return left < kLanes ? load_first(p, left) : load(p);
}

inline void store_some(float* p, Vec v, Index left) {
  left < kLanes ? store_first(p, v, left) : store(p, v);
}

template <void (*Row)(const Rowwise&, Index)>
void each_row(const Rowwise& r, int threads) {
#pragma omp parallel for num_threads(threads) if (r.x.rows * r.x.cols > kParallelEntries)
  for (Index i = 0; i < r.x.rows; ++i) Row(r, i);
}

inline float* row_of(const Matrix& m, Index i) { return block_of<float>(m).row(i); }

// y is the weight, `first` is eps and `second` the offset.
inline void norm_row(const Rowwise& r, Index i) {
  const float *x = row_of(r.x, i), *weight = row_of(r.y, 0);
  const float* grad = r.grad.data ? row_of(r.grad, i) : nullptr;
  float* out = row_of(r.out, i);
  const Index n = r.x.cols;
  Vec squares{}, products{};
  for (Index j = 0; j < n; j += kLanes) {
    const Vec v = load_some(x + j, n - j);
    squares += v * v;
    if (grad)
      products += v * load_some(grad + j, n - j) * (load_some(weight + j, n - j) + r.second);
  }
  const float inverse = 1 / std::sqrt(sum_of(squares) / n + r.first);
  const float pull = sum_of(products) * inverse * inverse / n;
  for (Index j = 0; j < n; j += kLanes) {
    const Vec v = load_some(x + j, n - j), gain = load_some(weight + j, n - j) + r.second;
    const Vec result =
        grad ? (load_some(grad + j, n - j) * gain - v * pull) * inverse : v * inverse * gain;
    store_some(out + j, result, n - j);
  }
}

// A row has all of a token's heads. y is cos, z is sin, and `variant` asks for the transpose.
inline void rotate_row(const Rowwise& r, Index i) {
  const float *cos = row_of(r.y, i), *sin = row_of(r.z, i);
  const Index half = r.y.cols / 2;
  for (Index head = 0; head < r.x.cols; head += 2 * half) {
    const float* x = row_of(r.x, i) + head;
    float* out = row_of(r.out, i) + head;
    for (Index j = 0; j < half; j += kLanes) {
      const Index left = half - j;
      const Vec u = load_some(x + j, left), v = load_some(x + half + j, left);
      const Vec low = load_some(sin + j, left), high = load_some(sin + half + j, left);
      store_some(out + j, u * load_some(cos + j, left) + v * (r.variant ? high : -low), left);
      store_some(out + half + j,
                 v * load_some(cos + half + j, left) + u * (r.variant ? -low : high), left);
    }
  }
}

// x has the gates and y the ups. Both activations are g · σ(t): t is g for SiLU, and with `variant`
// the cubic of tanh GELU. With `grad`, `out` and z get the gradients at the gates and the ups.
inline void gate_row(const Rowwise& r, Index i) {
  const float *gates = row_of(r.x, i), *ups = row_of(r.y, i);
  const float linear = r.variant ? 1.5957691216f : 1, cubic = r.variant ? 0.0713548163f : 0;
  const Index n = r.x.cols;
  for (Index j = 0; j < n; j += kLanes) {
    const Vec g = load_some(gates + j, n - j), up = load_some(ups + j, n - j);
    const Vec bend = r.variant ? cubic * g * g : Vec{}, t = g * (linear + bend);
    const Vec small = exp_negative(t > 0 ? -t : t), large = 1 / (1 + small);
    const Vec sigmoid = t > 0 ? large : small * large;
    if (!r.grad.data) {
      store_some(row_of(r.out, i) + j, g * sigmoid * up, n - j);
      continue;
    }
    const Vec grad = load_some(row_of(r.grad, i) + j, n - j);
    const Vec slope = sigmoid + g * (small * large * large) * (linear + 3 * bend);
    store_some(row_of(r.out, i) + j, grad * up * slope, n - j);
    store_some(row_of(r.z, i) + j, grad * g * sigmoid, n - j);
  }
}

// One slice of a running softmax. Row i of x becomes exp(first · x - top), where top = y[i][0] is
// first raised to the row's largest scaled logit. `out` gets the row's sum.
inline void exponentiate_row(const Rowwise& r, Index i) {
  float *x = row_of(r.x, i), &top = *row_of(r.y, i);
  const Index n = r.x.cols, whole = n / kLanes * kLanes;
  Vec tops = broadcast(-std::numeric_limits<float>::infinity()), sums{};
  for (Index j = 0; j < whole; j += kLanes) tops = load(x + j) > tops ? load(x + j) : tops;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, r.first * tops[lane]);
  for (Index j = whole; j < n; ++j) top = std::max(top, r.first * x[j]);
  const float peak = top;
  for (Index j = 0; j < n; j += kLanes) {
    store_some(x + j, exp_negative(load_some(x + j, n - j) * r.first - peak), n - j);
    sums += load_some(x + j, n - j);
  }
  *row_of(r.out, i) = sum_of(sums);
}

inline void rowwise(const Rowwise& r, int threads) {
  constexpr void (*kinds[])(const Rowwise&, int) = {each_row<norm_row>, each_row<rotate_row>,
                                                    each_row<gate_row>, each_row<exponentiate_row>};
  kinds[r.kind](r, threads);
}
