"""Muon: momentum, made orthogonal. Its updates have the size of AdamW's, so one learning rate serves both."""

import math

import torch
from torch import Tensor

_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


def direction(momentum: Tensor) -> Tensor:
    """For a whole matrix, or each of a stack. A few Newton-Schulz steps take its singular values near one."""
    *_, rows, columns = momentum.shape
    x = (momentum.mT if rows > columns else momentum).to(torch.bfloat16 if momentum.is_cuda else torch.float32)
    x, (a, b, c) = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7), _COEFFICIENTS
    add_matmul = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = add_matmul(x, add_matmul(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if rows > columns else x).float() * (0.2 * math.sqrt(max(rows, columns)))
