"""Adds what Numba lacks for a fast kernel: pointers, and a SIMD vector of `LANES` fp32 values in registers.

Vectors take `+`, `-`, `*` and `/`, with each other and with numbers. Memory holds fp32, or bf16 as uint16.
A function marked `@intrinsic` is called from a kernel without its `typing` argument. Its docstring describes that call,
while its body returns the call's signature and a function that emits the LLVM code.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import intrinsic, lower_cast, models, overload, register_model

Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Buffer: TypeAlias = Any  # a tensor, as a kernel sees it

# The features that Numba compiles for: this processor's, unless NUMBA_CPU_FEATURES says otherwise.
FEATURES = numba.config.CPU_FEATURES if numba.config.CPU_FEATURES is not None else codegen.get_host_cpu_features()
HAS_AVX512 = "+avx512bw" in FEATURES
HAS_BF16 = HAS_AVX512 and "+avx512bf16" in FEATURES
LANES = 64 if HAS_AVX512 else 16  # four registers of AVX-512 or of NEON, or two of AVX2

CACHE_LINE = 64  # bytes

# LLVM's types
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
HALVES = ir.VectorType(I16, LANES)

# The Taylor series of 2 ** x for x within ±0.5, highest power first. Its next term is under fp32's precision.
_EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(7, -1, -1)]


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a vector."""


VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


# Helpers that emit LLVM code


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emits a call of the function or LLVM intrinsic `name`, whose return type is `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: Any) -> ir.Value:
    """Returns the elements at these indices of the two vectors, laid end to end."""
    indices = list(indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(indices)), indices))


def repeat(builder: ir.IRBuilder, value: ir.Value, count: int = LANES) -> ir.Value:
    """Returns a vector of `count` copies of a scalar."""
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return shuffle(builder, single, single, [0] * count)


def split(builder: ir.IRBuilder, vector: ir.Value, size: int) -> list[ir.Value]:
    """Splits a vector into vectors of `size` elements."""
    starts = range(0, vector.type.count, size)
    return [shuffle(builder, vector, vector, range(start, start + size)) for start in starts]


def join(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """Concatenates vectors of equal length, whose number is a power of two."""
    while len(parts) > 1:
        all_indices = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, low, high, all_indices) for low, high in pairs]
    return parts[0]


def read(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    """Emits an unaligned load of a value of type `kind`."""
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """Emits an unaligned store."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    """Returns `left * right + addend`, fused where the processor can."""
    return call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def _to_bf16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Rounds a vector to the nearest bf16 values, with ties to even, as PyTorch does."""
    if HAS_BF16:
        parts = split(builder, vector, 16)
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        result = ir.VectorType(I16, 32)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return join(builder, [call(builder, name, result, high, low) for low, high in pairs])
    bits = builder.bitcast(vector, WORDS)
    is_odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    rounded = builder.lshr(builder.add(builder.add(bits, is_odd), WORDS(0x7FFF)), WORDS(16))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.trunc(builder.select(is_nan, WORDS(0x7FC0), rounded), HALVES)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Returns a mask that is true in the first `count` lanes."""
    count = builder.trunc(call(builder, "llvm.smin.i64", I64, count, I64(LANES)), I32)
    return builder.icmp_signed("<", WORDS(list(range(LANES))), repeat(builder, count))


def _copy_first_lanes(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value, size: int) -> None:
    """Copies `count` elements of `size` bytes, for processors that have no masked loads and stores of 16 bits."""
    count = call(builder, "llvm.smax.i64", I64, count, I64(0))
    cgutils.raw_memcpy(builder, target, source, count, size)


# Pointers


@intrinsic
def at(typing: Any, array: Any, *index: Any) -> Any:
    """Returns a pointer to `array[index]`. Indices that are left out are zero."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Any]) -> ir.Value:
        fields = context.make_array(array)(context, builder, values[0])
        offset = I64(0)
        for axis, kind in enumerate(signature.args[1]):
            number = context.cast(builder, builder.extract_value(values[1], axis), kind, types.int64)
            offset = builder.add(offset, builder.mul(number, builder.extract_value(fields.strides, axis)))
        start = builder.bitcast(fields.data, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(start, [offset]), fields.data.type)

    return types.CPointer(array.dtype)(array, types.StarArgTuple.from_types(index)), generate


@intrinsic
def _advance(typing: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(values[0], [values[1]])


@overload(operator.add, jit_options={"forceinline": True})
def _add_to_pointer(pointer, elements):  # type: ignore[no-untyped-def]
    if isinstance(pointer, types.CPointer):
        return lambda pointer, elements: _advance(pointer, elements)


@intrinsic
def scratch(typing: Any, like: Any, count: Any) -> Any:
    """Allocates `count` elements on the stack, until the function returns. `like` is a dtype, or has the dtype."""
    element = like.dtype

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> ir.Value:
        memory = builder.alloca(context.get_data_type(element), size=values[1])
        memory.align = 64
        return memory

    return types.CPointer(element)(like, types.int64), generate


@intrinsic
def per_word(typing: Any, memory: Any) -> Any:
    """Returns how many of an array's or a pointer's elements make a word of 32 bits."""
    return types.int64(memory), lambda *_: I64(32 // memory.dtype.bitwidth)


# Loads and stores


@intrinsic
def prefetch(typing: Any, pointer: Any, count: Any) -> Any:
    """Starts to bring `count` elements into the L2 cache. They may lie outside any array."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        start = builder.bitcast(values[0], cgutils.voidptr_t)
        size = builder.mul(values[1], I64(pointer.dtype.bitwidth // 8))
        with cgutils.for_range_slice(builder, I64(0), size, I64(CACHE_LINE)) as (offset, _):
            call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(start, [offset]), I32(0), I32(2), I32(1))

    return types.void(pointer, types.int64), generate


@intrinsic
def load(typing: Any, pointer: Any, count: Any) -> Any:
    """Reads at most `count` elements into a vector. The other lanes are zero."""
    is_bf16 = pointer.dtype == types.uint16
    kind = HALVES if is_bf16 else FLOATS
    name = "i16" if is_bf16 else "f32"

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> ir.Value:
        address, count = values
        if HAS_AVX512:
            mask = _first_lanes(builder, count)
            loaded = call(builder, f"llvm.masked.load.v{LANES}{name}.p0", kind, address, I32(1), mask, kind(None))
        else:
            padded = cgutils.alloca_once(builder, kind)
            is_short = builder.icmp_signed("<", count, I64(LANES))
            with builder.if_then(is_short, likely=False):
                builder.store(kind(None), padded)
                _copy_first_lanes(builder, padded, address, count, pointer.dtype.bitwidth // 8)
            loaded = read(builder, builder.select(is_short, builder.bitcast(padded, address.type), address), kind)
        if is_bf16:
            return builder.bitcast(builder.shl(builder.zext(loaded, WORDS), WORDS(16)), FLOATS)
        return loaded

    return VECTOR(pointer, types.int64), generate


@intrinsic
def store(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Writes at most the first `count` lanes of a vector."""
    is_bf16 = pointer.dtype == types.uint16

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        address, stored, count = values
        if is_bf16:
            stored = _to_bf16(builder, stored)
        if HAS_AVX512:
            name = f"llvm.masked.store.v{LANES}{'i16' if is_bf16 else 'f32'}.p0"
            call(builder, name, ir.VoidType(), stored, address, I32(1), _first_lanes(builder, count))
            return
        with builder.if_else(builder.icmp_signed("<", count, I64(LANES)), likely=False) as (short, whole):
            with short:
                source = cgutils.alloca_once_value(builder, stored)
                _copy_first_lanes(builder, address, source, count, pointer.dtype.bitwidth // 8)
            with whole:
                write(builder, address, stored)

    return types.void(pointer, VECTOR, types.int64), generate


@intrinsic
def store_pair(typing: Any, pointer: Any, first: Any, second: Any) -> Any:
    """Writes two rows of a matmul's right side: in fp32 one after the other, and in bf16 with their lanes paired."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        address, *rows = values
        if pointer.dtype == types.float32:
            write(builder, address, join(builder, rows))
            return
        first_row, second_row = [_to_bf16(builder, row) for row in rows]
        interleaved = [lane + row * LANES for lane in range(LANES) for row in range(2)]
        write(builder, address, shuffle(builder, first_row, second_row, interleaved))

    return types.void(pointer, VECTOR, VECTOR), generate


# Arithmetic


@lower_cast(types.Number, _VectorType)
def _from_number(context: Any, builder: ir.IRBuilder, source: Any, _: Any, value: ir.Value) -> ir.Value:
    return repeat(builder, context.cast(builder, value, source, types.float32))


def _on_vectors(build: Callable[..., ir.Value], *operands: Any, result: Any = VECTOR) -> Any:
    """Returns an intrinsic's signature and code, where `build` takes vectors. A number fills a whole vector."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> ir.Value:
        pairs = zip(values, operands, strict=True)
        return build(builder, *(context.cast(builder, value, kind, VECTOR) for value, kind in pairs))

    return result(*operands), generate


def _define_operator(symbols: tuple[Any, ...], instruction: str) -> None:
    """Overloads Python's operators in `symbols` for vectors, as this LLVM instruction."""

    def build(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, instruction)(left, right, flags=["contract"])

    operation = intrinsic(lambda typing, left, right: _on_vectors(build, left, right))

    def implementation(left, right):  # type: ignore[no-untyped-def]
        if VECTOR in (left, right):
            return lambda left, right: operation(left, right)

    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(implementation)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")


@intrinsic
def full(typing: Any, number: Any) -> Any:
    """Returns a vector with this number in every lane."""
    return _on_vectors(lambda builder, vector: vector, number)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """Returns the vector of 0, 1, 2 and so on."""
    return _on_vectors(lambda builder: FLOATS([float(lane) for lane in range(LANES)]))


def _where_less(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, then: ir.Value, other: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", left, right), then, other)


@intrinsic
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in the lanes where `left < right`, and `otherwise` in the rest."""
    return _on_vectors(_where_less, left, right, then, otherwise)


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """Returns the greater of the two in each lane."""
    return _on_vectors(lambda builder, left, right: _where_less(builder, left, right, right, left), left, right)


@intrinsic
def sum_of_lanes(typing: Any, vector: Any) -> Any:
    """Returns the sum of a vector's lanes."""

    def build(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        while vector.type.count > 1:
            vector = builder.fadd(*split(builder, vector, vector.type.count // 2))
        return builder.extract_element(vector, I32(0))

    return _on_vectors(build, vector, result=types.float32)


@intrinsic
def max_of_lanes(typing: Any, vector: Any) -> Any:
    """Returns the greatest of a vector's lanes."""

    def build(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, vector)

    return _on_vectors(build, vector, result=types.float32)


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """Returns the exponential of each lane.

    It is exactly zero below about -87, and never larger than at 88. A NaN stays a NaN.
    """

    def build(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        power = builder.fmul(vector, FLOATS(math.log2(math.e)))
        power = _where_less(builder, FLOATS(127.0), power, FLOATS(127.0), power)
        # Adding this leaves the nearest whole number in the lowest bits, with the bias of fp32's exponent.
        shifter = FLOATS(1.5 * 2**23 + 127)
        shifted = builder.fadd(power, shifter)
        fraction = builder.fsub(power, builder.fsub(shifted, shifter))
        result = FLOATS(_EXP2_SERIES[0])
        for coefficient in _EXP2_SERIES[1:]:
            result = multiply_add(builder, result, fraction, FLOATS(coefficient))
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
        return _where_less(builder, power, FLOATS(-125.0), FLOATS(0.0), builder.fmul(result, scale))

    return _on_vectors(build, vector)
