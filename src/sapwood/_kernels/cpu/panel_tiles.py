"""The inner loop of the matmul by a packed weight, and the form in which that loop reads bf16.

A panel is `LANES` columns of the right side, as [depth, LANES]. In fp32 its rows are plain. In bf16 each 32-bit word of
a row has one of the first half's values in its low bits, and one of the second half's in its high bits, so that one
shift and one mask widen the row. The arithmetic is fp32 either way.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sapwood._kernels.cpu.jit import subroutine
from sapwood._kernels.cpu.vectors import (
    CACHE_LINE,
    FLOATS,
    I32,
    I64,
    LANES,
    VECTOR,
    Pointer,
    call,
    join,
    multiply_add,
    read,
    repeat,
    split,
    write,
)

MAX_HEIGHT = 6  # rows of a tile, whose sums then take three quarters of the registers
MAX_WIDTH = 4  # panels of a tile
# A low tile takes several panels at once. Its sums then don't wait for each other, and memory serves several streams
# much faster than one.
_TILE_SHAPES = [(1, 4), (1, 2), (2, 2), (3, 2), *((height, 1) for height in range(1, MAX_HEIGHT + 1))]
_UNROLLED_ROWS = 4  # of a panel, in each turn of the loop
_PAIRS = ir.VectorType(I32, LANES // 2)


@subroutine
def tile_width(height: int, panels: int) -> int:
    """Returns how many panels a tile of this height takes at once, if `panels` are left."""
    if height == 1 and panels >= 4:
        return 4
    return 2 if height <= 3 and panels >= 2 else 1


@subroutine
def multiply_panels(
    height: int,
    width: int,
    out: tuple[Pointer, int],
    adds: bool,
    left: tuple[Pointer, int],
    panels: tuple[Pointer, int],
    depth: int,
    prefetched: tuple[Pointer, int],
) -> None:
    """Computes `out = left @ panels`, or `out +=` with `adds`. Each sum runs in order, whatever the tile's shape.

    out: (pointer, row step) of [height, width * LANES] in fp32.
    left: (pointer, row step) of [height, depth] in fp32.
    panels: (pointer, panel step) of [width, depth, LANES].
    prefetched: (pointer, step for each of the panels' rows) of memory that is brought into the cache meanwhile.
    """
    _multiply_panels(height, width, out, adds, left, panels, depth, prefetched)


@intrinsic
def _multiply_panels(
    typing: Any, height: Any, width: Any, out: Any, adds: Any, left: Any, panels: Any, depth: Any, prefetched: Any
) -> Any:
    """Emits a loop for each shape of tile, and a jump to the one that is asked for."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        done = builder.append_basic_block()
        jump = builder.switch(builder.add(builder.mul(values[1], I64(MAX_HEIGHT)), values[0]), done)
        for rows, num_panels in _TILE_SHAPES:
            block = builder.append_basic_block()
            jump.add_case(I64(num_panels * MAX_HEIGHT + rows), block)
            builder.position_at_end(block)
            _emit_tile(builder, rows, num_panels, panels[0].dtype.bitwidth // 8, *values[2:])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.int64, types.int64, out, types.boolean, left, panels, types.int64, prefetched), generate


def _emit_tile(builder: ir.IRBuilder, height: int, width: int, itemsize: int, *operands: ir.Value) -> None:
    """Emits the loop for one shape of tile. The operands are those of `multiply_panels`, from `out` on."""
    out, adds, left, panels, depth, prefetched = operands

    def step_along(pointer_and_step: ir.Value, count: ir.Value) -> ir.Value:
        pointer, step = cgutils.unpack_tuple(builder, pointer_and_step)
        return builder.gep(pointer, [builder.mul(count, step)])

    left_rows = [step_along(left, I64(row)) for row in range(height)]
    panel_starts = [step_along(panels, I64(panel)) for panel in range(width)]
    places = [(row, panel) for row in range(height) for panel in range(width)]
    addresses = {(row, panel): builder.gep(step_along(out, I64(row)), [I64(panel * LANES)]) for row, panel in places}
    totals = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in places}

    def add_products(index: ir.Value) -> None:
        for panel, start in enumerate(panel_starts):
            weights = _widened(builder, builder.gep(start, [builder.mul(index, I64(LANES))]), itemsize)
            for row, left_row in enumerate(left_rows):
                factor = repeat(builder, builder.load(builder.gep(left_row, [index])))
                total = totals[row, panel]
                builder.store(multiply_add(builder, factor, weights, builder.load(total)), total)

    with builder.if_then(adds):
        for place in places:
            builder.store(read(builder, addresses[place], FLOATS), totals[place])
    unrolled_depth = builder.and_(depth, I64(-_UNROLLED_ROWS))
    with cgutils.for_range_slice(builder, I64(0), unrolled_depth, I64(_UNROLLED_ROWS)) as (index, _):
        if width == 1:
            ahead = builder.bitcast(step_along(prefetched, index), cgutils.voidptr_t)
            for offset in range(0, _UNROLLED_ROWS * LANES * itemsize, CACHE_LINE):
                line = builder.gep(ahead, [I64(offset)])
                call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
        for offset in range(_UNROLLED_ROWS):
            add_products(builder.add(index, I64(offset)))
    with cgutils.for_range(builder, depth, start=unrolled_depth) as loop:
        add_products(loop.index)
    for place in places:
        write(builder, addresses[place], builder.load(totals[place]))


def _widened(builder: ir.IRBuilder, row: ir.Value, itemsize: int) -> ir.Value:
    """Emits the load of a panel's row, as a vector of fp32."""
    if itemsize == 4:
        return read(builder, row, FLOATS)
    pairs = read(builder, row, _PAIRS)
    halves = [builder.shl(pairs, _PAIRS(16)), builder.and_(pairs, _PAIRS(-(2**16)))]
    return builder.bitcast(join(builder, halves), FLOATS)


@intrinsic
def store_panel_row(typing: Any, pointer: Any, vector: Any) -> Any:
    """Writes a row of a panel, and returns whether the panel's dtype holds its values exactly."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> ir.Value:
        address, row = values
        if pointer.dtype == types.float32:
            write(builder, address, row)
            return cgutils.true_bit
        first, second = [builder.bitcast(half, _PAIRS) for half in split(builder, row, LANES // 2)]
        write(builder, address, builder.or_(builder.lshr(first, _PAIRS(16)), second))
        all_bits = call(builder, f"llvm.vector.reduce.or.v{LANES // 2}i32", I32, builder.or_(first, second))
        return builder.icmp_unsigned("==", builder.and_(all_bits, I32(0xFFFF)), I32(0))

    return types.boolean(pointer, VECTOR), generate
