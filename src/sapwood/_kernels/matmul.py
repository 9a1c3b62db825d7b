"""The matrix product that every projection uses."""

import os

import torch
from torch import Tensor

# PyTorch sends fp32 products to MKL, which leaves AMD's AVX-512 unused and is slow on a vocabulary's worth of columns.
# oneDNN has neither fault, but is the slower otherwise.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_LEAST_ROWS_FOR_ONEDNN = 128
_LEAST_COLUMNS_FOR_ONEDNN = 0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16384
# oneDNN keeps a kernel, with its buffers, for each of the last 1,024 shapes, and every forest brings new shapes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for x: [rows, inner] and weight: [columns, inner]."""
    if (
        _HAS_ONEDNN
        and x.device.type == "cpu"
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and len(x) >= _LEAST_ROWS_FOR_ONEDNN
        and len(weight) >= _LEAST_COLUMNS_FOR_ONEDNN
        and x.is_contiguous()
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


class Products:
    """A projection's three products, in the activations' type. Other number formats override them."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return product(x, weight.to(x.dtype))

    def grad_input(self, grad: Tensor, weight: Tensor) -> Tensor:
        return product(grad, weight.to(grad.dtype).T)

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad.T @ x


def local(tensor: Tensor) -> Tensor:
    """This device's part of a tensor that may be distributed."""
    # By name, since importing DTensor takes a second and the compiler hides its methods from `hasattr`.
    return tensor.to_local() if type(tensor).__name__ == "DTensor" else tensor  # type: ignore[attr-defined]
