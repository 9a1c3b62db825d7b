"""A mixture of experts: its router, and its experts run one by one or as grouped matmuls."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._kernels.grouped import grouped_linear
from sapwood._kernels.linear import dropout_mask
from sapwood._kernels.matmul import local
from sapwood._models.config import MoEConfig
from sapwood._models.factory import ModuleFactory
from sapwood._models.layers import Projection, meta_parameter
from sapwood._models.mlp import MLP, FeedForward
from sapwood._models.sublayer import ActivePath, select


class Router(nn.Module):
    """Chooses each node's experts."""

    def __init__(self, hidden_size: int, moe: MoEConfig) -> None:
        super().__init__()
        self.weight, self.moe = meta_parameter(moe.num_experts, hidden_size), moe

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[nodes, experts] every expert's probability; and [nodes, top_k] the chosen experts' weights and numbers."""
        probabilities = (x @ self.weight.to(x.dtype).T).float().softmax(1)
        weights, chosen = probabilities.topk(self.moe.top_k)
        return probabilities, weights / weights.sum(1, keepdim=True) if self.moe.normalized else weights, chosen


class MoE(FeedForward):
    """No node is ever dropped. Experts keep their own weights, as the published files have them."""

    def __init__(self, make: ModuleFactory, moe: MoEConfig) -> None:
        super().__init__(make.config)
        self.moe = moe
        self.add("router", Router(make.config.hidden_size, moe))
        makers = (make.within("experts").within(str(number)) for number in range(moe.num_experts))
        self.add("experts", nn.ModuleList(experts := [MLP(one, moe.intermediate_size) for one in makers]))
        by_role = zip(*((*expert.colwise, *expert.rowwise) for expert in experts), strict=True)
        self._grouped = tuple(map(GroupedProjection, by_role)) if make.execution.grouped_experts else ()

    @property
    def colwise(self) -> list[Projection]:
        return [projection for expert in self.child("experts") for projection in expert.colwise]

    @property
    def rowwise(self) -> list[Projection]:
        return [projection for expert in self.child("experts") for projection in expert.rowwise]

    @property
    def active_path(self) -> ActivePath:
        return self.child("experts")[0].active_path._replace(copies=self.moe.top_k)

    def can_split(self, ranks: int) -> bool:
        return self.child("experts")[0].can_split(ranks)

    def stack_weights(self, can_move: Callable[[Tensor], bool]) -> None:
        for projection in self._grouped:
            projection.stack_weights(can_move)

    def forward(self, hidden: Tensor, noise: Tensor | None) -> Tensor:
        """hidden: [nodes, hidden_size]; noise: [nodes] while LoRA dropout is on."""
        _, weights, chosen = self.child("router")(hidden)
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(self.moe.num_experts, device=hidden.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        nodes = order // self.moe.top_k
        inputs, noise = select(nodes, hidden), select(nodes, noise)
        outputs = self._together(inputs, ends, experts, noise) if self._grouped else self._in_turn(inputs, ends, noise)
        by_node = outputs.index_select(0, order.argsort()).view(len(hidden), self.moe.top_k, hidden.shape[1])
        return (by_node * weights[..., None].to(hidden.dtype)).sum(1)

    def _together(self, inputs: Tensor, ends: Tensor, experts: Tensor, noise: Tensor | None) -> Tensor:
        *colwise, rowwise = self._grouped
        parts = [projection(inputs, ends, experts, noise) for projection in colwise]
        return rowwise(self.child("experts")[0].activate(parts), ends, experts, noise)

    def _in_turn(self, inputs: Tensor, ends: Tensor, noise: Tensor | None) -> Tensor:
        """An expert that got no node runs too, since every weight must have a gradient."""
        cuts = ends[:-1].tolist()
        noises = [None] * self.moe.num_experts if noise is None else noise.tensor_split(cuts)
        runs = zip(self.child("experts"), inputs.tensor_split(cuts), noises, strict=True)
        return torch.cat([expert(rows, own_noise) for expert, rows, own_noise in runs])

    def routing(self, hidden: Tensor) -> Tensor:
        """[nodes, 2, experts] each expert's probability, and whether it was chosen."""
        probabilities, _, chosen = self.child("router")(hidden)
        return torch.stack([probabilities, functional.one_hot(chosen, self.moe.num_experts).sum(1).float()], dim=1)

    def flops_in(self, needs_grad: bool) -> int:
        router = self.child("router").weight
        return super().flops_in(needs_grad) + 2 * router.numel() * (1 + needs_grad + router.requires_grad)

    def _routing_memory(self, hidden: float) -> tuple[float, float]:
        """The router's input, and the experts' outputs before they are mixed."""
        return hidden * (1 + self.moe.top_k), 2 * hidden * self.moe.top_k


class GroupedProjection:
    """The same projection of every expert, run as one grouped matmul.

    It owns no weights: each expert keeps its own, under the name that the published files have.
    """

    def __init__(self, experts: Iterable[Projection]) -> None:
        self._experts = tuple(experts)
        self._stacks: dict[str, Tensor] = {}

    @torch.no_grad()
    def stack_weights(self, can_move: Callable[[Tensor], bool]) -> None:
        """Moves loaded weights side by side, so that no pass has to copy them together."""
        first = self._experts[0]
        examples = {"weight": first.weight}
        if all(one.rank for one in self._experts):
            examples |= {"lora_A": first.lora_A.weight, "lora_B": first.lora_B.weight}
        for role in (role for role, example in examples.items() if can_move(example)):
            weights = self._weights(role)
            self._stacks[role] = torch.stack(weights)
            for weight, place in zip(weights, self._stacks[role], strict=True):
                weight.set_(place)

    def __call__(self, x: Tensor, ends: Tensor, experts: Tensor, noise: Tensor | None) -> Tensor:
        """x: [rows, inputs], sorted by expert; experts and noise: [rows]; ends: [experts] where each one's rows end."""
        y = grouped_linear(x, ends, self._weights("weight"), self._stacks.get("weight"), self._unpack)
        if not (adapted := [one for one in self._experts if one.rank]):
            return y
        first, scale = adapted[0], adapted[0].scale  # all of a model's adapters have the same settings
        if noise is not None:
            salts = torch.stack([(one if one.rank else first).salt for one in self._experts]) + first.shard.inputs.start
            x = x * dropout_mask(noise, salts[experts, None], x.shape[1], first.dropout)
            scale = scale / (1 - first.dropout)
        inner = grouped_linear(x, ends, self._weights("lora_A"), self._stacks.get("lora_A"), _cast) * scale
        y = y + grouped_linear(inner, ends, self._weights("lora_B"), self._stacks.get("lora_B"), _cast)
        if first.is_dora:
            unchanged = torch.ones_like(first.lora_magnitude_vector)
            factors = torch.stack([one.dora_factors() if one.rank else unchanged for one in self._experts])
            y = y * factors.index_select(0, experts).to(y.dtype)
        return y

    def _weights(self, role: str) -> list[Tensor]:
        """With zeros for an expert that has no adapter."""
        if role == "weight":
            return [local(one.weight) for one in self._experts]
        found = [local(getattr(one, role).weight) if one.rank else None for one in self._experts]
        present = [weight for weight in found if weight is not None]
        return [torch.zeros_like(present[0]) if weight is None else weight for weight in found]

    def _unpack(self, stack: Tensor, dtype: torch.dtype) -> Tensor:
        matmuls = [one.matmuls for one in self._experts]
        return matmuls[0].unpack_stack(stack, matmuls, dtype)


def _cast(stack: Tensor, dtype: torch.dtype) -> Tensor:
    return stack.to(dtype)
