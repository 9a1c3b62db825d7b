"""Clipping and the update, on each rank's own part of the weights."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sapwood._config import schema
from sapwood._errors import Refused
from sapwood._hashing import seed_of
from sapwood._kernels.matmul import local
from sapwood._model.weights import Weights
from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import Mesh, is_split, region_of
from sapwood._plan.memory import WIDENED_AT_A_TIME
from sapwood._training.checkpoint import STATE_PREFIX, Part
from sapwood._training.muon import direction
from sapwood._training.state import Average, EightBitAverage, eight_bit_block, store


class Optimizer:
    def __init__(self, weights: dict[str, nn.Parameter], settings: schema.Optimizer, mesh: Mesh, on_host: bool) -> None:
        self.weights, self.settings, self._mesh, self._on_host = weights, settings, mesh, on_host
        self._regions = {name: region_of(weight) for name, weight in weights.items()}
        self._averages = {name: self._new_averages(name) for name in weights}
        self.updates = 0

    def _takes_muon(self, name: str) -> bool:
        """The blocks' matrices; they alone have a number in their name."""
        return self.settings.name == "muon" and self.weights[name].ndim == 2 and bool(re.search(r"\.\d+\.", name))

    def _new_averages(self, name: str) -> dict[str, Average]:
        weight = self.weights[name]
        own, (columns, whole) = local(weight.detach()), (self._regions[name][-1], weight.shape[-1])
        pieces = 1 if columns.stop - columns.start == whole else self._mesh.layout.tensor
        if self._takes_muon(name):
            return {"momentum": Average(own, self._on_host)}
        if self.settings.name == "adamw8bit" and (block := eight_bit_block(weight.shape, pieces)):
            return {kind: EightBitAverage(own, self._on_host, block, kind == "mean") for kind in ("mean", "variance")}
        return {kind: Average(own, self._on_host) for kind in ("mean", "variance")}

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
        for copies in {mesh.copies(self.weights[name]) for name in gradients}:
            alike = [gradient for name, gradient in gradients.items() if mesh.copies(self.weights[name]) == copies]
            total += _squared_norm(alike) / copies
        return total

    def gradient_sizes(self) -> Tensor:
        """[weights] zero where this rank's part of a weight has no gradient at all."""
        gradients, nothing = self.gradients(), torch.zeros(1, device=self._mesh.world.device)
        own = [gradients.get(name, nothing) for name in self.weights]
        return torch.stack(torch._foreach_norm(own, 1, dtype=torch.float32))

    @torch.no_grad()
    def update(self, lr: float, norm: float, loss_scale: float = 1.0) -> None:
        """`norm` is the whole gradient's, without the loss scale."""
        settings, device = self.settings, self._mesh.world.device
        divisor = loss_scale * (max((norm + 1e-6) / settings.clip, 1) if settings.clip else 1)
        gradients = self.gradients()
        for name in list(filter(self._takes_muon, gradients)):
            self._muon(name, gradients.pop(name) / divisor, lr)
        gradients = {name: gradient for name, gradient in gradients.items() if gradient.numel()}
        if settings.name != "adamw8bit" and settings.dtype == "fp32" and not self._on_host:
            for decays in (True, False):
                names = [name for name, gradient in gradients.items() if (gradient.ndim > 1) == decays]
                self._adamw([self._widened(name, gradients[name], slice(None)) for name in names], lr, divisor, decays)
        else:
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                for name, gradient in gradients.items():
                    self._update_in_pieces(name, gradient, lr, divisor)
        self.updates += 1

    def _muon(self, name: str, gradient: Tensor, lr: float) -> None:
        """Every rank puts the whole matrix together, and keeps its own part of the update."""
        weight, average, beta = self.weights[name], self._averages[name]["momentum"], self.settings.betas[0]
        momentum = average.read(slice(None)).lerp_(gradient, 1 - beta)
        average.write(slice(None), momentum)
        whole = gradient.new_zeros(weight.shape)
        whole[self._regions[name]] = gradient.lerp(momentum, beta)
        if self._mesh.world.size > 1:
            torch.distributed.all_reduce(whole)  # copies only scale it, which changes no direction
        local(weight).mul_(1 - lr * self.settings.weight_decay).sub_(direction(whole)[self._regions[name]], alpha=lr)

    def _widened(self, name: str, gradient: Tensor, rows: slice) -> tuple[Tensor, ...]:
        """The weight, its gradient and its averages in fp32 on the device: themselves, where they already are."""
        averages = (average.read(rows) for average in self._averages[name].values())
        return local(self.weights[name])[rows].float(), gradient[rows].float(), *averages

    def _update_in_pieces(self, name: str, gradient: Tensor, lr: float, divisor: float) -> None:
        if self.settings.dtype == "bf16":  # ranks that hold the same part must round it alike
            seed = seed_of(self.updates, name, self._regions[name])
            generators = torch.cuda.default_generators if gradient.is_cuda else None
            (generators[gradient.device.index].manual_seed if generators else torch.manual_seed)(seed)
        step = max(WIDENED_AT_A_TIME // math.prod(gradient.shape[1:]), 1)
        for rows in (slice(start, start + step) for start in range(0, len(gradient), step)):
            weight, _, *averages = widened = self._widened(name, gradient, rows)
            self._adamw([widened], lr, divisor, decays=gradient.ndim > 1)
            store(local(self.weights[name])[rows], weight)
            for average, values in zip(self._averages[name].values(), averages, strict=True):
                average.write(rows, values)

    def _adamw(self, tensors: list[tuple[Tensor, ...]], lr: float, divisor: float, decays: bool) -> None:
        if not tensors:
            return
        settings, device = self.settings, self._mesh.world.device
        weights, gradients, means, variances = map(list, zip(*tensors, strict=True))
        if divisor != 1 and device.type not in ("cpu", "cuda"):  # only those two kernels are known to take a scale
            torch._foreach_div_(gradients, divisor)
            divisor = 1
        adamw(
            weights,
            gradients,
            means,
            variances,
            [],
            list(torch.full((len(tensors),), float(self.updates), device=device)),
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

    def clear(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    @torch.no_grad()
    def parts(self) -> dict[str, Part]:
        """This rank's part of all that a checkpoint holds."""
        if self._on_host and self._mesh.world.device.type == "cuda":
            torch.accelerator.synchronize()
        own = {name: Part(local(w).detach(), self._regions[name], tuple(w.shape)) for name, w in self.weights.items()}
        return own | dict(self._state_parts())

    def restore(self, checkpoint: Weights, updates: int) -> None:
        self.updates = updates
        for key, part in self._state_parts():
            if key not in checkpoint.shapes:
                raise Refused(f"The checkpoint has no {key}. Go on with the optimizer.name that wrote it.")
            part.values.copy_(checkpoint.read(key, part.region))

    def _state_parts(self) -> Iterator[tuple[str, Part]]:
        for name, averages in self._averages.items():
            (*rows, columns), (*height, width) = self._regions[name], self.weights[name].shape
            for kind, average in averages.items():
                for suffix, values in average.tensors.items():
                    block = math.gcd(width, 64) if suffix == "-scales" else 1
                    region = (*rows, slice(columns.start // block, columns.stop // block))
                    yield f"{STATE_PREFIX}{kind}{suffix}/{name}", Part(values, region, (*height, width // block))


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].device.type == "cpu":  # where a norm sums in one long fp32 chain, and is both slow and inexact
        pieces = (flat.float() for tensor in tensors for flat in tensor.flatten().split(2**20))
        return torch.stack([piece @ piece for piece in pieces]).sum()
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).square().sum()


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    for tensor in tensors:
        if bucket and sum(map(torch.numel, bucket)) + tensor.numel() > WIDENED_AT_A_TIME:
            yield bucket
            bucket = []
        bucket.append(tensor)
    if bucket:
        yield bucket
