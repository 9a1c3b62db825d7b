"""Stores the optimizer's moments between steps: in fp32, bf16 or 8 bits, on the device or on the host.

The update itself is always done in fp32, on the device.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood import _compat
from sapwood._errors import require_extra
from sapwood._kernels.transfer import to_device
from sapwood._runtime.pinned import empty_on_host


@cache
def _quant_utils() -> Any:
    """Returns torchao's quantization functions, and refuses the run if torchao isn't installed."""
    require_extra("torchao", "This optimizer")
    from torchao.optim import quant_utils

    return quant_utils


def store(target: Tensor, values: Tensor) -> None:
    """Copies fp32 `values` into `target`.

    Into bf16 it rounds stochastically, so that updates smaller than bf16's spacing still add up.
    """
    if target.dtype == torch.bfloat16:
        _quant_utils()  # for its refusal, if torchao isn't installed
        values = _compat.round_to_bf16_stochastically(values)
    _copy(target, values)


def _copy(target: Tensor, values: Tensor) -> None:
    """Copies without blocking, so the host must wait for the device before it reads any state that it holds."""
    target.copy_(values, non_blocking=values.is_cuda)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, on_host: bool) -> Tensor:
    """Returns zeros on the device. For the host it returns only their description, which `allocate_on_host` takes."""
    return torch.zeros(shape, dtype=dtype, device="meta" if on_host else device)


class Moment:
    """One of a weight's moments, stored in the weight's dtype.

    `tensors` holds what is stored, by the suffix that each tensor's key has in a checkpoint.
    """

    def __init__(self, like: Tensor, on_host: bool) -> None:
        self._device = like.device
        self.tensors = {"": _zeros(like.shape, like.dtype, like.device, on_host)}

    def read(self, rows: slice) -> Tensor:
        """Returns some rows of the moment, in fp32 on the device."""
        return self.tensors[""][rows].to(self._device, non_blocking=True).float()

    def write(self, rows: slice, values: Tensor) -> None:
        """Stores fp32 values as some rows of the moment."""
        store(self.tensors[""][rows], values)


class EightBitMoment(Moment):
    """A moment in torchao's dynamic 8-bit format, with a scale for each block of a row."""

    def __init__(self, like: Tensor, on_host: bool, block_size: int, signed: bool) -> None:
        self._device = like.device
        self._block_size = block_size
        self._levels = _levels(signed, like.device)
        scales_shape = (*like.shape[:-1], like.shape[-1] // block_size)
        self.tensors = {
            "-codes": _zeros(like.shape, torch.uint8, like.device, on_host),
            "-scales": _zeros(scales_shape, torch.float32, like.device, on_host),
        }

    def read(self, rows: slice) -> Tensor:
        """Returns some rows of the moment, dequantized to fp32 on the device."""
        codes = self.tensors["-codes"][rows].to(self._device, non_blocking=True)
        scales = self.tensors["-scales"][rows].to(self._device, non_blocking=True)
        return _quant_utils().dequant_with_qmap(codes, self._levels, scales.flatten())

    def write(self, rows: slice, values: Tensor) -> None:
        """Quantizes fp32 values, and stores them as some rows of the moment."""
        scaled, scales = _quant_utils().scale_tensor(values, self._block_size)
        _copy(self.tensors["-codes"][rows], _quant_utils().quantize_8bit_with_qmap(scaled, self._levels))
        _copy(self.tensors["-scales"][rows], scales.view(*values.shape[:-1], -1))


def allocate_on_host(moments: list[Moment], device: torch.device) -> None:
    """Gives zeroed memory to all the moments that were made `on_host`. It does so at once, so that they share slabs."""
    likes = [tensor for moment in moments for tensor in moment.tensors.values()]
    buffers = iter(empty_on_host(likes, is_pinned=device.type == "cuda"))
    for moment in moments:
        moment.tensors = {suffix: next(buffers).zero_() for suffix in moment.tensors}


@cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    """Returns the value that each 8-bit code stands for."""
    levels = _quant_utils().create_dynamic_map(signed=signed)
    return to_device(np.array(levels, np.float32), device)


def eight_bit_block_size(shape: tuple[int, ...], column_shards: int) -> int | None:
    """Returns how many values share a scale in the 8-bit moments of a weight with this whole shape.

    Returns None where the scales would cost more than they save, or where a block would straddle two devices.
    """
    block_size = math.gcd(shape[-1], 64)
    saves_memory = len(shape) > 1 and block_size >= 16
    if saves_memory and shape[-1] % (block_size * column_shards) == 0:
        return block_size
    return None
