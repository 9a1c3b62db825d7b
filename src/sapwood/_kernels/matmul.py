"""The matmul that every projection uses."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood import _compat

# PyTorch sends fp32 matmuls to MKL, which on AMD's processors leaves AVX-512 unused and is slow on a vocabulary's worth
# of columns. oneDNN has neither fault, but is the slower otherwise.
_CPU_INFO = Path("/proc/cpuinfo")
_IS_INTEL = _CPU_INFO.exists() and "GenuineIntel" in _CPU_INFO.read_text()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
MKL_IS_SLOW = _HAS_ONEDNN and not _IS_INTEL and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_ROWS_FOR_ONEDNN = 128
_MOST_ROWS_TRANSPOSED = 64  # for so few, as in decoding, MKL is up to twice as fast there with the weight on the left
_LEAST_COLUMNS_FOR_ONEDNN = 0 if MKL_IS_SLOW else 16384
_MOST_COLUMNS_OF_AN_ADAPTER = 64
_COLUMNS_ADDED_AT_ONCE = 1024


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for x: [rows, inner] and weight: [columns, inner]."""
    if _IS_INTEL or not _goes_to_mkl(x):
        return x @ weight.T
    if 1 < len(x) <= _MOST_ROWS_TRANSPOSED and weight.is_contiguous():
        return (weight @ x.T).T.contiguous()
    is_large = len(x) >= _LEAST_ROWS_FOR_ONEDNN and len(weight) >= _LEAST_COLUMNS_FOR_ONEDNN
    return _compat.onednn_linear(x, weight) if _HAS_ONEDNN and is_large and x.is_contiguous() else x @ weight.T


def transposed_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`, as in a weight's gradient, for a: [rows, outputs] and b: [rows, inputs]."""
    if not (_transposes_with_onednn(a) and a.is_contiguous() and b.is_contiguous()):
        return a.T @ b
    if b.shape[1] <= _MOST_COLUMNS_OF_AN_ADAPTER:  # oneDNN copies its first operand
        return _compat.onednn_linear(b.T, a.T).T
    return _compat.onednn_linear(a.T, b.T)


def add_transposed_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a.T @ b`, where `total` is fp32 and may be as long as a vocabulary."""
    if total.dtype != a.dtype:
        total.add_(a.T @ b)
    elif _transposes_with_onednn(a):  # which can't add in place
        for part, columns in zip(total.split(_COLUMNS_ADDED_AT_ONCE), a.split(_COLUMNS_ADDED_AT_ONCE, 1), strict=True):
            part.add_(transposed_matmul(columns.contiguous(), b))
    else:
        total.addmm_(a.T, b)


def _goes_to_mkl(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def _transposes_with_onednn(a: Tensor) -> bool:
    return MKL_IS_SLOW and _goes_to_mkl(a) and len(a) >= _LEAST_ROWS_FOR_ONEDNN


def fp32_bmm(a: Tensor, b: Tensor) -> Tensor:
    """For attention's scores: some models' overflow fp16, and lose their differences in bf16."""
    if a.is_cuda and a.dtype != torch.float32 and not torch.version.hip:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


class LowRank(NamedTuple):
    """An adapter's term, `left @ right`, which is added to a matmul's result."""

    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]
    in_place: bool = True

    def added_to(self, y: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            _add_matmul(y, self.left, self.right)
            return y
        return y.addmm_(self.left, self.right) if self.in_place else torch.addmm(y, self.left, self.right)


def matmul_plus(x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
    if term is None:
        return matmul(x, weight)
    if torch.compiler.is_compiling():
        return _matmul_plus(x, weight, term.left, term.right)
    return term.added_to(matmul(x, weight))


# The compiler makes `addmm_` into a copy and an `addmm`, unless it stands in an operation that it can't see into.


@torch.library.custom_op("sapwood::add_matmul", mutates_args=["y"])
def _add_matmul(y: Tensor, left: Tensor, right: Tensor) -> None:
    y.addmm_(left, right)


@torch.library.custom_op("sapwood::matmul_plus", mutates_args=())
def _matmul_plus(x: Tensor, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The large matmul adds onto the small one's result, which costs it next to nothing."""
    return (left @ right).addmm_(x, weight.T)


@_matmul_plus.register_fake
def _sum_only(x: Tensor, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


class Matmuls:
    """A projection's three matmuls, in the activations' dtype. NF4 and FP8 override them."""

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype)

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return matmul_plus(x, self.unpack(weight, x.dtype), term)

    def grad_input(self, grad: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return matmul_plus(grad, self.unpack(weight, grad.dtype).T, term)

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        return transposed_matmul(grad, x)

    def for_sampling(self) -> "Matmuls":
        """For the whole weight, and with no rounding of the input, whose scale would depend on the batch."""
        return self


def local(tensor: Tensor) -> Tensor:
    """This device's part of a tensor that may be distributed."""
    # By name, since importing DTensor takes a second and the compiler hides its methods from `hasattr`.
    return tensor.to_local() if type(tensor).__name__ == "DTensor" else tensor  # type: ignore[attr-defined]
