"""The same projection of every expert in a mixture, run as one grouped matmul."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sapwood._kernels.grouped import grouped_linear
from sapwood._kernels.linear import dropout_mask
from sapwood._kernels.matmul import local
from sapwood._model.layers import Projection


class GroupedProjection:
    """It owns no weights: each expert keeps its own, under the name that the published files have."""

    def __init__(self, members: Iterable[Projection]) -> None:
        self._members = tuple(members)
        self._stacks: dict[str, Tensor] = {}

    @torch.no_grad()
    def stack_weights(self, can_move: Callable[[Tensor], bool]) -> None:
        """Moves loaded weights side by side, so that no pass has to copy them together."""
        first = self._members[0]
        examples = {"weight": first.weight}
        if all(one.rank for one in self._members):
            examples |= {"lora_A": first.lora_A.weight, "lora_B": first.lora_B.weight}
        for role in (role for role, example in examples.items() if can_move(example)):
            weights = self._weights(role)
            self._stacks[role] = torch.stack(weights)
            for weight, place in zip(weights, self._stacks[role], strict=True):
                weight.set_(place)

    def __call__(self, x: Tensor, ends: Tensor, experts: Tensor, noise: Tensor | None) -> Tensor:
        """x: [rows, inputs], sorted by expert; experts and noise: [rows]; ends: [experts] where each one's rows end."""
        y = grouped_linear(x, ends, self._weights("weight"), self._stacks.get("weight"), self._unpack)
        if not (adapted := [one for one in self._members if one.rank]):
            return y
        first, scale = adapted[0], adapted[0].scale  # all of a model's adapters have the same settings
        if noise is not None:
            salts = torch.stack([(one if one.rank else first).salt for one in self._members]) + first.own[1].start
            x = x * dropout_mask(noise, salts[experts, None], x.shape[1], first.dropout)
            scale = scale / (1 - first.dropout)
        inner = grouped_linear(x, ends, self._weights("lora_A"), self._stacks.get("lora_A"), _cast) * scale
        y = y + grouped_linear(inner, ends, self._weights("lora_B"), self._stacks.get("lora_B"), _cast)
        if first.is_dora:
            unchanged = torch.ones_like(first.lora_magnitude_vector)
            factors = torch.stack([one.dora_factors() if one.rank else unchanged for one in self._members])
            y = y * factors.index_select(0, experts).to(y.dtype)
        return y

    def _weights(self, role: str) -> list[Tensor]:
        """With zeros for an expert that has no adapter."""
        if role == "weight":
            return [local(one.weight) for one in self._members]
        found = [local(getattr(one, role).weight) if one.rank else None for one in self._members]
        present = [weight for weight in found if weight is not None]
        return [torch.zeros_like(present[0]) if weight is None else weight for weight in found]

    def _unpack(self, stack: Tensor, dtype: torch.dtype) -> Tensor:
        products = [one.products for one in self._members]
        return products[0].unpack_stack(stack, products, dtype)


def _cast(stack: Tensor, dtype: torch.dtype) -> Tensor:
    return stack.to(dtype)
