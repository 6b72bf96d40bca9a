"""The kernels of outer products and Gram blocks. None uses atomics.

Each sum has one owner and a fixed order. OPERAND is the type that the matrix units multiply, and
sums are float32. Addresses are int64.
"""

import triton
import triton.language as tl

# The most columns that one float32 sum takes before it is added to its slot.
_SUMMED = tl.constexpr(4096)


@triton.jit
def load_tile(
    base: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    row_end: tl.tensor,
    cols: tl.tensor,
    col_stride: tl.tensor,
    col_end: tl.tensor,
) -> tl.tensor:
    """A tile of a strided matrix, with zeros past its ends."""
    offsets = rows[:, None].to(tl.int64) * row_stride + cols[None, :].to(tl.int64) * col_stride
    return tl.load(base + offsets, (rows[:, None] < row_end) & (cols[None, :] < col_end), 0.0)


@triton.jit
def _add_to(
    out: tl.tensor, tile: tl.tensor, rows: tl.tensor, n: tl.tensor, cols: tl.tensor, m: tl.tensor
) -> None:
    """Add a tile to a contiguous (n, m) matrix."""
    places = out + rows[:, None].to(tl.int64) * m + cols[None, :]
    inside = (rows[:, None] < n) & (cols[None, :] < m)
    tl.store(places, tl.load(places, inside) + tile, inside)


@triton.jit(do_not_specialize=["cu_seqlens", "total"])
def sweep_kernel(
    cu_seqlens: tl.tensor,
    thin: tl.tensor, thin_row: tl.tensor, thin_col: tl.tensor, m: tl.tensor,
    wide: tl.tensor, wide_row: tl.tensor, wide_col: tl.tensor, n: tl.tensor,
    root: tl.tensor, root_row: tl.tensor,
    out: tl.tensor, out_doc: tl.tensor, out_row: tl.tensor,
    weight: tl.tensor, weight_row: tl.tensor, shares: tl.tensor, total: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one document's root * (thin.T @ wide).

    With a `weight` (m, n), the same read of `wide` also gives these columns' share of
    wide @ weight.T, stored in `shares` (column tiles, `total` tokens, m).
    """
    program, col_tiles, row_tiles = tl.program_id(0), tl.cdiv(n, COLS), tl.cdiv(m, ROWS)
    col_tile, doc = program % col_tiles, program // (col_tiles * row_tiles)
    cols = col_tile * COLS + tl.arange(0, COLS)
    rows = program // col_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    start = tl.load(cu_seqlens + doc)
    length = (tl.load(cu_seqlens + doc + 1) - start).to(tl.int32)
    thin += start * thin_row
    wide += start * wide_row
    if weight is not None:
        weights = tl.trans(load_tile(weight, rows, weight_row, m, cols, 1, n).to(OPERAND))
        shares += (col_tile.to(tl.int64) * total + start) * m

    # The tile is held transposed: Hopper's matrix instructions need 64 rows, which a rank lacks.
    tile = tl.zeros((COLS, ROWS), tl.float32)
    for first in range(0, length, DEPTH):
        tokens = first + tl.arange(0, DEPTH)
        u = load_tile(thin, tokens, thin_row, length, rows, thin_col, m).to(OPERAND)
        v = load_tile(wide, tokens, wide_row, length, cols, wide_col, n).to(OPERAND)
        tile = tl.dot(tl.trans(v), u, tile, input_precision=PRECISION)
        if weight is not None:
            share = tl.dot(v, weights, input_precision=PRECISION)
            inside = (tokens[:, None] < length) & (rows[None, :] < m)
            tl.store(shares + tokens[:, None] * m + rows[None, :], share, inside)

    tile = tl.trans(tile)
    if root is not None:
        tile *= load_tile(root, rows, root_row, m, cols, 1, n)
    out += doc.to(tl.int64) * out_doc + rows[:, None].to(tl.int64) * out_row + cols[None, :]
    tl.store(out, tile, (rows[:, None] < m) & (cols[None, :] < n))


@triton.jit(do_not_specialize=["cu_seqlens", "count"])
def fused_kernel(
    cu_seqlens: tl.tensor,
    thin: tl.tensor, thin_row: tl.tensor, thin_col: tl.tensor, m: tl.tensor,
    wide: tl.tensor, wide_row: tl.tensor, wide_col: tl.tensor, n: tl.tensor,
    root: tl.tensor, root_row: tl.tensor,
    slots: tl.tensor, count: tl.tensor, pitch: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """From tokens to the Gram of up to ROWS documents, with the gradients in registers alone.

    A program forms a COLS by COLS tile of every document's gradient at once, preconditions the
    tiles, and multiplies them with each other. It adds the total over its tiles to its own slot.
    """
    docs = tl.arange(0, ROWS)
    starts = tl.load(cu_seqlens + docs, docs < count, 0)
    lengths = (tl.load(cu_seqlens + docs + 1, docs < count, 0) - starts).to(tl.int32)
    longest, col_tiles = tl.max(lengths), tl.cdiv(n, COLS)
    gram = tl.zeros((ROWS, ROWS), tl.float32)
    for tile in range(tl.program_id(0), col_tiles * tl.cdiv(m, COLS), tl.num_programs(0)):
        rows = tile // col_tiles * COLS + tl.arange(0, COLS)
        cols = tile % col_tiles * COLS + tl.arange(0, COLS)
        tiles = tl.zeros((ROWS, COLS, COLS), tl.float32)
        for first in range(0, longest, DEPTH):
            steps = first + tl.arange(0, DEPTH)[None, :]
            tokens, live = (
                (starts[:, None] + steps)[:, :, None],
                (steps < lengths[:, None])[:, :, None],
            )
            i, j = rows[None, None, :], cols[None, None, :]
            u = tl.load(thin + tokens * thin_row + i.to(tl.int64) * thin_col, live & (i < m), 0.0)
            v = tl.load(wide + tokens * wide_row + j.to(tl.int64) * wide_col, live & (j < n), 0.0)
            u = tl.permute(u.to(OPERAND), (0, 2, 1))
            tiles = tl.dot(u, v.to(OPERAND), tiles, input_precision=PRECISION)
        if root is not None:
            tiles *= load_tile(root, rows, root_row, m, cols, 1, n)[None, :, :]
        features = tl.reshape(tiles.to(OPERAND), (ROWS, COLS * COLS))
        gram = tl.dot(features, tl.trans(features), gram, input_precision=PRECISION)
    _add_to(slots + tl.program_id(0) * count * pitch, gram, docs, count, docs, pitch)


@triton.jit(do_not_specialize=["n", "m"])
def dot_kernel(
    f: tl.tensor, f_row: tl.tensor, f_col: tl.tensor, n: tl.tensor,
    g: tl.tensor, g_row: tl.tensor, g_col: tl.tensor, m: tl.tensor,
    diag: tl.tensor, width: tl.tensor, span: tl.tensor, slots: tl.tensor, pitch: tl.tensor,
    LOWER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of (f * diag) @ g.T over the s-th `span` of columns, added to slots[s] (n, pitch).

    With LOWER, tiles above the diagonal are left out.
    """
    col_tiles, split = tl.cdiv(m, COLS), tl.program_id(1)
    row_tile, col_tile = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles
    if LOWER and col_tile > row_tile:
        return
    rows, cols = row_tile * ROWS + tl.arange(0, ROWS), col_tile * COLS + tl.arange(0, COLS)
    slots += split.to(tl.int64) * n * pitch
    f, g = f + split.to(tl.int64) * span * f_col, g + split.to(tl.int64) * span * g_col
    if diag is not None:
        diag += split.to(tl.int64) * span
    width = tl.minimum(span, width - split * span)
    for start in range(0, width, _SUMMED):
        tile = tl.zeros((ROWS, COLS), tl.float32)
        for first in range(start, tl.minimum(start + _SUMMED, width), DEPTH):
            shared = tl.multiple_of(first, DEPTH) + tl.arange(0, DEPTH)
            left = load_tile(f, rows, f_row, n, shared, f_col, width).to(OPERAND)
            right = load_tile(g, cols, g_row, m, shared, g_col, width)
            # Hopper would hold a scaled left operand in registers, which Triton then overwrites
            # while the matrix units still read them.
            if diag is not None:
                right = right.to(tl.float32) * tl.load(diag + shared, shared < width, 0.0)[None, :]
            tile = tl.dot(left, tl.trans(right.to(OPERAND)), tile, input_precision=PRECISION)
        if COLS > 64:  # In halves, since the whole tile's float64 sums would spill.
            low, high = tl.split(tl.permute(tl.reshape(tile, (ROWS, 2, COLS // 2)), (0, 2, 1)))
            half = col_tile * COLS + tl.arange(0, COLS // 2)
            _add_to(slots, low, rows, n, half, pitch)
            _add_to(slots, high, rows, n, half + COLS // 2, pitch)
        else:
            _add_to(slots, tile, rows, n, cols, pitch)


@triton.jit(do_not_specialize=["count", "n"])
def reduce_kernel(
    slots: tl.tensor, count: tl.tensor, pitch: tl.tensor,
    out: tl.tensor, n: tl.tensor, m: tl.tensor, LOWER: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of the sum of `count` slots (n, pitch). LOWER mirrors the lower triangle."""
    col_tiles = tl.cdiv(m, COLS)
    rows = tl.program_id(0) // col_tiles * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(0) % col_tiles * COLS + tl.arange(0, COLS)
    i, j = rows[:, None].to(tl.int64), cols[None, :].to(tl.int64)
    inside, places = (i < n) & (j < m), i * m + j
    sources = tl.maximum(i, j) * pitch + tl.minimum(i, j) if LOWER else i * pitch + j
    total = tl.zeros((ROWS, COLS), slots.dtype.element_ty)
    for first in range(0, count, DEPTH):
        slot = (first + tl.arange(0, DEPTH))[:, None, None]
        offsets = slot.to(tl.int64) * n * pitch + sources[None, :, :]
        total += tl.sum(tl.load(slots + offsets, (slot < count) & inside[None, :, :], 0.0), 0)
    if ADD:
        total += tl.load(out + places, inside)
    tl.store(out + places, total, inside)
