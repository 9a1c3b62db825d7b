"""Muon: momentum, made orthogonal. Its updates have the size of AdamW's, so one learning rate serves both."""

import math

import torch
from torch import Tensor

_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


def direction(momentum: Tensor) -> Tensor:
    """For a whole matrix. A few Newton-Schulz steps take its singular values near one."""
    is_tall = momentum.shape[0] > momentum.shape[1]
    x = (momentum.T if is_tall else momentum).to(torch.bfloat16 if momentum.is_cuda else torch.float32)
    x, (a, b, c) = x / x.norm().clamp(min=1e-7), _COEFFICIENTS
    for _ in range(_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).float() * (0.2 * math.sqrt(max(momentum.shape)))
