"""Kernels for generating on a GPU, written in Triton. They have no backward passes, and only an engine uses them.

Each module here imports Triton, so callers import one only when a tensor on a GPU reaches them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor, nn

from sapwood._console import warn
from sapwood._errors import first_line

_MAX_ROWS_FOR_PACKED_WEIGHTS = 256  # more rows make up for unpacking the weight to memory

_is_in_use = ContextVar("is_in_use", default=False)


@contextmanager
def in_use(is_used: bool = True) -> Iterator[None]:
    """Sends this thread's operations to these kernels. Elsewhere, a pass without gradients rounds as training does."""
    token = _is_in_use.set(is_used)
    try:
        yield
    finally:
        _is_in_use.reset(token)


def takes(tensor: Tensor) -> bool:
    """Returns whether these kernels are in use and take the tensor: it has values on a GPU, and isn't being traced."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.is_cuda and tensor.numel() > 0 and _is_in_use.get()


def reads_packed_weights(x: Tensor) -> bool:
    """Returns whether x: [rows, inputs] is best multiplied by an NF4 or FP8 weight as that is packed."""
    return takes(x) and len(x) <= _MAX_ROWS_FOR_PACKED_WEIGHTS


@cache
def lacks_triton() -> bool:
    """Returns whether this machine has a GPU on which Triton can't run, and warns if so."""
    if not torch.cuda.is_available():
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # this needs a C compiler and Python's headers
    except Exception as error:  # a missing compiler, header or library each raises another kind
        warn(f"Triton can't run here, so generating on the GPU is slower: {first_line(error)[:200]}")
        return True
    return False
