"""Replaces the CPU operations whose result for a row depends on the other rows, or on the number of threads.

PyTorch's matmuls choose the order of their sums by the operands' shapes. Some of its pointwise kernels give the last
few elements of each thread's share to scalar code, which rounds in another way than the vector code does. Here a matmul
goes to Sapwood's kernel, and the rest are built from operations that treat every element alike.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels import cpu

_MAX_SUMMED_IN_TURN = 64  # which covers any token's experts


class InvariantOperations(_compat.TorchDispatchMode):
    """A context in which each row of a result has the same bits, whatever other rows there are. It takes no gradients.

    It costs some microseconds for each operation, so `has_replaced` says whether a model needs it at all.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_replaced = False

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(operation.name())
        if replacement and cpu.takes(args[0]):
            result = replacement(*args, **kwargs)
            if result is not NotImplemented:
                self.has_replaced = True
                return result
        return operation(*args, **kwargs)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    from sapwood._kernels.cpu.matmul import matmul

    out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    if out.numel():
        matmul(left.float(), right, out, adds=False)
    return out.to(left.dtype)


def _addmm(addend: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    return NotImplemented if factors else addend + _mm(left, right)


def _addmm_in_place(total: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    return NotImplemented if factors else total.add_(_mm(left, right))


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Any:
    return _mm(x, weight.T) if bias is None else NotImplemented


def _matmul_with_term(
    left: Tensor, right: Tensor, term_left: Tensor | None, term_right: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Rounds as a cast of the weight, `mm` and then `addmm` do, since a smaller batch would have gone to those."""
    out = _mm(left, right.to(left.dtype))
    if term_left is not None and term_right is not None:
        out += _mm(term_left, term_right)
    return out.to(dtype)


def _grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, transposed: bool, is_fused: bool) -> Tensor:
    if transposed:
        matrices = matrices.mT
    runs = enumerate(pairwise([0, *ends[:-1].tolist(), len(x)]))
    return torch.cat([_mm(x[start:stop], matrices[expert]) for expert, (start, stop) in runs if start < stop])


def _add(x: Tensor, other: Tensor, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else x + other * alpha


def _addcmul(x: Tensor, first: Tensor, second: Tensor, value: float = 1) -> Tensor:
    return (x.float() + first.float() * second.float() * value).to(x.dtype)


def _sum(x: Tensor, dims: list[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    if dtype or not dims or len(dims) > 1 or x.shape[dims[0]] > _MAX_SUMMED_IN_TURN:
        return NotImplemented
    total = reduce(torch.add, x.to(torch.float32, copy=True).unbind(dims[0])).to(x.dtype)
    return total.unsqueeze(dims[0]) if keepdim else total


def _sigmoid(x: Tensor) -> Tensor:
    return (1 / (1 + (-x.float()).exp())).to(x.dtype)


def _silu(x: Tensor) -> Tensor:
    return (x * _sigmoid(x.float())).to(x.dtype)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    values = x.float()
    if approximate == "tanh":
        sign = (math.sqrt(2 / math.pi) * (values + 0.044715 * values * values * values)).tanh()
    else:
        sign = (values * math.sqrt(0.5)).erf()
    return (0.5 * values * (1 + sign)).to(x.dtype)


# Each takes the arguments of the operation with this name. It returns `NotImplemented` to leave that call to PyTorch.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "aten::mm": _mm,
    "aten::addmm": _addmm,
    "aten::addmm_": _addmm_in_place,
    "mkldnn::_linear_pointwise": _onednn_linear,
    "sapwood::cpu_matmul": _matmul_with_term,
    "sapwood::grouped_matmul": _grouped_matmul,
    "aten::add.Tensor": _add,
    "aten::addcmul": _addcmul,
    "aten::sum.dim_IntList": _sum,
    "aten::sigmoid": _sigmoid,
    "aten::silu": _silu,
    "aten::silu_": lambda x: x.copy_(_silu(x)),
    "aten::gelu": _gelu,
}
