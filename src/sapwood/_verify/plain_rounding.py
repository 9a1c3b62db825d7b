"""Rounds a weight as `qat` should, for `verify`, with none of the code that training rounds with.

GGUF's types are left to the `gguf` package, and int4 is written out from its definition.
"""

import numpy as np
import torch
from torch import Tensor

from sapwood._errors import Refused
from sapwood._kernels.block_rounding import Rounding


def plainly_rounded(weight: Tensor, rounding: Rounding) -> Tensor:
    """Returns the fp32 values that a weight has in a rounding's format."""
    values = weight.detach().float().contiguous().numpy()
    if rounding.name == "int4":
        assert rounding.block_size
        return torch.from_numpy(_in_int4(values, rounding.block_size))
    try:
        import gguf
    except ImportError:
        raise Refused("verify needs an extra for qat=q4_0: pip install 'sapwood[gguf]'") from None
    kind = gguf.GGMLQuantizationType[rounding.name.upper()]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values, kind), kind))


def _in_int4(values: np.ndarray, group_size: int) -> np.ndarray:
    """Returns each value as a whole number from -8 to 7, times its group's scale.

    That is the least scale at which the group fits, to five significant bits, and at least 2**-20.
    """
    groups = values.reshape(-1, group_size)
    least_scales = np.maximum(groups / 7, groups / -8).max(axis=1, keepdims=True).clip(min=2.0**-20)
    fractions, exponents = np.frexp(least_scales)
    scales = np.ldexp(np.floor(fractions.astype(np.float64) * 32 + 0.5) / 32, exponents).astype(np.float32)
    rounded: np.ndarray = np.rint(groups / scales).clip(-8, 7) * scales
    return rounded.reshape(values.shape)
