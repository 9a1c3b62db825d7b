"""From the host to a device, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array


def to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
