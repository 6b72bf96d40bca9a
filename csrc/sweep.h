// Per-document outer products and projections, a cache-sized piece of the wide matrix at a time.

// A piece is used twice while the next one is prefetched: both fit a 512 KiB L2.
constexpr Index kTokens = 48, kColumns = 768, kThin = 128;

struct Piece {
  const Sweep* sweep = nullptr;
  Index doc = 0, token = 0, col = 0;
  Matrix wide;
  bool first = false, last = false;  // among the document's tokens
};

// Runs each piece when it is handed the next, which it can then prefetch.
template <bool Pairs>
class Worker {
 public:
  static constexpr Index kWidth = Pairs ? 2 * kColumns : kColumns;
  static constexpr Index kWideRoom = kTokens * padded(kColumns);
  static constexpr Index kRoom = kWideRoom + kThin * padded(kColumns);

  explicit Worker(float* buffer) : buffer_(buffer) {}

  // Tokens [begin, end) and columns [from, to). Pieces are of even height, and an empty
  // document has one, which writes its zeros.
  void add(const Sweep& s, Index doc, Index begin, Index end, Index from, Index to) {
    const Index length = end - begin, parts = std::max<Index>(ceil_div(length, kTokens), 1);
    const Index height = ceil_div(ceil_div(length, parts), kDotRows) * kDotRows;
    for (Index col = from; col < to; col += kWidth) {
      Index token = begin;
      do {
        const Index rows = std::min(height, end - token);
        const Matrix wide = slice(s.wide, token, rows, col, std::min(kWidth, to - col));
        push({&s, doc, token, col, wide, token == begin, token + rows == end});
        token += rows;
      } while (token < end);
    }
  }

  void flush() { push({}); }

 private:
  void push(const Piece& next) {
    if (const Sweep* s = pending_.sweep) {
      const Index rank = (s->weight.data ? s->weight.rows : 0) + (s->out.data ? s->out.rows : 0);
      Ahead ahead(next.wide, pending_.wide.rows * pending_.wide.cols * rank / (Pairs ? 2 : 1));
      run(pending_, ahead);
    }
    pending_ = next;
  }

  void run(const Piece& p, Ahead& ahead) const {
    const Sweep& s = *p.sweep;
    const Index tokens = p.wide.rows, cols = p.wide.cols;
    float* const small = buffer_ + kWideRoom;
    Floats wide{};
    if (s.weight.data || !Pairs) wide = stage_dot<Pairs>(p.wide, buffer_);
    for (Index row = 0; s.weight.data && row < s.weight.rows; row += kThin) {
      const Floats weight = stage_dot<Pairs>(slice(s.weight, row, kThin, p.col, cols), small);
      const Matrix projected = slice(s.projected, p.token, tokens, row, kThin);
      dot_block<Pairs>(wide, weight, block_of<float>(projected), false, ahead);
    }
    if (Pairs && s.out.data) wide = pair_rows(p.wide, buffer_);
    for (Index row = 0; s.out.data && row < s.out.rows; row += kThin) {
      const Matrix part = slice(s.thin, p.token, tokens, row, kThin);
      const Floats thin = Pairs ? pair_rows(part, small) : stage(part, small);
      const Matrix root = p.last ? slice(s.root, row, kThin, p.col, cols) : Matrix{};
      Block<float> out = block_of<float>(slice(s.out, row, kThin, p.col, cols));
      out.data += p.doc * s.doc_stride;
      outer_block<Pairs>({thin, wide, block_of<const float>(root), out, !p.first}, ahead);
    }
  }

  float* buffer_;
  Piece pending_;
};

// A thread takes whole documents through all the sweeps, while they are in its cache.
template <class Worker>
void sweep_by_document(const std::vector<Sweep>& sweeps, Ranges docs,
                       const std::vector<Index>& order, Worker& worker) {
#pragma omp for schedule(dynamic) nowait
  for (Index i = 0; i < docs.count; ++i) {
    const Index doc = order[i];
    for (const Sweep& s : sweeps) {
      worker.add(s, doc, docs.bounds[doc], docs.bounds[doc + 1], 0, s.wide.cols);
    }
  }
  worker.flush();
}

// For few or uneven documents: projections are shared out by token, outer products by column.
// Threads take different documents, so that two seldom wait for the same fresh page.
template <class Worker>
void sweep_by_piece(const Sweep& s, Ranges docs, Worker& worker) {
  Sweep projection = s, product = s;
  projection.out = product.weight = {};
  const Index tokens = s.weight.data ? s.wide.rows : 0, cols = s.wide.cols;
#pragma omp for schedule(dynamic) nowait
  for (Index token = 0; token < tokens; token += kTokens) {
    worker.add(projection, 0, token, std::min(token + kTokens, tokens), 0, cols);
  }
  const Index width = kColumns / 2, strips = s.out.data ? ceil_div(cols, width) : 0;
#pragma omp for schedule(dynamic) nowait
  for (Index task = 0; task < docs.count * strips; ++task) {
    const Index doc = task % docs.count, col = task / docs.count * width;
    const Index to = std::min(col + width, cols);
    worker.add(product, doc, docs.bounds[doc], docs.bounds[doc + 1], col, to);
  }
  worker.flush();
  if (s.weight.data) {
#pragma omp barrier
  }
}

template <bool Pairs>
void sweep_with(const std::vector<Sweep>& sweeps, Ranges docs, int threads) {
  const bool even = threads == 1 || 4 * docs.longest() * threads <= docs.bounds[docs.count];
  const std::vector<Index> order = docs.longest_first();
  const Scratch<float> scratch(Worker<Pairs>::kRoom, threads);
#pragma omp parallel num_threads(threads)
  {
    Worker<Pairs> worker(scratch.mine());
    if (even) {
      sweep_by_document(sweeps, docs, order, worker);
    } else {
      for (const Sweep& s : sweeps) sweep_by_piece(s, docs, worker);
    }
  }
}

// A sweep may read as `thin` what an earlier one wrote as `projected`.
// With `rounded`, every `wide` is bfloat16, and the other operands may be rounded to that.
template <bool BFloat>
void sweep(const std::vector<Sweep>& sweeps, Ranges docs, bool rounded, int threads) {
  (rounded ? sweep_with<BFloat> : sweep_with<false>)(sweeps, docs, threads);
}
