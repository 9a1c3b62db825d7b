"""The matrix product that every projection uses."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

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


class LowRank(NamedTuple):
    """An adapter's term, `left @ right`, which is added to a product."""

    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]
    in_place: bool = True

    def added_to(self, y: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            _add_product(y, self.left, self.right)
            return y
        return y.addmm_(self.left, self.right) if self.in_place else torch.addmm(y, self.left, self.right)


def product_plus(x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
    if term is None:
        return product(x, weight)
    if torch.compiler.is_compiling():
        return _product_plus(x, weight, term.left, term.right)
    return term.added_to(product(x, weight))


# The compiler makes `addmm_` into a copy and an `addmm`, unless it stands in an operation that it can't see into.


@torch.library.custom_op("sapwood::add_product", mutates_args=["y"])
def _add_product(y: Tensor, left: Tensor, right: Tensor) -> None:
    y.addmm_(left, right)


@torch.library.custom_op("sapwood::product_plus", mutates_args=())
def _product_plus(x: Tensor, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The large matmul adds onto the small one's result, which costs it next to nothing."""
    return (left @ right).addmm_(x, weight.T)


@_product_plus.register_fake
def _sum_only(x: Tensor, weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


class Products:
    """A projection's three products, in the activations' type. Other number formats override them."""

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype)

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return product_plus(x, self.unpack(weight, x.dtype), term)

    def grad_input(self, grad: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return product_plus(grad, self.unpack(weight, grad.dtype).T, term)

    def grad_weight(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad.T @ x

    def unpack_stack(self, stack: Tensor, experts: Sequence[Self], dtype: torch.dtype) -> Tensor:
        """[experts, outputs, inputs], from the experts' weights as they are stored."""
        return self.unpack(stack.flatten(0, 1), dtype).unflatten(0, stack.shape[:2])


def local(tensor: Tensor) -> Tensor:
    """This device's part of a tensor that may be distributed."""
    # By name, since importing DTensor takes a second and the compiler hides its methods from `hasattr`.
    return tensor.to_local() if type(tensor).__name__ == "DTensor" else tensor  # type: ignore[attr-defined]
