// Cache-sized float32 views of strided matrices of any type.

inline Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}
inline void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

template <class T>
struct Block {
  T* data;
  Index rows, cols, stride;

  T* row(Index i) const { return data + i * stride; }
};
using Floats = Block<const float>;

template <class T>
Block<T> block_of(const Matrix& m) {
  return {static_cast<T*>(m.data), m.rows, m.cols, m.row_stride};
}

inline Index size_of(Type type) { return type == Type::f64 ? 8 : type == Type::f32 ? 4 : 2; }

// Up to `rows` by `cols` entries of `m`, from (row, col).
inline Matrix slice(Matrix m, Index row, Index rows, Index col, Index cols) {
  const Index offset = row * m.row_stride + col * m.col_stride;
  if (m.data) m.data = static_cast<char*>(m.data) + offset * size_of(m.type);
  m.rows = std::min(rows, m.rows - row);
  m.cols = std::min(cols, m.cols - col);
  return m;
}

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

inline float widen(float value) { return value; }
inline float widen(BFloat16 value) { return bits_as<float>(std::uint32_t(value) << 16); }

// Free of branches, so that it vectorises, and of subnormal floats, which are slow or flushed.
inline float widen(Float16 value) {
  const std::uint32_t bits = std::uint32_t(value), exponent = bits & 0x7c00;
  const std::uint32_t special = -std::uint32_t{exponent == 0x7c00};
  const std::uint32_t subnormal = -std::uint32_t{exponent == 0};
  const std::uint32_t bias = (112u << 23) + (special & 112u << 23) + (subnormal & 1u << 23);
  const float size =
      bits_as<float>(((bits & 0x7fff) << 13) + bias) - bits_as<float>(subnormal & 113u << 23);
  return bits_as<float>(bits_as<std::uint32_t>(size) | (bits & 0x8000) << 16);
}

// Rows an odd number of cache lines apart spread over all the sets of a cache.
constexpr Index padded(Index cols) { return ((cols + 15) / 16 | 1) * 16; }

template <class T>
void copy_rows(Matrix m, const float* scale, Block<float> to) {
  for (Index i = 0; i < m.rows; ++i) {
    const T* __restrict from = static_cast<const T*>(m.data) + i * m.row_stride;
    float* __restrict row = to.row(i);
    if (m.col_stride == 1) {
      for (Index j = 0; j < m.cols; ++j) row[j] = widen(from[j]);
    } else {
      for (Index j = 0; j < m.cols; ++j) row[j] = widen(from[j * m.col_stride]);
    }
    if (scale) {
      for (Index j = 0; j < m.cols; ++j) row[j] *= scale[j];
    }
  }
}

// A float32 copy of `m` in `buffer`, with column j times scale[j] if there is a `scale`.
inline Floats copy(const Matrix& m, float* buffer, const float* scale = nullptr) {
  const Block<float> to{buffer, m.rows, m.cols, padded(m.cols)};
  if (m.type == Type::f32) copy_rows<float>(m, scale, to);
  if (m.type == Type::bf16) copy_rows<BFloat16>(m, scale, to);
  if (m.type == Type::f16) copy_rows<Float16>(m, scale, to);
  return {to.data, to.rows, to.cols, to.stride};
}

// `m` itself if the tiles can read it in place, else a copy.
inline Floats stage(const Matrix& m, float* buffer, const float* scale = nullptr) {
  const bool in_place = m.type == Type::f32 && m.col_stride == 1 && !scale;
  return in_place ? block_of<const float>(m) : copy(m, buffer, scale);
}

typedef float Quad __attribute__((vector_size(16)));

inline Quad load_quad(const float* p) {
  Quad v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

// to[j][i] = from[i][j] for a 4 by 4 block.
template <class T>
inline void turn_quad(const float* from, Index stride, T* to, Index to_stride) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  const Quad a = load_quad(from), b = load_quad(from + stride);
  const Quad c = load_quad(from + 2 * stride), d = load_quad(from + 3 * stride);
  const Quad ab0{a[0], b[0], a[1], b[1]}, ab2{a[2], b[2], a[3], b[3]};
  const Quad cd0{c[0], d[0], c[1], d[1]}, cd2{c[2], d[2], c[3], d[3]};
  const Quad rows[] = {{ab0[0], ab0[1], cd0[0], cd0[1]},
                       {ab0[2], ab0[3], cd0[2], cd0[3]},
                       {ab2[0], ab2[1], cd2[0], cd2[1]},
                       {ab2[2], ab2[3], cd2[2], cd2[3]}};
  _Pragma("GCC unroll 4") for (int j = 0; j < 4; ++j) {
    const Four row = __builtin_convertvector(rows[j], Four);
    std::memcpy(to + j * to_stride, &row, sizeof row);
  }
}

// Writes the transpose of `from` at `to`, with rows `stride` apart.
template <class T>
inline void turn(Floats from, T* to, Index stride) {
  for (Index i = 0; i < from.rows; i += 4) {
    const Index rows = std::min<Index>(from.rows - i, 4);
    Index j = 0;
    for (; rows == 4 && j + 4 <= from.cols; j += 4) {
      turn_quad(from.row(i) + j, from.stride, to + j * stride + i, stride);
    }
    for (; j < from.cols; ++j) {
      for (Index k = i; k < i + rows; ++k) to[j * stride + k] = from.row(k)[j];
    }
  }
}

// Prefetches the block that comes next, evenly over `work` multiplications. In a burst the
// prefetches would wait for memory, and the arithmetic with them.
class Ahead {
 public:
  Ahead() = default;
  Ahead(const Matrix& m, Index work)
      : row_(static_cast<const char*>(m.data)),
        length_(m.cols * size_of(m.type)),
        stride_(m.row_stride * size_of(m.type)),
        rows_(m.data && m.col_stride == 1 ? m.rows : 0),
        work_per_line_(work / std::max<Index>(rows_ * ceil_div(length_, 64), 1)) {}

  // The tiles report their work every few steps.
  void after(Index work) {
    for (owed_ += work; owed_ > 0 && rows_ > 0; owed_ -= work_per_line_) {
      __builtin_prefetch(row_ + at_, 0, 2);
      at_ += 64;
      if (at_ >= length_) at_ = 0, row_ += stride_, --rows_;
    }
  }

 private:
  const char* row_ = nullptr;
  Index length_ = 0, stride_ = 0, rows_ = 0, work_per_line_ = 0, at_ = 0, owed_ = 0;
};
