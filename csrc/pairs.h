// Blocks whose float-sized entries hold two bfloat16 terms of one sum. `add_pairs` multiplies
// twice as many of those a cycle as floats, and the tiles treat them as they do floats.

constexpr Index kStrip = 512;

inline std::uint32_t narrow(BFloat16 value) { return std::uint32_t(value); }

inline std::uint32_t narrow(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline Vec load_within(Floats row, Index at) {
  const Index rest = std::max<Index>(row.cols - at, 0);
  return rest >= kLanes ? load(row.data + at) : load_first(row.data + at, rest);
}

// `m` is bfloat16 or float32. Pairs neighbours in a row, each times `scale` if there is one.
inline Floats pair_columns(const Matrix& m, float* buffer, const float* scale = nullptr) {
  const bool plain = m.col_stride == 1 && !scale;
  if (plain && m.type == Type::bf16 && m.cols % 2 == 0 && m.row_stride % 2 == 0) {
    return {static_cast<const float*>(m.data), m.rows, m.cols / 2, m.row_stride / 2};
  }
  const Block<float> to{buffer, m.rows, ceil_div(m.cols, 2), padded(ceil_div(m.cols, 2))};
  for (Index i = 0; i < m.rows; ++i) {
    float* row = to.row(i);
    if (plain && m.type == Type::bf16) {
      row[to.cols - 1] = 0;
      std::memcpy(row, slice(m, i, 1, 0, m.cols).data, 2 * m.cols);
      continue;
    }
    for (Index col = 0; col < m.cols; col += kStrip) {
      alignas(64) float room[kStrip];
      const Floats from = stage(slice(m, i, 1, col, kStrip), room, scale ? scale + col : nullptr);
      for (Index j = 0; j < from.cols; j += 2 * kLanes) {
        store(row + (col + j) / 2, to_pairs(load_within(from, j), load_within(from, j + kLanes)));
      }
    }
  }
  return {to.data, to.rows, to.cols, to.stride};
}

template <class T>
float pair(T first, T second, std::uint32_t keep) {
  return bits_as<float>((narrow(first) | narrow(second) << 16) & keep);
}

template <class T>
void interleave(Matrix m, Block<float> to) {
  for (Index i = 0; i < m.rows; i += 2) {
    const T* __restrict even = static_cast<const T*>(m.data) + i * m.row_stride;
    const T* __restrict odd = even + (i + 1 < m.rows ? m.row_stride : 0);
    const std::uint32_t keep = i + 1 < m.rows ? ~0u : 0xffff;
    float* __restrict row = to.row(i / 2);
    if (m.col_stride == 1) {
      for (Index j = 0; j < m.cols; ++j) row[j] = pair(even[j], odd[j], keep);
    } else {
      for (Index j = 0; j < m.cols; ++j) {
        row[j] = pair(even[j * m.col_stride], odd[j * m.col_stride], keep);
      }
    }
  }
}

// `m` is bfloat16 or float32. Pairs each even row with the next.
inline Floats pair_rows(const Matrix& m, float* buffer) {
  const Block<float> to{buffer, ceil_div(m.rows, 2), m.cols, padded(m.cols)};
  (m.type == Type::bf16 ? interleave<BFloat16> : interleave<float>)(m, to);
  return {buffer, to.rows, to.cols, to.stride};
}
