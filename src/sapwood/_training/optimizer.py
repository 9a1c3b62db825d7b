"""Clipping and the update, on each device's own part of the weights."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sapwood._config import schema
from sapwood._kernels.matmul import local


class Optimizer:
    def __init__(self, model: nn.Module, settings: schema.Optimizer) -> None:
        self.settings = settings
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.means = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.variances = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.updates = 0

    def gradients(self) -> dict[str, Tensor]:
        return {name: local(weight.grad) for name, weight in self.weights.items() if weight.grad is not None}

    def squared_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(list(self.gradients().values()))).square().sum()

    @torch.no_grad()
    def update(self, lr: float, norm: float) -> None:
        """`norm` is the whole gradient's."""
        settings, gradients = self.settings, self.gradients()
        device = next(iter(gradients.values())).device
        excess = max((norm + 1e-6) / settings.clip, 1) if settings.clip else 1
        for decays in (True, False):
            names = [name for name in gradients if (self.weights[name].ndim > 1) == decays]
            adamw(
                [local(self.weights[name]) for name in names],
                [gradients[name] for name in names],
                [local(self.means[name]) for name in names],
                [local(self.variances[name]) for name in names],
                [],
                list(torch.full((len(names),), float(self.updates), device=device)),
                fused=True,
                grad_scale=torch.full((), float(excess), device=device) if excess != 1 else None,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=settings.weight_decay if decays else 0.0,
                eps=settings.eps,
                maximize=False,
            )
        self.updates += 1

    def clear(self) -> None:
        for weight in self.weights.values():
            weight.grad = None
