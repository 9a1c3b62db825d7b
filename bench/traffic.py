"""Counts the bytes that a CUDA program's kernels move, apart from matmuls and attention.

A kernel is taken to read each input once and write each output once. One that touches few elements of a large tensor,
as a gather does, counts only those.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MATMULS = {"mm", "bmm", "_scaled_mm", "_grouped_mm", "addmm", "addmm_"}
GATHERS = {"embedding", "index", "index_select", "gather"}
SCATTERS = {"index_add_", "index_put_", "index_copy_"}
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "_reinterpret_tensor"}
MOST_READS_FOR_AN_ELEMENT = 8


@dataclass
class Traffic:
    other: Counter[str] = field(default_factory=Counter)  # bytes, by kernel

    @contextmanager
    def counting(self) -> Iterator[None]:
        run = CachingAutotuner.run

        def counted(kernel, *arguments, **keywords):
            self._note_triton(kernel, arguments)
            return run(kernel, *arguments, **keywords)

        with _Operations(self), mock.patch.object(CachingAutotuner, "run", counted):
            yield

    def _note_triton(self, kernel, arguments) -> None:
        named = dict(zip(kernel.triton_meta["signature"], arguments, strict=False))
        extents = [value for name, value in named.items() if name.endswith("numel")]
        most = MOST_READS_FOR_AN_ELEMENT * math.prod(extents) if extents else math.inf
        for name, value in named.items():
            if isinstance(value, torch.Tensor) and value.is_cuda:
                moved = min(_elements(value), most) * value.itemsize
                self.other[kernel.fn.__name__] += moved * (2 if name.startswith("in_out") else 1)

    def note_operation(self, operation, arguments, keywords, result) -> None:
        name = operation._opname
        if name in MATMULS or "_attention" in name:
            if name == "addmm" and arguments[0].ndim == 2 and arguments[0].data_ptr() != result.data_ptr():
                self.other["copy before addmm"] += 2 * _bytes(result)
        elif name in GATHERS:
            self.other[name] += 2 * _bytes(result)
        elif name in SCATTERS:
            self.other[name] += 3 * _bytes(arguments[1:])
        elif name in ("copy_", "zero_", "fill_"):
            self.other[name] += _bytes(arguments)
        elif name.endswith(("zeros_like", "new_zeros", "ones_like", "new_ones")):
            self.other[name] += _bytes(result)
        elif name.startswith("_fused_adam"):  # the weights and both moments are written as well as read
            self.other[name] += _bytes(arguments) + 3 * _bytes(arguments[0])
        elif not operation.is_view and name not in FREE:
            inputs = {key: value for key, value in keywords.items() if key != "out"}
            self.other[name] += _bytes((arguments, inputs, result))


class _Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self._traffic = traffic

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled graphs then run as they are, and this sees the library kernels that they call."""
        return True

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation.namespace in ("sapwood", "torch_attn"):  # written in Python, in operations that count
            with self:
                return operation.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *arguments, **keywords)
        if operation._can_decompose():  # within those, `matmul` and its like arrive whole
            with self:
                return operation.decompose(*arguments, **keywords)
        result = operation(*arguments, **keywords)
        if operation.namespace == "aten":
            self._traffic.note_operation(operation, arguments, keywords, result)
        return result


def _elements(tensor: torch.Tensor) -> int:
    """Without the repeats of a broadcast."""
    return math.prod(length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _bytes(values: object) -> int:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_cuda)
    return sum(_elements(tensor) * tensor.itemsize for tensor in tensors)
