"""What the Triton kernels need to know of a GPU and of their inputs before a launch."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Gpu(NamedTuple):
    """The sizes that a kernel's tiles are chosen by."""

    processors: int
    shared_bytes: int  # the most that one program can have
    has_tensor_cores: bool  # that Triton uses, which it does from Ampere on

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Returns whether a product in this dtype runs on tensor cores. If not, only small tiles fit in registers."""
        return self.has_tensor_cores and dtype != torch.float32


@cache
def gpu_of(device: torch.device) -> Gpu:
    """Returns the sizes of a tensor's device."""
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, _ = torch.cuda.get_device_capability(device)
    return Gpu(properties["multiprocessor_count"], properties["max_shared_mem"], has_tensor_cores=major >= 8)


def dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor with a stride of one in its last dimension. It copies only if it must."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def power_of_two(size: int) -> int:
    """Returns the least power of two that is at least `size`, as each side of a tile must be."""
    return 1 << (size - 1).bit_length()
