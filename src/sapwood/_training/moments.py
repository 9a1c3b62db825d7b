"""How the optimizer keeps Adam's moments between steps. The update itself is always in fp32, on the device."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood import _compat
from sapwood._errors import Refused
from sapwood._kernels.transfer import to_device


@cache
def torchao() -> Any:
    try:
        from torchao.optim import quant_utils
    except ImportError:
        raise Refused("This optimizer needs torchao. Install the extra: sapwood[torchao].") from None
    return quant_utils


def store(target: Tensor, values: Tensor) -> None:
    """Into bf16 with stochastic rounding, so that updates smaller than its spacing still add up."""
    if target.dtype == torch.bfloat16:
        torchao()  # for its refusal, if it isn't installed
        values = _compat.round_to_bf16_stochastically(values)
    _copy(target, values)


def _copy(target: Tensor, values: Tensor) -> None:
    """State on the host is written without a wait, so the host must wait for the device before it reads any."""
    target.copy_(values, non_blocking=values.is_cuda)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, on_host: bool) -> Tensor:
    return torch.zeros(
        shape, dtype=dtype, device="cpu" if on_host else device, pin_memory=on_host and device.type == "cuda"
    )


class Moment:
    """One of a weight's moments, in the weight's own dtype."""

    def __init__(self, like: Tensor, on_host: bool) -> None:
        self._device = like.device
        self.tensors = {"": _zeros(like.shape, like.dtype, like.device, on_host)}

    def read(self, rows: slice) -> Tensor:
        return self.tensors[""][rows].to(self._device, non_blocking=True).float()

    def write(self, rows: slice, values: Tensor) -> None:
        store(self.tensors[""][rows], values)


class EightBitMoment(Moment):
    """In torchao's dynamic format, with a scale for each block of a row."""

    def __init__(self, like: Tensor, on_host: bool, block: int, signed: bool) -> None:
        self._device, self._block = like.device, block
        self._levels = _levels(signed, like.device)
        self.tensors = {
            "-codes": _zeros(like.shape, torch.uint8, like.device, on_host),
            "-scales": _zeros((*like.shape[:-1], like.shape[-1] // block), torch.float32, like.device, on_host),
        }

    def read(self, rows: slice) -> Tensor:
        codes, scales = (tensor[rows].to(self._device, non_blocking=True) for tensor in self.tensors.values())
        return torchao().dequant_with_qmap(codes, self._levels, scales.flatten())

    def write(self, rows: slice, values: Tensor) -> None:
        scaled, scales = torchao().scale_tensor(values, self._block)
        _copy(self.tensors["-codes"][rows], torchao().quantize_8bit_with_qmap(scaled, self._levels))
        _copy(self.tensors["-scales"][rows], scales.view(*values.shape[:-1], -1))


@cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    return to_device(np.array(torchao().create_dynamic_map(signed=signed), np.float32), device)


def eight_bit_block(shape: tuple[int, ...], column_pieces: int) -> int | None:
    """Nothing, where the scales would cost more than they save or a block would straddle two devices."""
    block = math.gcd(shape[-1], 64)
    return block if len(shape) > 1 and block >= 16 and shape[-1] % (block * column_pieces) == 0 else None
