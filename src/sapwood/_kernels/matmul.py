"""The matrix product that every projection uses."""

import platform

import torch
from torch import Tensor

# PyTorch sends fp32 products to MKL, which leaves AMD's widest instructions unused. oneDNN uses them on any x86.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_LEAST_ROWS_FOR_ONEDNN = 128


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for x: [rows, inner] and weight: [columns, inner]."""
    if (
        _HAS_ONEDNN
        and x.device.type == "cpu"
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and len(x) >= _LEAST_ROWS_FOR_ONEDNN
        and x.is_contiguous()
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


def local(tensor: Tensor) -> Tensor:
    """This device's part of a tensor that may be distributed."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
