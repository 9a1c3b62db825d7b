"""The matmuls that every projection uses. On a CPU they choose among MKL, oneDNN and Sapwood's own kernel."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels import cpu

# PyTorch's fp32 matmul, MKL's, leaves AVX-512 unused on AMD's processors. There Sapwood has a kernel of its own,
# which is also ahead of oneDNN in bf16. Without AVX-512, MKL is slow only on a vocabulary's worth of columns.
_CPU_INFO = Path("/proc/cpuinfo")
_IS_INTEL = _CPU_INFO.exists() and "GenuineIntel" in _CPU_INFO.read_text()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
MKL_IS_SLOW = not _IS_INTEL and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_ROWS_FOR_OUR_KERNEL = 32
_MIN_ROWS_FOR_ONEDNN = 128
_MIN_COLUMNS_FOR_ONEDNN = 16384
_MAX_ROWS_TRANSPOSED = 64  # for so few, as in decoding, MKL is up to twice as fast there with the weight on the left


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` in x's dtype. x: [rows, inner]; weight: [columns, inner]."""
    if _suits_our_kernel(x, weight):
        return _cpu_matmul(x, weight.T, None, None, x.dtype)
    weight = weight.to(x.dtype)
    if _IS_INTEL or not _goes_to_mkl(x):
        return x @ weight.T
    if 1 < len(x) <= _MAX_ROWS_TRANSPOSED and weight.is_contiguous():
        return (weight @ x.T).T.contiguous()
    is_large = len(x) >= _MIN_ROWS_FOR_ONEDNN and len(weight) >= _MIN_COLUMNS_FOR_ONEDNN
    if _HAS_ONEDNN and is_large and x.is_contiguous():
        return _compat.onednn_linear(x, weight)
    return x @ weight.T


def transposed_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a.T @ b`, as for a weight's gradient, and possibly in fp32. a: [rows, outputs]; b: [rows, inputs]."""
    if _suits_our_kernel(a, b):
        return _cpu_matmul(a.T, b, None, None, torch.float32)
    return a.T @ b


def narrow_transposed_matmul(wide: Tensor, narrow: Tensor) -> Tensor:
    """Returns `wide.T @ narrow`, possibly in fp32, where `narrow` has only an adapter's few columns."""
    if _suits_our_kernel(wide, narrow):  # which copies its first operand to transpose it
        return transposed_matmul(narrow, wide).T
    return wide.T @ narrow


def add_transposed_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds `a.T @ b` to `total` in place. `total` is fp32, and may be as long as a vocabulary."""
    if _suits_our_kernel(a, b):
        from sapwood._kernels.cpu import matmul as kernel

        kernel.matmul(a.T, b, total, adds=True)
    elif total.dtype != a.dtype:
        total.add_(a.T @ b)
    else:
        total.addmm_(a.T, b)


def _goes_to_mkl(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def _suits_our_kernel(x: Tensor, other: Tensor) -> bool:
    """Returns whether Sapwood's CPU kernel can multiply these, and is the faster choice."""
    if not (MKL_IS_SLOW and cpu.takes(x) and cpu.takes(other)):
        return False
    if len(x) < _MIN_ROWS_FOR_OUR_KERNEL:
        return False
    from sapwood._kernels.cpu.vectors import HAS_BF16

    return HAS_BF16 or x.dtype == torch.float32


@_compat.custom_op("sapwood::cpu_matmul")
def _cpu_matmul(
    left: Tensor, right: Tensor, term_left: Tensor | None, term_right: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Returns `left @ right + term_left @ term_right` from Sapwood's CPU kernel.

    It is an operator so that selective activation checkpointing can keep its result, and a profile names it.
    """
    from sapwood._kernels.cpu import matmul as kernel

    out = left.new_empty(len(left), right.shape[1], dtype=dtype)
    term = None if term_left is None or term_right is None else (term_left, term_right)
    kernel.matmul(left, right, out, adds=False, term=term)
    return out


def fp32_bmm(a: Tensor, b: Tensor) -> Tensor:
    """Returns the batched `a @ b` in fp32.

    This is for attention scores, which in some models overflow fp16, and lose their differences in bf16.
    """
    if a.is_cuda and a.dtype != torch.float32 and not torch.version.hip:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


class LowRank(NamedTuple):
    """An adapter's term, `left @ right`, which is added to a matmul's result."""

    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]
    in_place: bool = True

    def added_to(self, y: Tensor) -> Tensor:
        """Returns `y + left @ right`. It overwrites y if `in_place` is set, and always under the compiler."""
        if torch.compiler.is_compiling():
            _add_matmul(y, self.left, self.right)
            return y
        if self.in_place:
            return y.addmm_(self.left, self.right)
        return torch.addmm(y, self.left, self.right)


def matmul_plus(x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
    """Returns `x @ weight.T`, plus the adapter's term if there is one."""
    if term is None:
        return matmul(x, weight)
    if torch.compiler.is_compiling():
        return _matmul_plus(x, weight.to(x.dtype), term.left, term.right)
    if _suits_our_kernel(x, weight):
        return _cpu_matmul(x, weight.T, term.left, term.right, x.dtype)
    return term.added_to(matmul(x, weight))


# The compiler makes `addmm_` into a copy and an `addmm`, unless it stands in an operation that it can't see into.


@_compat.custom_op("sapwood::add_matmul", mutates_args=["y"])
def _add_matmul(y: Tensor, left: Tensor, right: Tensor) -> None:
    y.addmm_(left, right)


@_compat.custom_op("sapwood::matmul_plus")
def _matmul_plus(x: Tensor, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Returns `x @ weight.T + left @ right`.

    The large matmul adds onto the small one's result, which costs it next to nothing.
    """
    return (left @ right).addmm_(x, weight.T)


@_matmul_plus.register_fake
def _output_shape(x: Tensor, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


class Matmuls:
    """A projection's three matmuls, in the activations' dtype. NF4 and FP8 override them."""

    # Whether each row of a weight is rounded independently, so that several weights can be stacked into one matmul.
    can_fuse_weights = True

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the weight's values. A plain weight is left for the matmul to cast, which may need no copy."""
        return weight

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        """Returns `x @ weight.T`, plus the adapter's term if there is one."""
        return matmul_plus(x, self.unpack(weight, x.dtype), term)

    def grad_input(self, grad: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        """Returns the input's gradient, `grad @ weight`, plus the adapter's term if there is one."""
        return matmul_plus(grad, self.unpack(weight, grad.dtype).T, term)

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        """Returns the weight's gradient, `grad.T @ x`."""
        return transposed_matmul(grad, x)

    def for_sampling(self) -> "Matmuls":
        """Returns the matmuls to generate with.

        They take the whole weight, and don't round the input, whose scale would depend on the batch.
        """
        return self


def is_distributed(tensor: Tensor) -> bool:
    """Returns whether the tensor is a DTensor."""
    # By name, since importing DTensor takes a second and the compiler hides its methods from `hasattr`.
    return type(tensor).__name__ == "DTensor"


def local(tensor: Tensor) -> Tensor:
    """Returns this device's shard of a DTensor, or a plain tensor as it is."""
    return tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]
