"""The inner loop of the CPU kernels' matmuls, and the copies that lay its operands out.

The loop works on words of 32 bits: one fp32 value, or two bf16 values that are neighbours along the summed dimension.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sapwood._kernels.cpu.jit import inlined, subroutine
from sapwood._kernels.cpu.vectors import (
    F32,
    HAS_AVX512,
    I64,
    LANES,
    Pointer,
    call,
    join,
    load,
    multiply_add,
    per_word,
    read,
    repeat,
    shuffle,
    split,
    store,
    write,
)

SQUARE = 16 if HAS_AVX512 else 8  # the side of the block of words that is transposed in registers


def _add_product(builder: ir.IRBuilder, total: ir.Value, word: ir.Value, row: ir.Value, is_bf16: bool) -> ir.Value:
    """Returns `total + word * row`. In bf16 each word is a pair of values, and their two products are both added."""
    if not is_bf16:
        return multiply_add(builder, repeat(builder, word, row.type.count), row, total)
    pairs = ir.VectorType(ir.IntType(32), 16)
    words = builder.bitcast(repeat(builder, word, 16), pairs)
    sums = [
        call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", addend.type, addend, words, builder.bitcast(part, pairs))
        for addend, part in zip(split(builder, total, 16), split(builder, row, 16), strict=True)
    ]
    return join(builder, sums)


@intrinsic(prefer_literal=True)
def multiply_tile(typing: Any, height: Any, lanes: Any, out: Any, adds: Any, left: Any, right: Any, depth: Any) -> Any:
    """Computes `out = left @ right`, or `out +=` with `adds`, with all the sums in registers. Steps are in words.

    out: (pointer, row step) of [height, lanes] in fp32. Both of those are constants.
    left: (pointer, row step, depth step, rows) of [rows, depth]. If it has too few rows, its last one is repeated.
    right: (pointer, depth step) of [depth, lanes]. `depth` is at least one.

    Each product is added to `out` in turn, so the result has the same bits however the depth is cut into calls.
    """
    return _tile_product(height, lanes, out, left, right, adds_last=False)


@intrinsic(prefer_literal=True)
def multiply_block(typing: Any, height: Any, lanes: Any, out: Any, adds: Any, left: Any, right: Any, depth: Any) -> Any:
    """Computes what `multiply_tile` does, but adds `out` last, so that a long sum's small terms aren't rounded away."""
    return _tile_product(height, lanes, out, left, right, adds_last=True)


def _tile_product(height: Any, lanes: Any, out: Any, left: Any, right: Any, adds_last: bool) -> Any:
    """Returns the signature and the code of `multiply_tile` or `multiply_block`."""
    is_bf16 = left[0].dtype == types.uint16
    kind = ir.VectorType(F32, lanes.literal_value)
    assert left[0] == right[0] and out[0].dtype == types.float32

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        def word_at(pointer: ir.Value, number: ir.Value, step: ir.Value) -> ir.Value:
            return builder.gep(builder.bitcast(pointer, F32.as_pointer()), [builder.mul(number, step)])

        _, _, out_fields, is_added, left_fields, right_fields, words = values
        out_start, out_step = cgutils.unpack_tuple(builder, out_fields)
        left_start, row_step, left_step, rows = cgutils.unpack_tuple(builder, left_fields)
        right_start, right_step = cgutils.unpack_tuple(builder, right_fields)
        row_numbers = [I64(row) for row in range(height.literal_value)]
        last_row = builder.sub(rows, I64(1))
        left_rows = []
        for row_number in row_numbers:
            clamped = call(builder, "llvm.smin.i64", I64, row_number, last_row)
            left_rows.append(word_at(left_start, clamped, row_step))
        out_rows = [word_at(out_start, row_number, out_step) for row_number in row_numbers]

        totals = [cgutils.alloca_once_value(builder, kind(None)) for _ in row_numbers]

        def add_out() -> None:
            with builder.if_then(is_added):
                for total, out_row in zip(totals, out_rows, strict=True):
                    addend = read(builder, out_row, kind)
                    builder.store(builder.fadd(builder.load(total), addend) if adds_last else addend, total)

        if not adds_last:
            add_out()
        builder.assume(builder.icmp_signed(">", words, I64(0)))
        with cgutils.for_range(builder, words) as loop:
            right_row = read(builder, word_at(right_start, loop.index, right_step), kind)
            for total, left_row in zip(totals, left_rows, strict=True):
                word = read(builder, word_at(left_row, loop.index, left_step), F32)
                builder.store(_add_product(builder, builder.load(total), word, right_row, is_bf16), total)
        if adds_last:
            add_out()
        for total, out_row in zip(totals, out_rows, strict=True):
            write(builder, out_row, builder.load(total))

    return types.void(height, lanes, out, types.boolean, left, right, types.int64), generate


@intrinsic
def _transpose_square(typing: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> Any:
    """Transposes a block of [SQUARE, SQUARE] words in registers. Steps are in elements."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        def rows_of(start: ir.Value, step: ir.Value) -> list[ir.Value]:
            return [builder.gep(start, [builder.mul(I64(row), step)]) for row in range(SQUARE)]

        rows = [read(builder, row, ir.VectorType(F32, SQUARE)) for row in rows_of(*values[2:])]
        half = SQUARE // 2
        interleaved = [index + side * SQUARE for index in range(SQUARE) for side in range(2)]
        for _ in range(half.bit_length()):  # interleaving the upper rows with the lower ones this often transposes them
            shuffled = []
            for upper, lower in zip(rows[:half], rows[half:], strict=True):
                shuffled.append(shuffle(builder, upper, lower, interleaved[:SQUARE]))
                shuffled.append(shuffle(builder, upper, lower, interleaved[SQUARE:]))
            rows = shuffled
        for row, address in zip(rows, rows_of(*values[:2]), strict=True):
            write(builder, address, row)

    return types.void(target, types.int64, source, types.int64), generate


@subroutine
def transpose_words(
    target: Pointer, target_step: int, source: Pointer, source_step: int, rows: int, words: int
) -> None:
    """Transposes source: [rows, words] into target: [words, rows].

    Both dimensions are multiples of `SQUARE`. Steps are in words.
    """
    size = per_word(source)
    for row in range(0, rows, SQUARE):
        for word in range(0, words, SQUARE):
            target_square = target + (word * target_step + row) * size
            source_square = source + (row * source_step + word) * size
            _transpose_square(target_square, target_step * size, source_square, source_step * size)


@inlined
def copy_row(target: Pointer, length: int, source: Pointer, count: int) -> None:
    """Writes `length` elements in the target's dtype: at most `count` from the source, and then zeros."""
    for start in range(0, length, LANES):
        store(target + start, load(source + start, count - start), length - start)


@inlined
def round_up(number: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `number`."""
    return (number + multiple - 1) // multiple * multiple
