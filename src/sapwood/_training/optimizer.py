"""Clipping and the update, on each rank's own part of the weights."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sapwood._config import schema
from sapwood._errors import Refused
from sapwood._kernels.matmul import local
from sapwood._model.weights import Weights
from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import Mesh, is_split, region_of
from sapwood._training.checkpoint import STATE_PREFIX, Part


class Optimizer:
    def __init__(self, weights: dict[str, nn.Parameter], settings: schema.Optimizer, mesh: Mesh) -> None:
        self.weights, self.settings, self._mesh = weights, settings, mesh
        self._regions = {name: region_of(weight) for name, weight in self.weights.items()}
        self._moments = {
            name: {kind: torch.zeros_like(local(weight.detach())) for kind in ("mean", "variance")}
            for name, weight in self.weights.items()
        }
        self.updates = 0

    @torch.no_grad()
    def gradients(self) -> dict[str, Tensor]:
        return {name: local(weight.grad) for name, weight in self.weights.items() if weight.grad is not None}

    def complete_gradients(self) -> Tensor:
        """Sums what tensor parallelism leaves partial, and gives this rank's share of the gradient's squared norm."""
        mesh, gradients = self._mesh, self.gradients()
        if mesh.tensor is not None:
            partial = [gradient for name, gradient in gradients.items() if not is_split(self.weights[name])]
            for bucket in _buckets(partial):
                total = Group(mesh.tensor.get_group()).reduce(torch.cat([gradient.flatten() for gradient in bucket]))
                for gradient, summed in zip(bucket, total.split([part.numel() for part in bucket]), strict=True):
                    gradient.copy_(summed.view_as(gradient))
        total = torch.zeros((), device=mesh.world.device)
        for copies in {mesh.copies(weight) for weight in self.weights.values()}:
            alike = [gradient for name, gradient in gradients.items() if mesh.copies(self.weights[name]) == copies]
            total += _squared_norm(alike) / copies
        return total

    @torch.no_grad()
    def update(self, lr: float, norm: float, loss_scale: float = 1.0) -> None:
        """`norm` is the whole gradient's, without the loss scale."""
        settings, gradients, device = self.settings, self.gradients(), self._mesh.world.device
        divisor = loss_scale * (max((norm + 1e-6) / settings.clip, 1) if settings.clip else 1)
        for decays in (True, False):
            names = [name for name, grad in gradients.items() if grad.numel() and (grad.ndim > 1) == decays]
            adamw(
                [local(self.weights[name]) for name in names],
                [gradients[name] for name in names],
                [self._moments[name]["mean"] for name in names],
                [self._moments[name]["variance"] for name in names],
                [],
                list(torch.full((len(names),), float(self.updates), device=device)),
                fused=True,
                grad_scale=torch.full((), float(divisor), device=device) if divisor != 1 else None,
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

    @torch.no_grad()
    def parts(self) -> dict[str, Part]:
        """This rank's part of all that a checkpoint holds."""
        return {
            key: Part(values, self._regions[name], tuple(weight.shape))
            for name, weight in self.weights.items()
            for key, values in ((name, local(weight).detach()), *self._named_moments(name))
        }

    def restore(self, checkpoint: Weights, updates: int) -> None:
        self.updates = updates
        for name in self.weights:
            for key, values in self._named_moments(name):
                if key not in checkpoint.shapes:
                    raise Refused(f"The checkpoint is from another optimizer: it has no {key}.")
                values.copy_(checkpoint.read(key, self._regions[name]))

    def _named_moments(self, name: str) -> list[tuple[str, Tensor]]:
        return [(f"{STATE_PREFIX}{kind}/{name}", values) for kind, values in self._moments[name].items()]


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].device.type == "cpu":  # where a norm sums in one long fp32 chain, and is both slow and inexact
        return torch.stack([flat @ flat for tensor in tensors for flat in tensor.flatten().split(2**20)]).sum()
    return torch.stack(torch._foreach_norm(tensors)).square().sum()


def _buckets(tensors: list[Tensor], most: int = 2**25) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    held = most
    for tensor in tensors:
        if held + tensor.numel() > most or not buckets:
            buckets.append([])
            held = 0
        buckets[-1].append(tensor)
        held += tensor.numel()
    return buckets
