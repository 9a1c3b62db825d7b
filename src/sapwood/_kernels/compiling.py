"""Wraps `torch.compile` so that one graph serves forests (microbatches) of any size, with a fallback to eager code."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._errors import first_line

Function = Callable[..., Any]
# Each of these optimizations holds only for a range of sizes, and a forest outside it would be compiled anew.
_ANY_SIZE_OPTIONS = {"shape_padding": False, "triton.mix_order_reduction": False}
# To free memory sooner, Inductor would move each wait up to its collective, and nothing would run between the two.
_KEEP_ORDER_OPTIONS = {"reorder_for_peak_memory": False}
_MAX_GRAPHS = 64  # they differ by the kind of layer and of forest, and between training and evaluation


def unaliased(output: Tensor) -> Tensor:
    """Returns `output`, or a copy under the compiler. Every `autograd.Function` returns its outputs through this.

    PyTorch 2.11's compiler silently gives a zero gradient to an output that is also one of the function's
    intermediates: the result of an in-place operation, or of a `.to()` that does nothing. Inductor drops the copy.
    """
    return output.clone() if torch.compiler.is_compiling() else output


def compile_for_any_size(function: Function, fixed: Collection[int] = (), keeps_order: bool = False) -> Function:
    """Compiles the function so that one graph serves every forest, from the first call on.

    `fixed` holds the indices of the arguments whose shapes never change. Of the others, an activation varies in its
    rows, and so do the nodes' replayed experts, which are int16. Any other table of integers varies in all dimensions.
    A function that overlaps collectives with other work `keeps_order`.
    """
    _compat.configure_compiler(_MAX_GRAPHS)
    options: dict[str, Any] = dict(_ANY_SIZE_OPTIONS)
    if keeps_order:
        options |= _KEEP_ORDER_OPTIONS
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any) -> Any:
        varying = tuple(argument for number, argument in enumerate(arguments) if number not in fixed)
        for tensor in _tensors_in(varying):
            has_fixed_width = tensor.is_floating_point() or tensor.dtype == torch.int16
            num_dynamic_dims = 1 if has_fixed_width else tensor.ndim
            for dim in range(num_dynamic_dims):
                if tensor.shape[dim] < 2:  # would need a graph of its own, for next to no work
                    return function(*arguments)
                _compat.mark_dynamic(tensor, dim)
        return compiled(*arguments)

    return call


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in a value, looking inside tuples and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        parts = value if isinstance(value, tuple) else vars(value).values()
        for part in parts:
            yield from _tensors_in(part)


class Compiler:
    """Compiles functions. At the first failure it calls `on_failure`, and from then on they all run eagerly.

    It compiles whole graphs only, so that a failure comes before anything has run and eager code can take over.
    """

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._has_failed = False
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Runs all the functions eagerly within the block."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __call__(self, function: Function, fixed: Collection[int] = (), keeps_order: bool = False) -> Function:
        compiled = compile_for_any_size(function, fixed, keeps_order)
        failures = _compat.compiler_failures()

        def call(*arguments: Any) -> Any:
            if not (self._has_failed or self._is_paused):
                try:
                    return compiled(*arguments)
                except failures as error:
                    self._has_failed = True
                    self._on_failure(first_line(error)[:200])
            return function(*arguments)

        return call
