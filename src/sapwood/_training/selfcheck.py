"""Tries each fast attention kernel against the plain one on a small forest, before a run depends on it."""

import numpy as np
import torch

from sapwood._errors import first_line
from sapwood._forest import Forest
from sapwood._kernels import attention
from sapwood._model.decoder import Decoder

_TOLERANCE = 5e-2  # a wrong mask is wrong by far more than half precision is


def fault_in_flash(model: Decoder, device: torch.device) -> str | None:
    """What is wrong, if anything, with the output or a gradient, for the model's own heads, windows and scores."""
    shape, generator = model.shape, torch.Generator().manual_seed(0)
    windows = {layer.window and min(layer.window, 100) for layer in shape.layers}
    scoring = model.scoring(device)
    for shared, window in ((shared, window) for shared in (0, 150) for window in windows):
        sequences = [np.r_[np.arange(shared), np.full(length, length)] for length in (7, 130, 170)]
        forest = Forest.grow([(n, tokens, tokens > 0) for n, tokens in enumerate(sequences)]).padded(512)
        q, k, v, grad = (
            torch.randn(len(forest), heads, shape.head_width, generator=generator).to(device, model.dtype)
            for heads in (shape.heads, shape.groups, shape.groups, shape.heads)
        )
        grad[forest.computed :] = 0
        inputs, results = [tensor.requires_grad_() for tensor in (q, k, v)], []
        try:
            for kernel in "tiled", model.flash_kernel:
                out = attention.prepare(kernel, forest, np.arange(len(forest)), window, device)(q, k, v, scoring)
                results.append((out[: forest.computed], *torch.autograd.grad(out, inputs, grad)))
        except Exception as error:  # a compiler or a driver can raise anything
            return first_line(error)[:200]
        for plain, fast in zip(*results, strict=True):
            if not (fast - plain).float().norm() <= _TOLERANCE * plain.float().norm():
                return "they disagree with plain attention"
    return None
