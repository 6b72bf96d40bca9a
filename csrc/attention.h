// Causal attention within each packed document, and its gradients, on the outer-product tile.
// A task is one document and one key head, with all the query heads that share it.

constexpr Index kQueries = 32;

using Ints = std::int32_t __attribute__((vector_size(sizeof(Vec))));

// exp(x) for x <= 0, within two units in the last place. Below -80 it is zero.
inline Vec exp_negative(Vec x) {
  const Vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;  // rounds to integers
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = broadcast(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  const Vec power = bits_as<Vec>((bits_as<Ints>(shifted) + 127) << 23);
  return x < broadcast(-80) ? Vec{} : series * power;
}

inline float sum_of(Vec v) { return sum_each(v, v, v, v)[0]; }

// Softmax of scale * row[0, live), with zeros up to `width`, a multiple of the lanes.
inline void softmax(float* row, Index live, Index width, float scale) {
  std::fill(row + live, row + width, -std::numeric_limits<float>::infinity());
  Vec tops = load(row), sums{};
  for (Index j = kLanes; j < live; j += kLanes) tops = load(row + j) > tops ? load(row + j) : tops;
  float top = tops[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (Index j = 0; j < width; j += kLanes) {
    store(row + j, exp_negative((load(row + j) - top) * scale));
    sums += load(row + j);
  }
  const float inverse = 1 / sum_of(sums);
  for (Index j = 0; j < width; j += kLanes) store(row + j, load(row + j) * inverse);
}

// From the gradient at a softmax's output `p` to that at its unscaled input, in place.
inline void softmax_gradient(float* grad, const float* p, Index width, float scale) {
  Vec sums{};
  for (Index j = 0; j < width; j += kLanes) sums += load(p + j) * load(grad + j);
  const float mean = sum_of(sums);
  for (Index j = 0; j < width; j += kLanes) {
    store(grad + j, load(p + j) * (load(grad + j) - mean) * scale);
  }
}

// Rows [token, token + count) of one head of a (tokens, heads * size) matrix.
template <class T>
Block<T> head_of(const Matrix& m, Index token, Index count, Index head, Index size) {
  return block_of<T>(slice(m, token, count, head * size, size));
}

inline Index whole_vectors(Index n) { return ceil_div(n, kLanes) * kLanes; }

inline Floats transposed(Floats from, float* buffer) {
  const Block<float> to{buffer, from.cols, whole_vectors(from.rows), padded(from.rows)};
  turn(from, to.data, to.stride);
  for (Index i = 0; i < to.rows; ++i) std::fill(to.row(i) + from.rows, to.row(i) + to.cols, 0.f);
  return {to.data, to.rows, to.cols, to.stride};
}

// out = a @ b, with as much of b as out and a call for.
inline void multiply(Floats a, Floats b, Block<float> out) {
  Ahead none;
  outer_block<false, true>({a, {b.data, a.cols, out.cols, b.stride}, {}, out, false}, none);
}

// out += a.T @ b
inline void add_transposed(Floats a, Floats b, Block<float> out) {
  Ahead none;
  outer_block<false>({a, b, {}, out, true}, none);
}

inline void attend_one(const Attention& a, Ranges docs, Index doc, Index head, float* room) {
  const Index token = docs.bounds[doc], length = docs.bounds[doc + 1] - token;
  const Index size = a.size, group = a.q.cols / a.k.cols, stride = padded(length);
  const bool backward = a.grad.data;
  const Floats k = head_of<const float>(a.k, token, length, head, size);
  const Floats v = head_of<const float>(a.v, token, length, head, size);
  const Floats kt = transposed(k, room + 2 * kQueries * stride);
  const Floats vt = backward ? transposed(v, room + (2 * kQueries + size) * stride) : Floats{};
  for (Index own = head * group; own < (head + 1) * group; ++own) {
    for (Index first = a.known ? a.known[doc] : 0; first < length; first += kQueries) {
      const Index rows = std::min(kQueries, length - first), keys = first + rows;
      const Floats q = head_of<const float>(a.q, token + first, rows, own, size);
      const Block<float> out = head_of<float>(a.out, token + first, rows, own, size);
      const Block<float> p{room, rows, whole_vectors(keys), stride};
      multiply(q, kt, p);
      for (Index i = 0; i < rows; ++i) softmax(p.row(i), first + i + 1, p.cols, a.scale);
      const Floats weights{p.data, rows, keys, stride};
      if (!backward) {
        multiply(weights, v, out);
        continue;
      }
      const Floats grad = head_of<const float>(a.grad, token + first, rows, own, size);
      const Block<float> dp{room + kQueries * stride, rows, p.cols, stride};
      multiply(grad, vt, dp);
      for (Index i = 0; i < rows; ++i) softmax_gradient(dp.row(i), p.row(i), p.cols, a.scale);
      const Floats scores{dp.data, rows, keys, stride};
      multiply(scores, k, out);
      add_transposed(scores, q, head_of<float>(a.dk, token, keys, head, size));
      add_transposed(weights, grad, head_of<float>(a.dv, token, keys, head, size));
    }
  }
}

inline void attend(const Attention& a, Ranges docs, int threads) {
  const Index heads = a.k.cols / a.size;
  const Scratch<float> scratch(2 * (kQueries + a.size) * padded(docs.longest()), threads);
  const std::vector<Index> order = docs.longest_first();
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < docs.count * heads; ++task) {
    attend_one(a, docs, order[task / heads], task % heads, scratch.mine());
  }
}
