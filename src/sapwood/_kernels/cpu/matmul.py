"""A CPU matmul that adds a LoRA adapter's term in the same pass, for the processors where it beats PyTorch's.

The right side is packed a block at a time, into each thread's cache. That copy also casts, so a weight that trains in
fp32 is never cast as a whole. A panel is `LANES` columns of a packed block, and depth is the dimension that is summed
over. A word is 32 bits: one fp32 value, or two bf16 values that are neighbours in depth.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.cpu.jit import Kernel, inlined, share_of, subroutine, workers_for
from sapwood._kernels.cpu.tiles import SQUARE, copy_row, multiply_block, round_up, transpose_words
from sapwood._kernels.cpu.vectors import (
    LANES,
    Buffer,
    Pointer,
    at,
    load,
    per_word,
    prefetch,
    scratch,
    store,
    store_pair,
)

HEIGHT = 6  # rows of a tile, whose sums take three quarters of the registers
COLUMNS = 3 * LANES  # of a packed block
DEPTH = 512  # words of a packed block, at most; it then takes under half of a 1 MiB cache
_NARROW_COLUMNS = LANES // 2  # columns that are worth a tile of their own width, as an adapter's are
_PREFETCH_STRIDE_BYTES = 2**14  # if the left side's rows are farther apart, the processor doesn't foresee them
_PREFETCH_ROWS = 16  # how far ahead the right side's rows are prefetched while it is packed
_ROWS_TRANSPOSED_AT_ONCE = 768  # so that the copy is still in the cache when it is read
_ROWS_AT_ONCE = 4096  # which bounds the partial sums that wait for the next block
_MULTIPLICATIONS_PER_THREAD = 2**21


def matmul(left: Tensor, right: Tensor, out: Tensor, adds: bool, term: tuple[Tensor, Tensor] | None = None) -> None:
    """Computes `out = left @ right + term[0] @ term[1]`, or `out +=` with `adds`. No dimension may be empty.

    The arithmetic is in the dtype of `left`, with sums in fp32. `right` and `out` may each be in that dtype or in fp32.
    """
    rows_at_once = _ROWS_AT_ONCE if left.stride(1) == 1 else _ROWS_TRANSPOSED_AT_ONCE
    if term is None:
        term = left[:, :0], left[:0]  # of rank zero
    term_left, term_right = term
    assert out.shape == (len(term_left), right.shape[1]) and out.stride(1) == 1 and left.shape == (len(out), len(right))
    workers = min(torch.get_num_threads(), 1 + out.numel() * len(right) // _MULTIPLICATIONS_PER_THREAD)

    size = 4 // left.itemsize  # elements in a word
    block_depth = round_up(min(len(right), DEPTH * size), SQUARE * size)
    term_depth = round_up(term_left.shape[1], SQUARE * size)
    packed = left.new_empty(workers, (block_depth + term_depth) * COLUMNS)
    waiting_rows = min(len(out), rows_at_once) if len(right) > block_depth else 0
    sums = torch.empty(workers, waiting_rows + HEIGHT, COLUMNS, dtype=torch.float32)

    right = by_rows_or_columns(right)
    term_right = by_rows_or_columns(term_right)
    for start in range(0, len(out), rows_at_once):
        rows = slice(start, start + rows_at_once)
        operands = _with_whole_words(left[rows]), right, _with_whole_words(term_left[rows]), term_right
        _matmul(workers, out[rows], adds, *operands, packed, sums)


def _with_whole_words(left: Tensor) -> Tensor:
    """Returns the left side as the inner loop reads it: each row contiguous, and in bf16 of an even length."""
    rows, depth = left.shape
    if left.stride(1) != 1 and left.stride(0) == 1 and depth:
        transposed = left.new_empty(round_up(rows, LANES), round_up(depth, 2 * SQUARE))
        _transpose(workers_for(left), transposed, left.T)
        return transposed[:rows, : round_up(depth, 4 // left.itemsize)]
    if left.itemsize == 2 and depth % 2:
        return functional.pad(left, (0, 1)).contiguous()
    is_aligned = left.stride(1) == 1 and left.stride(0) * left.itemsize % 4 == 0
    return left if is_aligned else left.clone(memory_format=torch.contiguous_format)


def by_rows_or_columns(right: Tensor) -> Tensor:
    """Returns the right side with either its rows or its columns contiguous, as packing needs."""
    return right if 1 in right.stride() else right.contiguous()


@subroutine
def _pack_rows(
    packed: Pointer, panel_size: int, source: Buffer, first: int, depth: int, column: int, columns: int
) -> None:
    """Packs `source[first : first + depth, column : column + columns]`, whose rows are each contiguous.

    Each `LANES` columns become a panel of [words, LANES]. What lies beyond the source's edges is zero.
    """
    for row in range(0, depth, 2):
        upper = at(source, first + row, column)
        lower = at(source, first + row + 1, column)
        upper_count = columns if first + row < source.shape[0] else 0
        lower_count = columns if first + row + 1 < source.shape[0] else 0
        prefetch(at(source, first + row + _PREFETCH_ROWS, column), columns)
        prefetch(at(source, first + row + _PREFETCH_ROWS + 1, column), columns)
        for start in range(0, columns, LANES):
            destination = packed + start // LANES * panel_size + row * LANES
            store_pair(destination, load(upper + start, upper_count - start), load(lower + start, lower_count - start))


@subroutine
def _pack_columns(
    packed: Pointer, panel_size: int, source: Buffer, first: int, depth: int, column: int, columns: int
) -> None:
    """Packs the same block into the same panels as `_pack_rows`, from a source whose columns are each contiguous."""
    size = per_word(packed)
    length = round_up(depth, SQUARE * size)
    staged = scratch(packed, SQUARE * length)
    for start in range(0, round_up(columns, LANES), SQUARE):
        for offset in range(SQUARE):
            count = min(depth, source.shape[0] - first) if start + offset < columns else 0
            copy_row(staged + offset * length, length, at(source, first, column + start + offset), count)
        destination = packed + start // LANES * panel_size + start % LANES * size
        transpose_words(destination, LANES, staged, length // size, SQUARE, length // size)


@inlined
def pack_block(
    packed: Pointer, panel_size: int, source: Buffer, first: int, depth: int, column: int, columns: int
) -> None:
    """Packs a block of a right side into panels, whether its rows or its columns are contiguous."""
    if source.strides[1] == source.itemsize:
        _pack_rows(packed, panel_size, source, first, depth, column, columns)
    else:
        _pack_columns(packed, panel_size, source, first, depth, column, columns)


@Kernel
def _transpose(worker: int, workers: int, target: Buffer, source: Buffer) -> None:
    """Writes `source.T` to `target`, with zeros in the target's padding, which is to whole panels and squares."""
    size = per_word(target)
    depth = SQUARE * size
    panel_size = depth * LANES
    packed = scratch(target, 8 * panel_size)
    first, last = share_of(worker, workers, target.shape[1] // depth)
    for column in range(0, source.shape[1], 8 * LANES):
        columns = min(source.shape[1] - column, 8 * LANES)
        for row in range(first * depth, last * depth, depth):
            _pack_rows(packed, panel_size, source, row, depth, column, columns)
            for start in range(0, columns, LANES):
                destination = at(target, column + start, row)
                transpose_words(destination, target.strides[0] // 4, packed + start * depth, LANES, SQUARE, LANES)


@subroutine
def _multiply_rows(
    sums: Pointer, adds: bool, left: Buffer, row: int, first: int, words: int, panel: Pointer, columns: int
) -> None:
    """Multiplies `HEIGHT` rows of `left`, from `row` on and from depth `first`, by one panel, into `sums`."""
    rows = at(left, row, first), left.strides[0] // 4, 1, left.shape[0] - row
    if columns > _NARROW_COLUMNS:
        multiply_block(HEIGHT, LANES, (sums, COLUMNS), adds, rows, (panel, LANES), words)
    else:
        multiply_block(HEIGHT, _NARROW_COLUMNS, (sums, COLUMNS), adds, rows, (panel, LANES), words)


@subroutine
def _write_rows(out: Buffer, adds: bool, row: int, column: int, columns: int, sums: Pointer) -> None:
    """Writes `HEIGHT` rows of finished sums to `out`, or adds them to it."""
    for offset in range(min(HEIGHT, out.shape[0] - row)):
        for start in range(0, columns, LANES):
            destination = at(out, row + offset, column + start)
            total = load(sums + offset * COLUMNS + start, LANES)
            if adds:
                total += load(destination, columns - start)
            store(destination, total, columns - start)


@Kernel
def _matmul(
    worker: int,
    workers: int,
    out: Buffer,
    adds: bool,
    left: Buffer,
    right: Buffer,
    term_left: Buffer,
    term_right: Buffer,
    packed: Buffer,
    sums: Buffer,
) -> None:
    """Computes this worker's tiles of `out`.

    A worker takes a run of the tiles, counted down each block of columns in turn, so that it packs few blocks.
    """
    size = per_word(left)
    blocks_deep = round_up(left.shape[1], DEPTH * size) // (DEPTH * size)
    block_depth = round_up(round_up(left.shape[1], blocks_deep) // blocks_deep, SQUARE * size)
    term_depth = term_left.shape[1]
    panel_size = (block_depth + round_up(term_depth, SQUARE * size)) * LANES
    panels = at(packed, worker)
    term_panels = panels + block_depth * LANES

    tiles_down = round_up(out.shape[0], HEIGHT) // HEIGHT
    blocks_across = round_up(out.shape[1], COLUMNS) // COLUMNS
    tile, last_tile = share_of(worker, workers, tiles_down * blocks_across)
    while tile < last_tile:
        column = tile // tiles_down * COLUMNS
        columns = min(out.shape[1] - column, COLUMNS)
        tiles = min(last_tile - tile, tiles_down - tile % tiles_down)
        first_row = tile % tiles_down * HEIGHT
        if term_depth:
            pack_block(term_panels, panel_size, term_right, 0, term_depth, column, columns)
        for first in range(0, left.shape[1], block_depth):
            depth = min(left.shape[1] - first, block_depth)
            is_last = first + depth == left.shape[1]
            pack_block(panels, panel_size, right, first, depth, column, columns)
            for row in range(first_row, first_row + tiles * HEIGHT, HEIGHT):
                row_sums = at(sums, worker, row if blocks_deep > 1 else 0)
                for start in range(0, columns, LANES):
                    if left.strides[0] > _PREFETCH_STRIDE_BYTES:  # each panel prefetches some of the next tile's rows
                        for ahead in range(row + HEIGHT + start // LANES, row + 2 * HEIGHT, COLUMNS // LANES):
                            prefetch(at(left, ahead, first), depth)
                    tile_sums = row_sums + start
                    offset = start // LANES * panel_size
                    rest = columns - start
                    _multiply_rows(tile_sums, first > 0, left, row, first, depth // size, panels + offset, rest)
                    if is_last and term_depth:
                        _multiply_rows(
                            tile_sums, True, term_left, row, 0, term_depth // size, term_panels + offset, rest
                        )
                if is_last:
                    _write_rows(out, adds, row, column, columns, row_sums)
        tile += tiles
