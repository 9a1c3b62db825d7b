"""A CPU matmul by a weight that was packed once, for sampling, with a LoRA adapter's term in the same call.

A panel is `LANES` of a weight's outputs, laid out as the inner loop reads them. The arithmetic is fp32, and each sum
runs in one order, so a row's result doesn't depend on the rows beside it or on the number of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.cpu.jit import Kernel, by_rows, share_of, subroutine, workers_for
from sapwood._kernels.cpu.matmul import by_rows_or_columns, pack_block
from sapwood._kernels.cpu.panel_tiles import MAX_HEIGHT, MAX_WIDTH, multiply_panels, store_panel_row, tile_width
from sapwood._kernels.cpu.tiles import round_up
from sapwood._kernels.cpu.vectors import LANES, Buffer, Pointer, at, load, scratch, store

_PACKED_DEPTH = 128  # inputs that are transposed at a time
_SUMS_STEP = MAX_WIDTH * LANES
# The left side is taken in blocks of rows that stay in the L2 cache while the whole weight streams past them.
_BLOCK_ELEMENTS = 2**16
_MIN_BLOCK_ROWS = 8 * MAX_HEIGHT
_MULTIPLICATIONS_PER_THREAD = 2**16


class PackedAdapter(NamedTuple):
    """The LoRA adapters of a weight, which may be several projections' one below the other."""

    down: Tensor  # the panels of the stacked A matrices
    up: Tensor  # the panels of the scaled B matrices, which lie along a diagonal
    spans: Tensor  # [panels, 2] the first rank that each of those panels uses, and how many it uses


def pack(weight: Tensor, may_narrow: bool = True) -> Tensor:
    """Returns weight: [outputs, inputs] as [panels, inputs, LANES], with zeros after the last output.

    If it `may_narrow`, the panels are in bf16 wherever that holds every value exactly, which halves what is read.
    """
    outputs, inputs = weight.shape
    right = by_rows_or_columns(weight.T)
    shape = -(-outputs // LANES), inputs, LANES
    is_inexact = torch.zeros(1, dtype=torch.int64)
    if may_narrow:
        panels = torch.empty(shape, dtype=torch.bfloat16)
        _pack(workers_for(weight), panels, is_inexact, right)
        if not is_inexact.item():
            return panels
        del panels
    panels = torch.empty(shape, dtype=torch.float32)
    _pack(workers_for(weight), panels, is_inexact.zero_(), right)
    return panels


def rank_spans(blocks: Sequence[tuple[int, int]]) -> Tensor:
    """Returns `PackedAdapter.spans`, given the outputs and the rank of each block on B's diagonal."""
    outputs, ranks = np.array(blocks).T
    block_of_output = np.repeat(np.arange(len(blocks)), outputs)
    first_outputs = np.arange(0, outputs.sum(), LANES)
    last_outputs = np.minimum(first_outputs + LANES, outputs.sum()) - 1
    starts = (ranks.cumsum() - ranks)[block_of_output[first_outputs]]
    stops = ranks.cumsum()[block_of_output[last_outputs]]
    return torch.from_numpy(np.stack([starts, stops - starts], axis=1))


def linear(x: Tensor, panels: Tensor, outputs: int, adapter: PackedAdapter | None = None) -> Tensor:
    """Returns `x @ weight.T` in x's dtype, plus the adapter's term. x: [rows, inputs]; `panels` are from `pack`."""
    rows, inputs = x.shape
    assert inputs == panels.shape[1]
    out = x.new_empty((rows, outputs))
    if not rows:
        return out
    x = by_rows(x if x.dtype == torch.float32 else x.float())
    workers = min(torch.get_num_threads(), 1 + rows * inputs * outputs // _MULTIPLICATIONS_PER_THREAD)
    block_rows = max(_BLOCK_ELEMENTS // inputs, _MIN_BLOCK_ROWS)
    if adapter is None:
        _linear(workers, out, x, panels, block_rows, None, None, None, None)
    else:
        inner = x.new_empty((workers, min(rows, block_rows), adapter.down.shape[0] * LANES))
        _linear(workers, out, x, panels, block_rows, *adapter, inner)
    return out


@Kernel
def _pack(worker: int, workers: int, panels: Buffer, is_inexact: Buffer, right: Buffer) -> None:
    """Packs right: [inputs, outputs]. It sets `is_inexact` and gives up if the panels' dtype can't hold a value."""
    inputs, outputs = right.shape
    staged = scratch(np.float32, _PACKED_DEPTH * LANES)
    first_panel, last_panel = share_of(worker, workers, len(panels))
    for panel in range(first_panel, last_panel):
        for first in range(0, inputs, _PACKED_DEPTH):
            depth = min(inputs - first, _PACKED_DEPTH)
            pack_block(staged, 0, right, first, depth, panel * LANES, min(outputs - panel * LANES, LANES))
            for row in range(depth):
                if not store_panel_row(at(panels, panel, first + row), load(staged + row * LANES, LANES)):
                    is_inexact[0] = 1
                    return


@Kernel
def _linear(
    worker: int,
    workers: int,
    out: Buffer,
    x: Buffer,
    panels: Buffer,
    block_rows: int,
    down: Buffer,
    up: Buffer,
    spans: Buffer,
    inner: Buffer,
) -> None:
    """Computes this worker's part of `out`: a run of the panels, counted across each block of rows in turn.

    The last four arguments are None without an adapter. `inner` is each worker's room for a block's `x @ down.T`.
    """
    sums = scratch(np.float32, MAX_HEIGHT * _SUMS_STEP)
    blocks = round_up(len(x), block_rows) // block_rows
    unit, last_unit = share_of(worker, workers, blocks * len(panels))
    while unit < last_unit:
        first_row, last_row = share_of(unit // len(panels), blocks, len(x))
        rows = last_row - first_row
        tiles = round_up(rows, MAX_HEIGHT) // MAX_HEIGHT
        panel = unit % len(panels)
        last_panel = min(panel + last_unit - unit, len(panels))
        unit += last_panel - panel
        if down is not None:
            _project_down(at(inner, worker), inner.shape[2], x, first_row, rows, down)

        while panel < last_panel:
            width = tile_width(rows, last_panel - panel)
            for tile in range(tiles):
                top, bottom = share_of(tile, tiles, rows)
                height = bottom - top
                _multiply_tile(sums, _SUMS_STEP, x, first_row + top, height, panels, panel, width, tile, tiles)
                if down is not None:
                    for offset in range(width):
                        inner_rows = at(inner, worker, top), inner.shape[2]
                        _add_term(sums + offset * LANES, height, inner_rows, up, spans, panel + offset)
                for row in range(height):
                    for offset in range(width):
                        column = (panel + offset) * LANES
                        total = load(sums + row * _SUMS_STEP + offset * LANES, LANES)
                        store(at(out, first_row + top + row, column), total, out.shape[1] - column)
            panel += width


@subroutine
def _multiply_tile(
    sums: Pointer,
    sums_step: int,
    x: Buffer,
    row: int,
    height: int,
    panels: Buffer,
    panel: int,
    width: int,
    tile: int,
    tiles: int,
) -> None:
    """Multiplies `height` rows of x by `width` panels. Each of the `tiles` prefetches its part of the next panel."""
    depth = panels.shape[1]
    step = round_up(LANES, tiles) // tiles
    prefetched = at(panels, panel + 1) + depth * LANES * tile // tiles, step
    left = at(x, row), x.strides[0] // 4
    multiply_panels(
        height, width, (sums, sums_step), False, left, (at(panels, panel), depth * LANES), depth, prefetched
    )


@subroutine
def _project_down(inner: Pointer, inner_step: int, x: Buffer, first_row: int, rows: int, down: Buffer) -> None:
    """Writes `x @ down.T` for a block of rows to `inner`."""
    tiles = round_up(rows, MAX_HEIGHT) // MAX_HEIGHT
    panel = 0
    while panel < len(down):
        width = tile_width(rows, len(down) - panel)
        for tile in range(tiles):
            top, bottom = share_of(tile, tiles, rows)
            sums = inner + top * inner_step + panel * LANES
            _multiply_tile(sums, inner_step, x, first_row + top, bottom - top, down, panel, width, tile, tiles)
        panel += width


@subroutine
def _add_term(sums: Pointer, height: int, inner: tuple[Pointer, int], up: Buffer, spans: Buffer, panel: int) -> None:
    """Adds the adapter's term to a tile of one panel. It skips the ranks for which that panel of B is zero."""
    first_rank = spans[panel, 0]
    left = inner[0] + first_rank, inner[1]
    prefetched = at(up, panel + 1, first_rank), LANES
    panels = at(up, panel, first_rank), 0
    multiply_panels(height, 1, (sums, _SUMS_STEP), True, left, panels, spans[panel, 1], prefetched)
