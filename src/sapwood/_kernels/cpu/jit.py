"""Compiles a kernel with Numba, keeps it on disk, and runs it on PyTorch's own threads.

A second pool of threads would compete for the cores with PyTorch's, which spin between operations.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType, NoneType
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.cpu.vectors import FEATURES

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}  # a kernel neither raises nor allocates
# Numba notices a change only in the file of the function that it caches, so all of them are part of its name.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_ELEMENT_TYPES = {torch.float32: types.float32, torch.bfloat16: types.uint16, torch.int64: types.int64}
_ELEMENTS_PER_THREAD = 2**15
_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, NoneType: types.none}

binding.add_symbol("torch_parallel_for", _compat.parallel_for_address())


def subroutine(function: Callable[..., Any]) -> Any:
    """Decorates a function so that kernels can call it."""
    return register_jitable(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Decorates a function so that kernels can call it, with its body inlined at each call."""
    return register_jitable(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


class Kernel:
    """Decorates `function(worker, workers, ...)`, which is then called as `kernel(workers, ...)`.

    It runs once for each worker, in parallel. Tensors reach it as arrays, with bf16 as its raw bits in uint16.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, workers: int, *arguments: Any) -> None:
        # A step of decoding makes hundreds of calls, so this is one loop that calls no function of ours.
        kinds: list[Any] = []  # what the kernel is specialized on
        values: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                strides = argument.stride()
                kinds.append((argument.dtype, len(strides), argument.is_cpu))
                values.append((argument.data_ptr(), argument.shape, strides))
            else:
                kinds.append(type(argument))
                values.append(argument)
        variant = tuple(kinds)
        launch = self._compiled.get(variant)
        if launch is None:
            # The first call comes amid a step's activations. What LLVM keeps would lie among them, and split the
            # heap for good, but glibc gives another thread another heap.
            with ThreadPoolExecutor(1) as thread:
                launch = self._compiled[variant] = thread.submit(self._compile, variant).result()
        launch(workers, tuple(values))

    def _compile(self, kinds: tuple[Any, ...]) -> Callable[..., None]:
        """Compiles the kernel for arguments of these kinds, or loads it from the disk.

        Each variant has a cache file of its own, since processes that add to the same one can mix its entries up.
        """
        body = numba.njit(self._function, no_cpython_wrapper=True, **_OPTIONS)
        body.argument_types = [_numba_type(kind) for kind in kinds]  # for `_parallel_for`
        launch = FunctionType(_launch.__code__, globals() | {"_body": body})
        variant = repr((self._function.__module__, kinds, binding.get_host_cpu_name(), FEATURES, numba.__version__))
        digest = hashlib.sha256(_SOURCES + variant.encode()).hexdigest()[:16]
        launch.__qualname__ = f"{self._function.__name__}_{digest}"
        try:
            dispatcher = numba.njit(launch, nogil=True, cache=True, **_OPTIONS)
        except RuntimeError:  # no folder for the cache can be written
            dispatcher = numba.njit(launch, nogil=True, **_OPTIONS)
        passed_types = types.Tuple([_passed_type(numba_type) for numba_type in body.argument_types])
        return dispatcher.compile((types.int64, passed_types))


def workers_for(tensor: Tensor) -> int:
    """Returns how many threads a pass over the tensor is worth."""
    return min(torch.get_num_threads(), 1 + tensor.numel() // _ELEMENTS_PER_THREAD)


def by_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor with a contiguous last dimension, as `load` needs. It copies only if it must."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


@inlined
def share_of(worker: int, workers: int, count: int) -> tuple[int, int]:
    """Returns the start and the stop of a worker's even share of `count` items."""
    return count * worker // workers, count * (worker + 1) // workers


def _numba_type(kind: Any) -> Any:
    if kind in _SCALAR_TYPES:
        return _SCALAR_TYPES[kind]
    dtype, ndim, is_cpu = kind
    assert is_cpu, "a CPU kernel was given a tensor on another device"
    return types.Array(_ELEMENT_TYPES[dtype], ndim, "A")


def _passed_type(numba_type: Any) -> Any:
    """Returns the type in which Python passes an argument. A tensor comes as its address, shape and strides."""
    if not isinstance(numba_type, types.Array):
        return numba_type
    dimensions = types.Tuple([types.int64] * numba_type.ndim)
    return types.Tuple([types.int64, dimensions, dimensions])


def _received(context: Any, builder: ir.IRBuilder, numba_type: Any, passed: ir.Value) -> ir.Value:
    """Emits the code that makes an argument of this type from what Python has passed."""
    if not isinstance(numba_type, types.Array):
        return passed
    address, shape, strides = cgutils.unpack_tuple(builder, passed)
    array = context.make_array(numba_type)(context, builder)
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(array.data.type.pointee))
    context.populate_array(
        array,
        data=builder.inttoptr(address, array.data.type),
        shape=cgutils.unpack_tuple(builder, shape),
        strides=[builder.mul(stride, itemsize) for stride in cgutils.unpack_tuple(builder, strides)],
        itemsize=itemsize,
        meminfo=None,
    )
    return array._getvalue()  # noqa: SLF001


_body: Any = None  # each copy of `_launch` has its own


def _launch(workers: int, arguments: tuple[Any, ...]) -> None:
    """Runs `_body` once for each worker. `Kernel` copies this function for each variant, with its own `_body`."""
    _parallel_for(_body, workers, (workers,) + arguments)


@intrinsic
def _parallel_for(typing: Any, function: Any, count: Any, arguments: Any) -> Any:
    """Calls `function(number, *arguments)` for each number below `count`, through PyTorch's stable C interface."""
    argument_types = types.int64, *function.dispatcher.argument_types  # the number of workers comes first
    call_signature = typing.resolve_function_type(function, (types.int64, *argument_types), {})

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        integer = ir.IntType(64)
        stored_arguments = cgutils.alloca_once_value(builder, values[2])
        callback_type = ir.FunctionType(ir.VoidType(), [integer, integer, stored_arguments.type])
        callback = ir.Function(builder.module, callback_type, "range")
        callback.linkage = "internal"
        start, stop, address = callback.args

        callback_builder = ir.IRBuilder(callback.append_basic_block())
        passed = zip(
            argument_types, cgutils.unpack_tuple(callback_builder, callback_builder.load(address)), strict=True
        )
        unpacked = [_received(context, callback_builder, numba_type, value) for numba_type, value in passed]
        compiled = function.dispatcher.get_compile_result(call_signature)
        context.add_linking_libs([compiled.library])
        with cgutils.for_range(callback_builder, stop, start) as loop:
            context.call_internal_no_propagate(
                callback_builder, compiled.fndesc, call_signature, [loop.index, *unpacked]
            )
        callback_builder.ret_void()

        call_arguments = [integer(0), values[1], integer(1), callback, stored_arguments]
        signature = ir.FunctionType(ir.IntType(32), [value.type for value in call_arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, signature, "torch_parallel_for"), call_arguments)

    return types.void(function, count, arguments), generate
