"""Kernels for the CPU, written in Python and compiled by Numba for the processor at hand.

Each module here imports Numba, so callers import one only when a tensor on the CPU reaches them.
"""

import torch
from torch import Tensor, nn


def takes(tensor: Tensor) -> bool:
    """Returns whether these kernels take the tensor: it has values, on the CPU, and no compiler is tracing it."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) and tensor.numel() > 0


def packs_weights(dtype: torch.dtype) -> bool:
    """Returns whether sampling in this dtype should multiply by packed weights here, with fp32 arithmetic.

    PyTorch keeps the processors that aren't x86, and bf16 on those that have instructions for it.
    """
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    from sapwood._kernels.cpu.vectors import HAS_BF16

    return dtype == torch.float32 or (dtype == torch.bfloat16 and not HAS_BF16)
