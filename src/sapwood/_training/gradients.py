"""The gradients of the weights that train: this rank's part of each, and what it takes to complete them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from sapwood import _compat
from sapwood._kernels.matmul import local
from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import Mesh, is_split

_BUCKET = 2**22  # elements in one all-reduce


@torch.no_grad()
def local_gradients(weights: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    return {name: local(weight.grad) for name, weight in weights.items() if weight.grad is not None}


def clear_gradients(weights: dict[str, nn.Parameter]) -> None:
    for weight in weights.values():
        weight.grad = None


def sum_over_tensor_ranks(weights: dict[str, nn.Parameter], mesh: Mesh) -> None:
    """Each tensor rank has only its own nodes' part of the gradient of a weight that isn't split."""
    if mesh.tensor is None:
        return
    partial = [gradient for name, gradient in local_gradients(weights).items() if not is_split(weights[name])]
    for bucket in _buckets(partial):
        total = Group(mesh.tensor.get_group()).all_reduce(torch.cat([gradient.flatten() for gradient in bucket]))
        for gradient, summed in zip(bucket, total.split([part.numel() for part in bucket]), strict=True):
            gradient.copy_(summed.view_as(gradient))


def squared_norm(weights: dict[str, nn.Parameter], mesh: Mesh) -> Tensor:
    """This rank's share: summed over all ranks, it is the whole gradient's."""
    gradients, total = local_gradients(weights), torch.zeros((), device=mesh.world.device)
    for copies in {mesh.copies(weights[name]) for name in gradients}:
        alike = [gradient for name, gradient in gradients.items() if mesh.copies(weights[name]) == copies]
        total += _sum_of_squares(alike) / copies
    return total


def gradient_sizes(weights: dict[str, nn.Parameter], device: torch.device) -> Tensor:
    """[weights] zero where this rank's part of a weight has no gradient at all."""
    gradients, nothing = local_gradients(weights), torch.zeros(1, device=device)
    return _compat.foreach_norm([gradients.get(name, nothing) for name in weights], 1)


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].device.type == "cpu":  # where a norm sums in one long fp32 chain, and is both slow and inexact
        pieces = (flat.float() for tensor in tensors for flat in tensor.flatten().split(2**20))
        return torch.stack([piece @ piece for piece in pieces]).sum()
    return _compat.foreach_norm(tensors, 2).square().sum()


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    for tensor in tensors:
        if bucket and sum(map(torch.numel, bucket)) + tensor.numel() > _BUCKET:
            yield bucket
            bucket = []
        bucket.append(tensor)
    if bucket:
        yield bucket
